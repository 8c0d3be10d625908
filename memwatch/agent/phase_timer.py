"""Times phases, and counts the CPU time that measuring them costs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from memwatch.agent.phases import Measurement, PeakTracker
from memwatch.ledger import Ledger

#: Repeats of one phase share a measurement until together they have run this long.
_SHARED_PEAK_SECONDS = 0.25


class PhaseTimer:
    """Begins and ends phases, and lets the repeats of a phase share one costly reading of the peak.

    `on_end` gets each measurement that has ended, with the ledgers at any new high that it set.
    """

    def __init__(
        self,
        peaks: PeakTracker,
        lock: AbstractContextManager[object],
        counters: Counter[str],
        on_end: Callable[[Measurement, list[Ledger]], None],
    ) -> None:
        self._peaks, self._lock, self._counters, self._on_end = peaks, lock, counters, on_end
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
                and last.seconds < _SHARED_PEAK_SECONDS
            ):
                phase, self._between_repeats = last, None
                phase.count += 1
            else:
                self.end_repeats()
                self._peaks.begin(phase)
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
                    self._on_end(phase, self._peaks.end(phase))
                if not phase.startup:
                    self._counters["phase_ns"] += int(seconds * 1e9)
                self._counters["recorder_cpu_ns"] += cpu_ns + time.thread_time_ns()

    def end_repeats(self) -> None:
        """Ends a repeating phase that is waiting for another repeat. The caller holds the lock.

        Call it before any reading, so that what has outlived the phase does not count under its owner.
        """
        if (phase := self._between_repeats) is not None:
            self._between_repeats = None
            self._on_end(phase, self._peaks.end(phase))
