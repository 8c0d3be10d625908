"""Whether the growth in an ordinary run is a leak, from its ledgers alone.

What is judged is unattributed memory at its lowest in each stretch of requests, since peaks come and go.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from memwatch.leaks import HORIZON
from memwatch.leaks.lows import Lows
from memwatch.leaks.trend import Floor, Trend, Window
from memwatch.ledger import UNATTRIBUTED
from memwatch.recording.records import Allocation, Finding, Low, Process, Run
from memwatch.units import KIB, MIB, format_bytes, format_seconds

_STRETCHES = 8
#: A stretch whose rate is this many times above or below the median had a step in it.
_STEP = 4
# A resident set is far coarser than what `memwatch check` reads.
_FLOOR, _NOTABLE_BYTES = Floor(KIB, 256 * KIB), 8 * MIB
_NOTABLE_TRACED_BYTES = 16 * KIB
_FINDINGS = {
    "leak": ("leak", "`memwatch check` names its line and its holder."),
    "growing": (
        "growth",
        "A cache that is still filling looks the same. `memwatch check --url` tells them apart.",
    ),
    "bounded": ("bounded_growth", "It is no leak. Leave room for it."),
}


@dataclass(frozen=True)
class Outlook:
    verdict: Literal["steady", "bounded", "leak", "growing", "too early"]
    text: str
    size: int | None = None
    bytes_per_request: int | None = None


def outlooks(run: Run) -> Iterator[tuple[Process, str, Outlook]]:
    """For each process and device of which something can be said.

    One that `check` has judged is left to that.
    """
    lows = [
        (p, device, _lows(p, device))
        for p in run.processes
        if "leak_check" not in p.info.facts
        for device in p.devices
    ]
    # Each cached page has Python objects behind it, which stop growing when the pool is full.
    filling = any(
        len(x) > 2 and x[-1].cached_bytes > 1.02 * max(y.cached_bytes for y in x[:-2]) + MIB for *_, x in lows
    )
    for process, device, points in lows:
        outlook = _outlook(points, filling) if points else _over_time(process, device)
        if outlook is not None and outlook.verdict == "leak" and process.info.watched == "outside":
            outlook = replace(outlook, verdict="growing")
        if (outlook is None or outlook.verdict in ("steady", "too early")) and not filling:
            outlook = _by_line(process, device) or outlook
        if outlook is not None:
            yield process, device, outlook


def growth_findings(run: Run) -> Iterator[Finding]:
    for process, device, outlook in outlooks(run):
        if outlook.verdict in _FINDINGS:
            info, (kind, remedy) = process.info, _FINDINGS[outlook.verdict]
            message = f"{info.label}, on {device}: {outlook.text}"
            finding = Finding(kind, info.pid, info.rank, message, remedy, device, UNATTRIBUTED, outlook.size)
            if kind != "bounded_growth" and (line := _growing_line(process, device)):
                finding = replace(finding, site=line.stack[0], stack=line.stack[1:])
            yield replace(finding, bytes_per_request=outlook.bytes_per_request)


def _growing_line(process: Process, device: str) -> Allocation | None:
    """The traced line that has gained most, of those that have gained again and again."""
    lines = [x for x in process.info.allocations if x.device == device and x.rises >= 3 and x.grown > 0]
    return max(lines, key=lambda line: line.grown, default=None)


def _by_line(process: Process, device: str) -> Outlook | None:
    """Tracing sees growth that is still too small for a resident set to show."""
    if (line := _growing_line(process, device)) is None or line.grown < _NOTABLE_TRACED_BYTES:
        return None
    text = f"one line has gained {format_bytes(line.grown)} of traced memory lately, in {line.rises} rises."
    return Outlook("growing", text, line.grown)


def _over_time(process: Process, device: str) -> Outlook | None:
    """For another program, with no count of requests. Its first half is left out, since it may be loading."""
    samples = [x for x in process.timeline(device) if x.ledger.unattributed_bytes is not None]
    if process.info.watched == "library" or len(samples) < 3 * _STRETCHES:
        return None
    start, seconds = (samples[0].time + samples[-1].time) / 2, (samples[-1].time - samples[0].time) / 2
    lows: dict[int, int] = {}
    for sample in (sample for sample in samples if sample.time >= start):
        at, size = min(4, int((sample.time - start) / seconds * 5)), sample.ledger.unattributed_bytes or 0
        lows[at] = min(size, lows.get(at, size))
    steps = [later - earlier for earlier, later in pairwise(lows.values())]
    if (
        len(steps) < 4
        or min(steps) < max(_FLOOR.per_window, sum(steps) // 20)
        or sum(steps) < _NOTABLE_BYTES // 2
    ):
        return None
    hourly, during = format_bytes(round(sum(steps) / (0.8 * seconds) * 3600)), format_seconds(seconds)
    return Outlook(
        "growing", f"unattributed memory has grown steadily for {during}: {hourly} an hour.", sum(steps)
    )


def _lows(process: Process, device: str) -> list[Low]:
    """The lowest point of each stretch."""
    points = process.lows.get(device)
    if points is None:
        lows = Lows()
        for sample in process.timeline(device):
            lows.add(sample)
        points = lows.points()
    stretches: dict[int, Low] = {}
    for point in points:
        at = (
            (point.requests - points[0].requests)
            * _STRETCHES
            // (points[-1].requests - points[0].requests + 1)
        )
        stretches[at] = min(stretches.get(at, point), point, key=lambda low: low.unattributed_bytes)
    return list(stretches.values())


def _outlook(lows: list[Low], filling: bool) -> Outlook:
    first, last = lows[0], lows[-1]
    requests, size = last.requests - first.requests, last.unattributed_bytes - first.unattributed_bytes
    windows = [
        Window(b.requests - a.requests, b.unattributed_bytes - a.unattributed_bytes)
        for a, b in pairwise(lows)
    ]
    trend, over = Trend(_FLOOR, requests // 5, windows), f"over {requests:,} requests"
    enough = requests >= HORIZON and len(windows) >= 4
    if size < _NOTABLE_BYTES:
        if enough and not trend.rising:
            return Outlook("steady", f"unattributed memory has been steady {over}.", size)
        return Outlook(
            "too early",
            f"unattributed memory has moved by {format_bytes(size)} {over}: too early to tell.",
            size,
        )
    grown = f"unattributed memory has grown by {format_bytes(size)} {over}"
    if len(windows) >= 4 and not trend.rising:
        return Outlook("bounded", f"{grown}, and has since stopped.", size)
    rate = _rate(trend)
    # One step, or two, is warm-up.
    steady = trend.is_leak(HORIZON) and sum(not trend.is_quiet(window) for window in trend.rising) >= 4
    if steady and not filling:
        hourly = format_bytes(round(rate * requests / max(last.time - first.time, 1) * 3600))
        during = format_seconds(last.time - first.time)
        text = f"{grown} in {during}, with no plateau: {format_bytes(rate)} a request, or {hourly} an hour."
        return Outlook("leak", text, size, rate)
    why = "the prefix cache is still filling" if filling else f"a leak has no plateau within {HORIZON:,}"
    return Outlook("too early", f"{grown}: too early to tell, since {why}.", size, rate)


def _rate(trend: Trend) -> int:
    """Over all the stretches with no step. Scraped counts lag unevenly, which cancels only in a sum."""
    median, windows = trend.rate, trend.rising or trend.windows
    usual = [x for x in windows if median / _STEP <= x.growth / x.requests <= median * _STEP]
    return round(sum(x.growth for x in usual) / sum(x.requests for x in usual) if usual else median)
