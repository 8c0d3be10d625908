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
# A resident set is far coarser than what `memwatch check` reads.
_FLOOR, _NOTABLE_BYTES = Floor(KIB, 256 * KIB), 8 * MIB
_FINDINGS = {
    "leak": ("leak", "`memwatch check` names its line and its holder."),
    "bounded": ("bounded_growth", "It is no leak. Leave room for it."),
}


@dataclass(frozen=True)
class Outlook:
    verdict: Literal["steady", "bounded", "leak", "too early"]
    text: str
    size: int | None = None
    bytes_per_request: int | None = None


def outlooks(run: Run) -> Iterator[tuple[Process, str, Outlook]]:
    """For each process and device that counts its requests. One that `check` has judged is left to that."""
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
        if points:
            yield process, device, _outlook(points, filling)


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
    rate = round(trend.rate)
    # One step, or two, is warm-up.
    steady = trend.is_leak(HORIZON) and sum(not trend.is_quiet(window) for window in trend.rising) >= 4
    if steady and not filling:
        hourly = format_bytes(round(rate * requests / max(last.time - first.time, 1) * 3600))
        during = format_seconds(last.time - first.time)
        text = f"{grown} in {during}, with no plateau: {format_bytes(rate)} a request, or {hourly} an hour."
        return Outlook("leak", text, size, rate)
    why = "the prefix cache is still filling" if filling else f"a leak has no plateau within {HORIZON:,}"
    return Outlook("too early", f"{grown}: too early to tell, since {why}.", size, rate)
