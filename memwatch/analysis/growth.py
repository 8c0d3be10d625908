"""The growth analysis: pure functions from a series of memory levels to one of four answers.

Recordings, live readings, traced lines, `memwatch check` and the pytest plugin all use it. They differ
only in their `Limits`, and in whether progress is counted in requests or in seconds.

It judges the memory that was *kept*: at each point, the lowest level from there on. Peaks and the teeth
of a sawtooth are thus left out, and a staircase counts as much as a ramp.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Literal, NamedTuple

Answer = Literal["steady", "growing", "leak", "cannot tell"]
#: The reason why an answer is "cannot tell".
Doubt = Literal["too short", "slight", "recent rise", "may be a cycle"]
#: Growth in fewer steps than this, or over a short stretch, must be this many times the notable amount.
_MANY_STEPS, _STRONG = 5, 4
#: A rise is a one-time step if it is this many times the third largest.
_OUTLIER = 4
#: A stretch is flat if it grows this many times more slowly than the growth before it.
_SLOWER = 8


class Point(NamedTuple):
    """One reading of a memory level, in bytes."""

    #: How far the run has gone, in requests or seconds. It increases from each point to the next.
    progress: float
    level: int
    #: Whether the process was importing or starting since the previous point. If so, a rise is not counted.
    starting: bool = False


class Noise(NamedTuple):
    """The noise floor. Growth is noise if its rate is below `per_unit` or its size is below `amount`."""

    per_unit: float
    amount: int

    def allows(self, span: float) -> float:
        """Returns the most growth that is still noise over `span` requests or seconds."""
        return max(self.amount, self.per_unit * span)


@dataclass(frozen=True)
class Limits:
    """The thresholds that decide what counts as growth. Lengths are in the unit of the series' progress."""

    noise: Noise
    #: Growth that lasts this long with no plateau is a leak.
    horizon: float
    #: A plateau lasts at least this long, and at least this share of the growth before it.
    least_plateau: float
    plateau_share: float
    #: Nothing is concluded from a stretch shorter than this.
    least_span: float = 0
    #: Less growth than this is never called growing or a leak.
    notable: int = 0


@dataclass(frozen=True)
class Growth:
    """An answer, with the growth that it rests on. For "steady", that is any growth that has stopped."""

    answer: Answer
    amount: int = 0
    #: Bytes for each request or second. For growth that recurs, one-time steps are left out.
    rate: float = 0.0
    #: Where the growth began and ended, as progress.
    start: float = 0.0
    end: float = 0.0
    #: How long the level has been flat since the growth ended.
    plateau: float = 0.0
    doubt: Doubt | None = None

    @property
    def span(self) -> float:
        return self.end - self.start

    @property
    def recurs(self) -> bool:
        """Whether the growth is still going on."""
        return self.answer in ("growing", "leak")


def judge(points: Sequence[Point], limits: Limits) -> Growth:
    """Returns whether the level is steady, growing or leaking, or why that cannot be told."""
    points = points[max(0, next((at for at in range(1, len(points)) if not points[at].starting), 0) - 1) :]
    observed = sum(b.progress - a.progress for a, b in pairwise(points) if not b.starting)
    if not observed or observed < limits.least_span:
        return Growth("cannot tell", doubt="too short")
    levels = [point.level for point in points]
    if max(levels) - min(levels) < limits.noise.amount:
        return Growth("steady", plateau=observed)
    kept = list(accumulate(reversed(levels), min))[::-1]
    length, precedents = _without_last_peak(points, kept, limits)
    progress = [point.progress for point in points[:length]]
    rises = [0 if points[at].starting else kept[at] - kept[at - 1] for at in range(1, length)]
    scatter = _scatter(points, kept, length)
    noise = limits.noise._replace(amount=max(limits.noise.amount, scatter.jitter))
    growth = _judge_rises(progress, rises, replace(limits, noise=noise), scatter)
    if growth.answer != "steady":
        return growth
    amount, start, end = kept[-1] - kept[length - 1], progress[-1], points[-1].progress
    if precedents == 1 and amount >= limits.notable and end - start >= limits.least_plateau:
        return Growth("cannot tell", amount, amount / (end - start), start, end, doubt="may be a cycle")
    # A rise that only recovered from an earlier dip is not growth.
    return replace(growth, amount=max(0, min(growth.amount, kept[length - 1] - min(levels[:8]))))


def before_release(points: Sequence[Point]) -> Sequence[Point]:
    """Returns the series of a process that has ended, without the final fall as it freed its memory."""
    count, width = len(points), max(1, len(points) // 8)
    if count < 4:
        return points
    levels = [point.level for point in points]
    starts = range(count // 2 - width // 2, count - width + 1, max(1, width // 4))
    held = max(min(levels[at : at + width]) for at in starts)
    released = held - (held - min(levels[: count // 2])) // 4
    while levels[count - 1] < released:
        count -= 1
    if count < len(points):  # Cut the series where the fall began.
        count = 1 + max(range(max(0, count - min(4, width)), count), key=levels.__getitem__)
    return points[:count]


def smallest_visible_rate(points: Sequence[Point], noise: Noise) -> float:
    """Returns the least steady growth that would have lifted one of the last two intervals over the noise."""
    intervals = [(b.progress - a.progress, b.level - a.level) for a, b in pairwise(points[-3:])]
    return min((noise.allows(span) - min(0, change)) / span for span, change in intervals)


def _without_last_peak(points: Sequence[Point], kept: list[int], limits: Limits) -> tuple[int, int]:
    """Sets aside a final rise if it resembles earlier peaks that the level came back down from.

    Nothing follows the last point, so the last tooth of a sawtooth would otherwise count as kept. Returns the
    number of points to judge, and the number of such earlier peaks.
    """
    first, last = points[0].progress, points[-1].progress
    excess = [point.level - low for point, low in zip(points, kept, strict=True)]
    highest = max(excess)
    for start in _suffixes(len(points)):
        half = (kept[-1] - kept[start]) / 2
        if 2 * half < limits.noise.allows(last - points[start].progress) or half >= highest:
            continue
        lasted = last - points[bisect_left(kept, kept[start] + half) - 1].progress
        precedents = 0
        for is_peak, run in groupby(range(len(points)), lambda at: excess[at] > half):  # noqa: B023
            if is_peak:
                peak = list(run)
                began, ended = points[max(0, peak[0] - 1)].progress, points[peak[-1]].progress
                # A peak in the first quarter was part of starting, and is not expected again.
                precedents += 2 * (ended - began) >= lasted and 4 * (ended - first) > last - first
        if precedents:
            cut = bisect_left(points, last - 2 * lasted, key=lambda point: point.progress)
            return min(len(points) - 1, max(start, cut) + 1), precedents
    return len(points), 0


class _Scatter(NamedTuple):
    """Describes how far the samples lie above the memory that was kept."""

    #: How far the samples may have missed the true minima.
    jitter: int = 0
    #: The height of a usual peak, and how long one may last.
    peak: int = 0
    peak_span: float = 0

    def could_fake(self, held_for: float) -> int:
        """Returns the largest rise that the scatter alone could have made, if it has held for that long."""
        return max(3 * self.jitter, self.peak if held_for <= self.peak_span else 0)


def _scatter(points: Sequence[Point], kept: list[int], length: int) -> _Scatter:
    """Measures the scatter of the first `length` points. With too few points, it is taken to be zero."""
    if length < 16:
        return _Scatter()
    excess = sorted(points[at].level - kept[at] for at in range(length))
    span = 2 * (points[-1].progress - points[length - 4].progress)
    return _Scatter(excess[length // 5], excess[length * 9 // 10], span)


def _judge_rises(progress: list[float], rises: list[int], limits: Limits, scatter: _Scatter) -> Growth:
    """Looks for growth that has not stopped, in ever shorter stretches that end with the series.

    A slow leak that follows a large warm-up shows only in a stretch that leaves the warm-up out.
    """
    doubtful, settled = None, None
    for start in _suffixes(len(progress)):
        at, own = progress[start:], rises[start:]
        if (whole := _measure(at, own, limits)) is None:
            continue
        recurring = _measure(at, _without_steps(at, own), limits)
        if recurring and (growth := _recurring_answer(recurring, limits, scatter)):
            if growth.recurs:
                return growth
            doubtful = doubtful or growth
        growth, least = whole.growth, max(1, limits.notable)
        is_real = growth.amount >= scatter.could_fake(at[-1] - growth.start)
        is_recent = whole.recent_amount >= max(least, scatter.could_fake(whole.recent_age))
        goes_on = (
            is_real
            and growth.amount >= least
            and whole.steps >= 3
            and 4 * whole.recent_amount > growth.amount
        )
        if not whole.has_stopped and (is_recent or goes_on):
            doubtful = doubtful or replace(growth, answer="cannot tell", doubt="recent rise")
        elif is_real and whole.has_stopped:
            settled = settled or growth
        elif is_real and not settled:  # Its last rise is only a peak, so it is measured without that.
            earlier = bisect_left(at, at[-1] - whole.recent_age) - 1
            rest = _measure(at, own[:earlier] + [0] * (len(own) - earlier), limits)
            settled = rest.growth if rest and rest.has_stopped else None
    return doubtful or settled or Growth("steady", plateau=progress[-1] - progress[0])


def _recurring_answer(measured: _Measured, limits: Limits, scatter: _Scatter) -> Growth | None:
    """Returns the answer that the growth in one stretch supports, if it is spread out and goes on."""
    growth = measured.growth
    if measured.has_stopped or not measured.is_even or growth.span < limits.least_span:
        return None
    is_brief, has_few_steps = growth.span < limits.least_plateau, measured.steps < _MANY_STEPS
    if is_brief and (has_few_steps or growth.amount < scatter.peak):
        return None
    if growth.amount >= limits.notable * (_STRONG if is_brief or has_few_steps else 1):
        return replace(growth, answer="leak" if growth.span >= limits.horizon else "growing")
    is_noise = is_brief or has_few_steps or growth.amount < 2 * limits.noise.amount
    return None if is_noise else replace(growth, answer="cannot tell", doubt="slight")


def _suffixes(count: int) -> Iterator[int]:
    """Yields the starts of ever shorter final stretches, each with a fifth fewer points than the last."""
    start = 0
    while start < count - 1:
        yield start
        start += max(1, (count - start) // 5)


def _without_steps(progress: list[float], rises: list[int]) -> list[int]:
    """Cuts the two largest rises down to the third, if they stand out. One or two steps are only warm-up."""
    if len(rises) < 3:
        return [0] * len(rises)
    spans = [b - a for a, b in pairwise(progress)]
    size = heapq.nlargest(3, rises)[-1]
    rate = heapq.nlargest(3, (rise / span for rise, span in zip(rises, spans, strict=True)))[-1]
    usual = (max(size, int(rate * span)) for span in spans)
    return [most if rise > _OUTLIER * most else rise for rise, most in zip(rises, usual, strict=True)]


class _Measured(NamedTuple):
    """The growth in one stretch of a series, and its shape."""

    growth: Growth
    #: Whether the growth is spread over its span, rather than bunched at one end.
    is_even: bool
    has_stopped: bool
    #: The growth within the last stretch as long as a plateau, and how long ago half of that was reached.
    recent_amount: int
    recent_age: float
    #: The total growth divided by the largest single rise.
    steps: float


def _measure(progress: list[float], rises: list[int], limits: Limits) -> _Measured | None:
    """Describes the growth in one stretch. Returns None if that is only noise."""
    sums = [0, *accumulate(rises)]
    total, last = sums[-1], progress[-1]
    if total < limits.noise.allows(last - progress[0]):
        return None

    def reached(share: float) -> tuple[int, float]:
        at = bisect_left(sums, share * total)
        before = (sums[at] - share * total) / rises[at - 1]
        return at, progress[at] - before * (progress[at] - progress[at - 1])

    (first, early), (_, middle), (final, late) = map(reached, (0.1, 0.5, 0.9))
    # The rate is taken from the top of one rise to the top of another, which is exact for stairs and ramps.
    first -= first == final
    rate = (sums[final] - sums[first]) / (progress[final] - progress[first])

    def is_flat(since: int, until: int) -> bool:
        span = progress[until] - progress[since]
        return sums[until] - sums[since] < rate * span / _SLOWER

    end = next(
        at
        for at in range(final, len(progress))
        if is_flat(at, -1) or total - sums[at] < limits.noise.allows(last - progress[at])
    )
    flats = [list(run) for flat, run in groupby(range(first, final), lambda x: is_flat(x, x + 1)) if flat]
    pause = max((progress[run[-1] + 1] - progress[run[0]] for run in flats), default=0)
    start = max(progress[0], progress[first] - sums[first] / rate)
    growth = Growth("steady", total, rate, start, progress[end], last - progress[end])
    needed = max(limits.least_plateau, limits.plateau_share * growth.span)
    is_even = 0.2 <= (middle - early) / (late - early) <= 0.8
    recent = total - sums[max(0, bisect_right(progress, last - needed) - 1)]
    age = last - progress[bisect_left(sums, total - recent / 2)]
    return _Measured(
        growth, is_even, growth.plateau >= max(needed, 1.5 * pause), recent, age, total / max(rises)
    )
