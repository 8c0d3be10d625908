"""The part of the profiler that runs inside a watched process.

A byte gets from the kernel or the GPU driver into a recording by these steps:

1. A probe in `memwatch.probes` reads one source, such as /proc, glibc's heap or NVML.
2. `claims` resolves the tensors that the program has given to owners into address ranges.
3. A meter in `meters` combines one device's probes and claims into a `Ledger`. The byte gets its owner here.
4. `ledger_builder` adds the one-time costs of start-up steps, and the peak and budget.
5. `phases` gives a running phase's temporaries to that phase's owner.
6. `sampler` makes samples of the ledgers, and keeps them in a `record_buffer`.
7. `memwatch.recording.writer` writes them to the process's file.

`recorder` is the public API, and has the thread that drives the last two steps. Under `memwatch run`,
`memwatch.injection.recorder` takes its place. `channel` and `commands` answer other processes.

This package is loaded into programs whose environments lack memwatch's dependencies, so it needs only the
standard library of Python 3.10, and it never imports torch.
"""
