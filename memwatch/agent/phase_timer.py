"""Times phases, and what measuring them costs. Repeats share the costly reading of the peak."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from memwatch.agent.phases import Measurement, Phases
from memwatch.ledger import Ledger

_STRETCH_SECONDS = 0.25


class PhaseTimer:
    def __init__(
        self,
        phases: Phases,
        lock: AbstractContextManager[object],
        counters: Counter[str],
        keep: Callable[[Measurement, list[Ledger]], None],
    ) -> None:
        """`keep` gets each measurement that has ended, with the ledgers at any new high that it set."""
        self._phases, self._lock, self._counters, self._keep = phases, lock, counters, keep
        #: A repeating phase that has ended, and whose peak is yet to be read.
        self._between_repeats: Measurement | None = None

    @contextmanager
    def timing(self, phase: Measurement, repeats: bool) -> Iterator[None]:
        cpu_ns = time.thread_time_ns()
        with self._lock:
            last = self._between_repeats
            if (
                repeats
                and last is not None
                and (last.name, last.owner, last.shape) == (phase.name, phase.owner, phase.shape)
                and last.seconds < _STRETCH_SECONDS
            ):
                phase, self._between_repeats = last, None
                phase.count += 1
            else:
                self.end_repeats()
                self._phases.begin(phase)
        cpu_ns, started = time.thread_time_ns() - cpu_ns, time.monotonic()
        try:
            yield
        finally:
            seconds, cpu_ns = time.monotonic() - started, cpu_ns - time.thread_time_ns()
            with self._lock:
                phase.seconds += seconds
                if repeats and self._between_repeats is None:
                    self._between_repeats = phase
                else:
                    self._keep(phase, self._phases.end(phase))
                if not phase.startup:
                    self._counters["phase_ns"] += int(seconds * 1e9)
                self._counters["recorder_cpu_ns"] += cpu_ns + time.thread_time_ns()

    def end_repeats(self) -> None:
        """With the lock held, before any reading: what has outlived a phase is not its owner's."""
        if (phase := self._between_repeats) is not None:
            self._between_repeats = None
            self._keep(phase, self._phases.end(phase))
