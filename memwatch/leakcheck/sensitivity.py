"""Works out the smallest leak that a check would have seen, and which processes it was blind to."""

from __future__ import annotations

import math
from collections import defaultdict

from memwatch.leakcheck.processes import COUNT, WatchedProcess
from memwatch.leakcheck.suspects import Series
from memwatch.units import MIB, format_bytes

#: In a process that is read from outside, no allocation can be planted, and a leak can hide in memory that
#: is already resident. Such a process passes only after enough requests for a leak of this many bytes per
#: request to have outgrown that memory.
_COARSEST_BYTES = MIB


class Sensitivity:
    """Collects the noise of a check's windows, from which a pass states the smallest visible leak."""

    def __init__(self) -> None:
        #: By process and kind, the smallest growth per request that the readings would have shown.
        self._rates: defaultdict[WatchedProcess, dict[str, float]] = defaultdict(dict)
        #: By kind, the requests in each of its screening windows.
        self.windows: dict[str, int] = {}
        #: By process and kind, the growth per request that could hide from a reading from outside.
        self._hidden: defaultdict[WatchedProcess, dict[str, float]] = defaultdict(dict)

    def note(self, process: WatchedProcess, kind: str, rate: float) -> None:
        """Records that a leak of less than `rate` bytes per request could have been missed."""
        self._rates[process][kind] = max(rate, self._rates[process].get(kind, 0))

    def note_series(self, process: WatchedProcess, kind: str, series: Series) -> None:
        """Records the noise of a series of bytes that was found steady."""
        if series.limits.noise is not COUNT:
            self.note(process, kind, series.visible_rate)

    def note_hidden(self, process: WatchedProcess, kind: str, requests: int) -> None:
        """Records how much could hide in a process that served `requests` before its last window."""
        if hidden := process.first_usage.hidden_bytes:
            self._hidden[process][kind] = hidden / requests

    def smallest_leaks(self) -> dict[str, int]:
        """Returns, for each kind, the smallest leak in bytes per request that would show in every process."""
        smallest: dict[str, float] = {}
        for process, rates in self._rates.items():
            planted = max(filter(None, process.control.values()), default=0)
            for kind, rate in rates.items():
                least = max(rate, planted / self.windows.get(kind, math.inf))
                smallest[kind] = max(least + self._hidden[process].get(kind, 0), smallest.get(kind, 0))
        return {kind: math.ceil(rate) for kind, rate in smallest.items()}

    def doubts(self, processes: list[WatchedProcess]) -> list[str]:
        """Returns a sentence for each process in which the check could have missed a large leak."""
        doubts = []
        for process in processes:
            for planted in (name for name, found in process.control.items() if found is None):
                reason = process.usage.unknown.get(planted, "its readings did not follow them")
                doubts.append(
                    f"The check planted {planted} in {process.name} and did not find them, so it could "
                    f"have missed a leak there: {reason}."
                )
            if (hidden := max(self._hidden[process].values(), default=0)) > _COARSEST_BYTES:
                doubts.append(
                    f"{process.name} was read only from outside, where a leak of {format_bytes(int(hidden))} "
                    "a request could have hidden in memory that it already had. Give its command after --, "
                    f"or raise --horizon to {requests_to_outgrow(process):,}."
                )
        return doubts


def requests_to_outgrow(process: WatchedProcess) -> int:
    """Returns after how many requests a leak of `_COARSEST_BYTES` must show. With an agent that is 0."""
    return math.ceil(process.first_usage.hidden_bytes / _COARSEST_BYTES)
