"""Works out the smallest leak that a check would have seen, and which processes it was blind to."""

from __future__ import annotations

import math
from collections import defaultdict

from memwatch.leakcheck.processes import WatchedProcess
from memwatch.units import MIB, format_bytes

#: No allocation can be planted from outside, where a leak can hide in all that is already resident. A
#: process is passed only after so many requests that a leak of this size for each would have outgrown that.
_COARSEST_BYTES = MIB


class Sensitivity:
    def __init__(self) -> None:
        #: By subject and kind, the least growth for each request that its readings would have shown.
        self._rates: defaultdict[WatchedProcess, dict[str, float]] = defaultdict(dict)
        #: By kind, the requests in each of its screening windows.
        self.windows: dict[str, int] = {}
        #: By subject that is read from outside, and by kind that it worked on, the growth that could hide.
        self._hidden: defaultdict[WatchedProcess, dict[str, float]] = defaultdict(dict)

    def note(self, subject: WatchedProcess, kind: str, rate: float) -> None:
        self._rates[subject][kind] = max(rate, self._rates[subject].get(kind, 0))

    def note_hidden(self, subject: WatchedProcess, kind: str, requests: int) -> None:
        """For a subject that worked on `requests` of that kind before its last window."""
        if hidden := subject.first_vitals.get("hidden_bytes"):
            self._hidden[subject][kind] = hidden / requests

    def smallest_leaks(self) -> dict[str, int]:
        """Returns the bytes a request for each kind, in the process where that is largest."""
        smallest: dict[str, float] = {}
        for subject, rates in self._rates.items():
            planted = max(filter(None, subject.control.values()), default=0)
            for kind, rate in rates.items():
                least = max(rate, planted / self.windows.get(kind, math.inf))
                smallest[kind] = max(least + self._hidden[subject].get(kind, 0), smallest.get(kind, 0))
        return {kind: math.ceil(rate) for kind, rate in smallest.items()}

    def doubts(self, subjects: list[WatchedProcess]) -> list[str]:
        doubts = []
        for subject in subjects:
            for planted in (name for name, found in subject.control.items() if found is None):
                reason = subject.vitals.get("unknown", {}).get(planted, "its readings did not follow them")
                doubts.append(
                    f"The check planted {planted} in {subject.name} and did not find them, so it could "
                    f"have missed a leak there: {reason}."
                )
            if (hidden := max(self._hidden[subject].values(), default=0)) > _COARSEST_BYTES:
                doubts.append(
                    f"{subject.name} was read only from outside, where a leak of {format_bytes(int(hidden))} "
                    "a request could have hidden in memory that it already had. Give its command after --, "
                    f"or raise --horizon to {requests_to_outgrow(subject):,}."
                )
        return doubts


def requests_to_outgrow(subject: WatchedProcess) -> int:
    """Returns after how many requests the coarsest leak could no longer hide. With an agent that is 0."""
    return math.ceil(int(subject.first_vitals.get("hidden_bytes", 0)) / _COARSEST_BYTES)
