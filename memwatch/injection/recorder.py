"""The agent in a program that knows nothing of it.

It has one thread and no descriptor. The watcher tells it when to sample, reads its files, writes its
records and passes commands on to it.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Protocol

from memwatch.agent.ledger_builder import LedgerBuilder
from memwatch.agent.recorder import Recorder
from memwatch.analysis.oom import is_out_of_memory
from memwatch.ledger import HOST, INTERPRETER, PROFILER
from memwatch.probes import process_names
from memwatch.probes.cuda_allocator import initialised_torch
from memwatch.recording.records import Batch, ProcessInfo

_SNAPSHOT_SECONDS = 10
_VERSIONED = ("torch", "transformers", "vllm", "sglang", "flashinfer")
#: A rank's own GPU is the one that has this many times more of its memory than any other.
_HOME_FACTOR = 4
#: The fields of `ProcessInfo` that the agent fills in. The rest are the watcher's.
_REPORTED = ("facts", "findings", "device", "allocations")


class Host(Protocol):
    """The agent's way to the watcher, and to its own thread."""

    def call(self, name: str, *arguments: Any) -> Any: ...

    def run_on_agent(self, job: Callable[[], None]) -> None: ...


class InjectedRecorder(Recorder):
    def __init__(
        self, host: Host, *, info: dict[str, Any], trace: str, interpreter_bytes: int, own_bytes: int
    ) -> None:
        """The sizes are what the process held at its start, and what loading the agent took."""
        self._host, self._info = host, ProcessInfo.from_json(info)
        self._costs = {INTERPRETER: interpreter_bytes, PROFILER: own_bytes}
        self._told: dict[str, int] = {}
        self._stored: ProcessInfo | None = None
        self._observing, self._snapshot_at, self._cpu_ns = False, float("-inf"), time.thread_time_ns()
        super().__init__(None, commands={"sample": self._take_sample})
        self.gauges(lambda: self._told)
        self.trace(trace)

    def answer(self, command: str, arguments: dict[str, Any]) -> str:
        return json.dumps(self._answers[command](**arguments))

    def abandon(self) -> None:
        """In a forked child, which gets an agent of its own."""
        self._recording = False
        self.inspector.tracer.abandon()

    def leave(self, error: BaseException | None) -> None:
        if error is not None and is_out_of_memory(error):
            self._failed_to_allocate(error)
        self._notice()
        self._finish()
        self._write()

    def _identify(self, role: str, rank: int | None) -> ProcessInfo:
        return self._info

    def _make_builder(self, budgets: Mapping[str, int]) -> LedgerBuilder:
        return LedgerBuilder(budgets, self._costs)

    def _start(self, max_bytes: int) -> None:
        self._recording, self.inspector.tracer.has_own_thread = True, False
        self._answers["burst"] = self.inspector.tracer.burst

    def _take_sample(self, counters: dict[str, int], **identity: Any) -> int | None:
        """Takes the engine's counts, and this process's title, role and rank.

        Returns the rank that the program's environment now gives.
        """
        self._told = counters
        if any(getattr(self._info, name) != value for name, value in identity.items()):
            self._info = replace(self._info, **identity)
        now_ns = time.thread_time_ns()
        self.count("recorder_cpu_ns", now_ns - self._cpu_ns)
        self._cpu_ns = now_ns
        self._notice()
        self._sample()
        self._write()
        self._list_allocations_if_due()
        return process_names.rank_in(getattr(sys.modules.get("os"), "environ", os.environ))

    def _store(self, batch: Batch, info: ProcessInfo) -> bool:
        """A guest records no phases."""
        stored = self._stored
        changed = [x for x in _REPORTED if stored is None or getattr(info, x) is not getattr(stored, x)]
        records = {
            "samples": [{**vars(sample), "ledger": vars(sample.ledger)} for sample in batch.samples],
            "events": [vars(event) for event in batch.events],
            "info": {name: getattr(info, name) for name in changed},
        }
        if is_written := bool(self._host.call("write", json.dumps(records, default=asdict))):
            self._stored = info
        return is_written

    def _notice(self) -> None:
        """Takes note of what the program has done since the last sample."""
        with suppress(Exception):
            loaded = {name: vars(sys.modules[name]) for name in _VERSIONED if name in sys.modules}
            versions = {name: str(x["__version__"]) for name, x in loaded.items() if x.get("__version__")}
            if versions.keys() - self._info.facts.keys():
                self.describe(**versions)
            if (torch := initialised_torch()) is not None:
                self._notice_cuda(torch)

    def _notice_cuda(self, torch: Any) -> None:
        if not self._observing:
            self._observing = True
            torch._C._cuda_attach_out_of_memory_observer(self._observe)
        self.inspector.tracer.follow_cuda()
        meters = [(device, meter) for device, meter in self._builder.meters.items() if device != HOST]
        if self._info.rank is not None and meters:
            *others, (most, home) = sorted((meter.in_use_bytes(), device) for device, meter in meters)
            device = home if all(_HOME_FACTOR * size < most for size, _ in others) else None
            if device != self._info.device:
                self._info = replace(self._info, device=device)

    def _observe(self, device: int, size: int, *_: int) -> None:
        """PyTorch calls this in the thread whose allocation has failed, before it raises."""
        error = RuntimeError(f"Tried to allocate {size} bytes on GPU {device}")
        with suppress(Exception):
            if self._recording:
                self._host.run_on_agent(lambda: self._failed_to_allocate(error))

    def _failed_to_allocate(self, error: BaseException) -> None:
        if time.monotonic() - self._snapshot_at < _SNAPSHOT_SECONDS:  # It is retrying, or this is the same.
            return
        self._snapshot_at = time.monotonic()
        with suppress(Exception):
            self.out_of_memory(error, "the program")
            self._write()
            if (torch := initialised_torch()) is not None:
                self._host.call("snapshot", torch.cuda.memory._snapshot())
