"""The profiler's public face: declare owners, mark phases, and have the ledger recorded."""

from __future__ import annotations

import atexit
import os
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memwatch.agent.allocations import Allocations
from memwatch.agent.inspector import Inspector
from memwatch.agent.ledger_builder import LedgerBuilder
from memwatch.agent.meters import Paused
from memwatch.agent.oom_finding import oom_finding
from memwatch.agent.phase_timer import PhaseTimer
from memwatch.agent.phases import Measurement, Phases
from memwatch.agent.record_buffer import RecordBuffer
from memwatch.errors import UnreadableError
from memwatch.ledger import HOST, PROFILER, Ledger
from memwatch.plans import Plan
from memwatch.recording.live import describe_process
from memwatch.recording.minima import WindowMinima
from memwatch.recording.records import Batch, Event, Finding, ProcessInfo, Sample
from memwatch.recording.schema import DEFAULT_MAX_BYTES

# What uses files or sockets is imported where it is needed, since a guest cannot load it.
if TYPE_CHECKING:
    from memwatch.recording.writer import Writer

#: Often enough that `kill -9` loses under a second.
SAMPLE_SECONDS = 0.7
_MAX_FINDINGS, _AVAILABLE_SECONDS = 32, 5
#: Traced allocations are listed this often, unless that would take more than this share of the time.
_LISTING_SECONDS, _LISTING_SHARE = 2, 0.02


def record(run_dir: str | os.PathLike[str] | None = None, **options: Any) -> Recorder:
    """Starts recording this process, by default in a new folder under `memwatch-runs/`.

    Processes that are given the same folder form one run. The options are `Recorder`'s.
    """
    from memwatch.recording.folders import new_run_folder

    return Recorder(new_run_folder() if run_dir is None else Path(run_dir), **options)


class Recorder:
    """Keeps this process's ledgers. With `run_dir=None` it records nothing but can still be read.

    Every method is thread-safe. Recording ends at `close`, or when the interpreter exits.
    """

    def __init__(
        self,
        run_dir: Path | None,
        *,
        role: str = "other",
        rank: int | None = None,
        budgets: Mapping[str, int] | None = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
        commands: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        if role not in ("frontend", "worker", "other"):
            raise ValueError(f"role must be 'frontend', 'worker' or 'other', not {role!r}")
        self.run_dir = run_dir
        self._lock = threading.RLock()
        self._closed, self._wake_sampler = threading.Event(), threading.Event()
        self._info = self._identify(role, rank)
        self._builder = self._make_builder(budgets or {})
        self._phases = Phases(self._builder)
        self._buffer = RecordBuffer()
        self._counters: Counter[str] = Counter()
        self._phase_timer = PhaseTimer(self._phases, self._lock, self._counters, self._keep)
        self._gauges: Callable[[], Mapping[str, int]] = dict
        self._lows: defaultdict[str, WindowMinima] = defaultdict(WindowMinima)
        self._writing = threading.RLock()
        self._available, self._available_at = dict[str, int](), 0.0
        self._allocations, self._listing_due = Allocations(), 0.0
        self.inspector = inspector = Inspector(self.ledgers, [self])
        answers = {name: self._as_the_profiler(getattr(inspector, name)) for name in ("census", "forget")}
        answers |= {"trace": inspector.trace, "read": self.reading, "vitals": self._vitals}
        self._answers = {**(commands or {}), **answers}
        self._writer: Writer | None = None
        self._start(max_bytes)

    def _start(self, max_bytes: int) -> None:
        """Opens the channel and the recording, each with its thread."""
        from memwatch.agent.channel import Channel
        from memwatch.recording.writer import Writer

        self._channel = Channel(self._answers)
        self._info = replace(self._info, agent=self._channel.address)
        self._writer = None if self.run_dir is None else Writer(self.run_dir, self._info, max_bytes)
        self._recording = self._writer is not None
        self._sampler = threading.Thread(target=self._sample_until_closed, name="memwatch", daemon=True)
        if self._recording:
            self._sample()
            self._sampler.start()
        atexit.register(self.close)

    @property
    def address(self) -> str:
        """Where `memwatch.agent.channel.ask` reaches this process, for `read` or one of `commands`."""
        return self._channel.address

    @property
    def path(self) -> Path | None:
        """This process's file in the run."""
        return self._writer.path if self._writer else None

    def own(self, owner: str, source: object, *, device: str | None = None) -> None:
        """Counts tensors under `owner`: a tensor, a module, or a function that returns any number.

        A tensor's claim lasts as long as its storage, and a module's as long as the module; neither is
        kept alive. A function is called at every reading, from another thread, and may return
        tensors and modules in lists and dictionaries. On `device` the owner is listed even when empty.
        """
        with self._lock:
            self._builder.claims.add(owner, source)
            if device is not None:
                self._builder.claims.always_shown[device].add(owner)

    def own_pool(self, pool: Any, owners: Sequence[str], rows: Callable[[], bytes | bytearray]) -> None:
        """Divides one tensor among owners: `rows()[i]` is the index in `owners` of `pool[i]`'s."""
        with self._lock:
            self._builder.claims.add_pool(pool, owners, rows)

    def watch_cuda(self, index: int) -> None:
        """Declares this process's own GPU, makes it the thread's device, and creates its context.

        Any other GPU that the process touches is then a finding. This also finds the process in
        NVML's list where that has host PIDs. Call it before any other CUDA call.
        """
        with self._lock:
            self._builder.watch_cuda(index)
            self._info = replace(self._info, device=f"cuda:{index}")

    def plan(self, device: str, plan: Plan) -> None:
        """Declares a budget, and how it is to be spent from now on. It is checked, not enforced."""
        with self._lock:
            self._builder.budgets[device] = plan.budget_bytes
            plans = {**self._info.plans, device: replace(plan, since=time.time())}
            self._info = replace(self._info, plans=plans)

    @contextmanager
    def remapping(self, device: str, owners: Sequence[str], reserved_bytes: int) -> Iterator[None]:
        """A block, with no sample in it, that pauses or resumes GPU memory without telling PyTorch.

        After it, these owners' tensors are the unmapped ones, and lie in that many bytes of segments.
        """
        with self._lock:
            yield
            self._builder.paused[device] = Paused(tuple(owners), reserved_bytes)

    def temporaries(self, name: str, owner: str, device: str, work: Callable[[], None]) -> int | None:
        """Runs `work` as a phase, recording or not. Returns how far its peak lay above its end, if known."""
        with self._measured(phase := Measurement(name, owner, {}, startup=True), always=True):
            work()
        with self._lock:
            levels = phase.levels.get(device)
            return max(0, levels[1] - self._builder.meters[device].gauge()[0]) if levels else None

    def out_of_memory(
        self, error: BaseException, phase: str, remedies: Mapping[str, str] | None = None, **shape: int
    ) -> Finding:
        """Records a failed allocation. Call it in the `except` block, while the temporaries still live.

        `remedies` replaces the general advice, by the finding's kind.
        """
        with self._lock:
            ledgers = {ledger.device: ledger for ledger in self.ledgers()}
            on_host = type(error) is MemoryError or "CPUAllocator" in str(error)
            named = re.search(r"\bGPU (\d+)", str(error))
            on_gpu = named and ledgers.get(f"cuda:{named[1]}")
            ledger = ledgers[HOST] if on_host else on_gpu or ledgers[self._info.device or list(ledgers)[-1]]
            around = self._builder.meters[ledger.device].device_usage()
            finding = oom_finding(self._info, error, phase, shape, ledger, around, remedies or {})
            if self._recording:
                self._buffer.add_sample(Sample(time.time(), ledger, self._counts(), phase[:80]))
            self.event("out_of_memory", phase, nbytes=finding.bytes)
            self.report(finding)
        return finding

    @contextmanager
    def startup(self, name: str, owner: str) -> Iterator[None]:
        """A step with a one-time cost: what it leaves behind unclaimed goes to `owner` for good."""
        with (
            self._measured(Measurement(name, owner, {}, startup=True)),
            self._builder.charging(owner, self._lock),
        ):
            yield
        self._sample()
        self._wake_sampler.set()  # To write it now: the next step may be the one that gets us killed.

    def phase(self, name: str, owner: str | None = None, **shape: int) -> AbstractContextManager[None]:
        """A context manager that records a step's duration and peak, with integers describing it.

        Temporaries count under `owner` while the step runs. What outlives the step does not.
        """
        return self._measured(Measurement(name, owner, shape, startup=False))

    def repeating_phase(
        self, name: str, owner: str | None = None, **shape: int
    ) -> AbstractContextManager[None]:
        """The same, at a fraction of the cost, for a short step in a loop that does little else.

        Up to a quarter of a second of steps of one shape share a peak, which takes in what happens between
        them, and after the last until another phase, a reading or the next sample.
        """
        return self._measured(Measurement(name, owner, shape, startup=False), repeats=True)

    def event(self, kind: str, message: str = "", *, nbytes: int | None = None) -> None:
        """Marks the timeline. The text is stored, so keep users' data out of it."""
        if self._is_ours():
            with self._lock:
                self._buffer.add_event(Event(time.time(), kind, 1, nbytes, message))

    def count(self, name: str, amount: int = 1) -> None:
        """Adds to a running total, such as requests served, that is stored with every sample."""
        if self._is_ours():
            with self._lock:
                self._counters[self._buffer.bounded_name(name)] += int(amount)

    def gauges(self, read: Callable[[], Mapping[str, int]]) -> None:
        """Stores what `read` returns, such as pages in use, among the counters of every sample.

        If it raises, the sample is stored without them, and a `gauges_failed` event says so.
        """
        self._gauges = read

    def describe(self, **facts: str | float | None) -> None:
        """Stores versions, settings or hardware with the recording."""
        with self._lock:
            self._info = replace(self._info, facts={**self._info.facts, **facts})

    def report(self, finding: Finding) -> None:
        """Stores what only the running program can know. The latest few are kept, one for each cause."""
        with self._lock:
            others = [other for other in self._info.findings if _cause(other) != _cause(finding)]
            self._info = replace(self._info, findings=[*others, finding][-_MAX_FINDINGS:])

    def trace(self, mode: str = "sample") -> None:
        """Records which lines hold memory: from a "sample" of allocations, from "all", or "off"."""
        self.inspector.trace(mode)

    def ledgers(self) -> list[Ledger]:
        """A fresh reading: the host, then each CUDA device in use."""
        with self._lock:
            self._phase_timer.end_repeats()
            return self._phases.read()

    def ledger(self, device: str) -> Ledger:
        """A fresh reading of one device, which must be in use."""
        return {ledger.device: ledger for ledger in self.ledgers()}[device]

    def reading(self) -> dict[str, Any]:
        """A fresh reading with the process's details and event totals, as JSON."""
        with self._lock:
            return {
                "info": asdict(self._info),
                "time": time.time(),
                "ledgers": [ledger.to_json() for ledger in self.ledgers()],
                "counters": self._counts(),
                "events": [asdict(event) for event in self._buffer.event_totals.values()],
                "lows": {device: lows.points() for device, lows in self._lows.items()},
            }

    def close(self, failure: str | None = None) -> None:
        """Takes a last sample and marks the recording finished, or failed for the given reason."""
        if self._closed.is_set() or not self._is_ours():
            return
        self._closed.set()
        self._wake_sampler.set()
        atexit.unregister(self.close)
        self._channel.close()
        if self._sampler.is_alive():
            self._sampler.join()
        self._finish()
        self._info = replace(self._info, ended=time.time(), failure=failure)
        self._write()
        with self._lock:
            self._recording = False
            self._builder.close()
        if self._writer is not None:
            self._writer.close()

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Only the type: an exception's message may quote a prompt.
        self.close(kind.__name__ if kind is not None and issubclass(kind, Exception) else None)

    def _identify(self, role: str, rank: int | None) -> ProcessInfo:
        return describe_process(os.getpid(), role, rank)

    def _make_builder(self, budgets: Mapping[str, int]) -> LedgerBuilder:
        return LedgerBuilder(budgets)

    def _finish(self) -> None:
        self._sample()
        self._list_allocations()
        self.trace("off")

    def _counts(self) -> dict[str, int]:
        try:
            gauges = {str(name): int(value) for name, value in self._gauges().items()}
        except Exception as error:  # The program's own code ran, and must not stop the recording.
            self.event("gauges_failed", type(error).__name__)
            gauges = {}
        # The growth analysis tells imports, and idleness, by these.
        progress = {"modules": len(sys.modules), "cpu_ns": time.process_time_ns()}
        return {**progress, **self._available, **self._counters, **gauges}

    def _note_available(self, now: float) -> None:
        """Notes each device's free memory from time to time, for how long a growing process has left."""
        if abs(now - self._available_at) >= _AVAILABLE_SECONDS:
            self._available_at = now
            for device, meter in self._builder.meters.items():
                if device != HOST or self._info.watched == "library":  # Otherwise the watcher reads it.
                    with suppress(UnreadableError, OSError, LookupError, ValueError):
                        self._available[f"available_bytes/{device}"] = meter.available_bytes()

    def _as_the_profiler(self, command: Callable[..., Any]) -> Callable[..., Any]:
        def charged(**arguments: Any) -> Any:
            with self._builder.charging(PROFILER, self._lock, refunds=True):
                return command(**arguments)

        return charged

    def _vitals(self, **options: Any) -> dict[str, Any]:
        """With every record written and none being made, so that the recorder's own memory is not in them."""
        with self._writing, self._lock:
            self._write()
            if self._writer is not None:
                self._writer.release_cache()
            return self.inspector.vitals(**options) | {
                "served": self._counters["served"] * (self._info.role == "worker")
            }

    def _is_ours(self) -> bool:
        """False in a forked child, whose copies of the lock and the files are the parent's."""
        return os.getpid() == self._info.pid

    def _measured(
        self, phase: Measurement, *, always: bool = False, repeats: bool = False
    ) -> AbstractContextManager[None]:
        is_wanted = (self._recording or always) and self._is_ours()
        return self._phase_timer.timing(phase, repeats) if is_wanted else nullcontext()

    def _keep(self, phase: Measurement, peaks: list[Ledger]) -> None:
        for ledger in peaks:
            self._buffer.add_sample(Sample(time.time(), ledger, self._counts(), phase.name[:80]))
        self._buffer.add_measurement(phase)

    def _sample_until_closed(self) -> None:
        cpu_ns, due = 0, time.monotonic()
        while self._recording:
            self._write()
            now_ns = time.thread_time_ns()
            self.count("recorder_cpu_ns", now_ns - cpu_ns)
            cpu_ns = now_ns
            # From when the last was due, or a slow sample would stretch what a kill can lose.
            due = max(due + SAMPLE_SECONDS, time.monotonic() + SAMPLE_SECONDS / 4)
            while self._wake_sampler.wait(due - time.monotonic()):
                self._wake_sampler.clear()
                if self._closed.is_set():
                    return
                self._write()
            self._sample()
            self._list_allocations_if_due()

    def _list_allocations_if_due(self) -> None:
        if time.monotonic() >= self._listing_due and not self.inspector.tracer.is_importing():
            self._list_allocations()

    def _list_allocations(self) -> None:
        tracer, started = self.inspector.tracer, time.monotonic()
        if tracer.mode != "off":
            with self._writing, tracer.paused(), suppress(RuntimeError):  # After a CUDA fault, say.
                tracer.follow_cuda()
                listing = self._allocations.listing(list(self._builder.meters))
                with self._lock:
                    self._info = replace(self._info, allocations=listing)
            self._listing_due = started + max(_LISTING_SECONDS, (time.monotonic() - started) / _LISTING_SHARE)

    def _sample(self) -> None:
        if not self._recording:
            return
        with self._lock:
            try:
                ledgers = self.ledgers()
            except Exception as error:  # After a CUDA fault, say. What was recorded must still be written.
                self.event("reading_failed", type(error).__name__)
                return
            self._note_available(now := time.time())
            counters = self._counts()
            for ledger in ledgers:
                self._buffer.add_sample(sample := Sample(now, ledger, counters))
                self._lows[ledger.device].add(sample)

    def _write(self) -> None:
        with self._writing:
            if not self._recording:
                return
            with self._lock:
                batch, info = self._buffer.drain(), self._info
            try:
                if not self._store(batch, info):
                    with self._lock:
                        self._buffer.restore(batch)
            except OSError as error:
                self._recording = False
                self.describe(recording_stopped=str(error))
                if self._writer is not None:
                    self._writer.warn_once(error)

    def _store(self, batch: Batch, info: ProcessInfo) -> bool:
        """Returns False if the batch must wait. Raises `OSError` if nothing more can be stored."""
        return self._writer is None or self._writer.write(batch, info)


def _cause(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.pid, finding.trigger, finding.held_by, finding.details.get("resource")
