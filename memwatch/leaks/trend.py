"""One level, over consecutive windows of one kind of request: is it still growing?"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from memwatch.units import KIB


class Floor(NamedTuple):
    """A window is quiet if it grew by less than either of these."""

    per_request: float
    per_window: int

    def allows(self, requests: int) -> float:
        return max(self.per_window, self.per_request * requests)


BYTES, COUNT = Floor(512, 8 * KIB), Floor(1 / 16, 2)
#: For a resident set or a driver's total, which move in pages and with an allocator's caches.
COARSE = Floor(KIB, 128 * KIB)


class Window(NamedTuple):
    requests: int
    growth: int


@dataclass
class Trend:
    floor: Floor
    #: A plateau is at least this many requests, and a ninth of the growth before it.
    least_plateau: int
    windows: list[Window] = field(default_factory=list)

    def is_quiet(self, window: Window) -> bool:
        return window.growth < self.floor.allows(window.requests)

    @property
    def rising(self) -> list[Window]:
        """The windows since the last plateau. Empty if the level is on one now, or has never grown."""
        rising: list[Window] = []
        quiet = 0
        for window in self.windows:
            quiet = quiet + window.requests if self.is_quiet(window) else 0
            if rising or not quiet:
                rising.append(window)
            if quiet and quiet >= max(self.least_plateau, (_requests(rising) - quiet) // 9):
                rising = []
        return rising

    @property
    def span(self) -> int:
        return _requests(self.rising)

    @property
    def is_steady(self) -> bool:
        """It grew in each of the last three windows."""
        return len(self.rising) >= 3 and not any(map(self.is_quiet, self.windows[-3:]))

    def is_leak(self, horizon: int) -> bool:
        """It still grew in a window that began past the horizon."""
        rising = self.rising
        return bool(rising) and _requests(rising[:-1]) >= horizon and not self.is_quiet(rising[-1])

    @property
    def rate(self) -> float:
        """A request's growth: the median over requests, so that a one-time step does not move it."""
        windows = sorted(self.rising or self.windows, key=lambda window: window.growth / window.requests)
        passed = 0
        for window in windows:
            if (passed := passed + window.requests) * 2 >= _requests(windows):
                return window.growth / window.requests
        return 0

    @property
    def smallest_seen(self) -> float:
        """The least steady growth that would have lifted the last two windows' higher one over the floor."""
        return min((self.floor.allows(w.requests) - min(0, w.growth)) / w.requests for w in self.windows[-2:])


def _requests(windows: list[Window]) -> int:
    return sum(window.requests for window in windows)
