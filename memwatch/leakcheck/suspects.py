"""What a check knows about each thing that has grown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from memwatch.agent.census import Holder
from memwatch.analysis.growth import Growth, Limits, Point, judge, smallest_visible_rate
from memwatch.leakcheck.processes import BYTES, HOST_PARTS, Change, WatchedProcess, noise_of
from memwatch.leakcheck.segments import SegmentMaker
from memwatch.probes.levels import GPU, HEAP

#: A plateau must last this share of the growth before it.
PLATEAU_SHARE = 1 / 9


class Place(NamedTuple):
    """Where growth can be: one level or one holder, in one process."""

    process: WatchedProcess
    #: The level's name, or the holder's key.
    key: str


class TracedWindow(NamedTuple):
    """The length of a window that was sent with tracing on, and the census after it."""

    requests: int
    census: dict[str, Any]


@dataclass
class Suspect:
    """A holder, or else a level, that has grown in one process."""

    process: WatchedProcess
    key: str
    #: It is "open" while it is being followed, and "declared" if its holder declares a limit.
    state: Literal["open", "plateau", "declared", "leak"] = "open"
    #: The growth per request, by kind of request.
    rates: dict[str, float] = field(default_factory=dict)
    #: How much it has grown, and over how many requests, while it was followed.
    size: int = 0
    requests: int = 0
    holder: Holder | None = None
    #: Whether it was called a leak before the horizon, because it would have exhausted the process.
    ran_out: bool = False
    #: The longest wait that the growth has outlasted.
    waited_seconds: float = 0
    #: The last window in which it grew.
    change: Change | None = None
    traced: TracedWindow | None = None
    #: The process that makes the files, if what grows is /dev/shm.
    maker: SegmentMaker | None = None

    @property
    def level(self) -> str:
        """The level in which its growth shows. For a holder, that is the one closest to it in growth."""
        if self.holder is None or self.change is None:
            return self.key
        size = self.holder.size
        parts = {name: gain for name, gain in self.change.growth.items() if name in (*HOST_PARTS, GPU)}
        return min(parts, key=lambda name: abs(parts[name] - size))

    @property
    def allowance_share(self) -> float:
        """The fraction of its process's growth allowance that it has taken."""
        if self.holder is None:
            return self.process.allowance_share(self.key, self.size)
        return self.process.allowance_share(GPU if self.holder.gpu_bytes else HEAP, self.size)


class Series:
    """The size of one level or holder over consecutive windows, and the growth analysis's answer for it."""

    def __init__(self, key: str, horizon: float, least_plateau: float) -> None:
        self.limits = Limits(noise_of(key), horizon, least_plateau, PLATEAU_SHARE)
        self.points, self.growth = [Point(0, 0)], Growth("steady")
        #: Whether it grew by no more than noise in the last window.
        self.is_quiet = True

    def add(self, requests: int, change: int) -> None:
        """Appends a window, and judges the series again."""
        self.points.append(Point(self.points[-1].progress + requests, self.points[-1].level + change))
        self.growth = judge(self.points, self.limits)
        self.is_quiet = change < self.limits.noise.allows(requests)

    @property
    def is_rising(self) -> bool:
        return self.growth.answer != "steady"

    @property
    def visible_rate(self) -> float:
        """The smallest steady growth per request that the last windows would have shown."""
        return smallest_visible_rate(self.points, self.limits.noise)

    @property
    def is_blurred(self) -> bool:
        """Whether so much was freed in the last windows that it could have hidden a leak."""
        last_window = self.points[-1].progress - self.points[-2].progress
        floor = max(BYTES.per_unit, BYTES.amount / last_window)
        return self.limits.noise is BYTES and self.visible_rate > 2 * floor

    @property
    def needs_another_window(self) -> bool:
        """Whether it is blurred, and has had no more than three windows in which to clear."""
        return self.is_blurred and len(self.points) <= 4
