"""Every process as a small chart on one scale, so that among many the odd one stands out."""

from statistics import median
from typing import NamedTuple

from memwatch.recording.records import Finding, Run
from memwatch_reports.timeline import highest_in_each

_POINTS = 48


class Tile(NamedTuple):
    name: str
    last_bytes: int | None
    #: Of an SVG polyline, in a box of `_POINTS` by 100.
    points: str
    #: The kind of its first finding.
    trouble: str | None


def overview(run: Run, findings: list[Finding]) -> list[Tile]:
    troubles = {(finding.pid, finding.rank): finding.kind for finding in reversed(findings)}
    lines = []
    for process in (process for process in run.processes if process.samples):
        stretches = highest_in_each(
            process.timeline(process.devices[0]), run.started, run.started + run.seconds, _POINTS
        )
        lines.append((process, [(at, x.ledger.total_bytes or 0) for at, x in enumerate(stretches) if x]))
    top = max(size for _, line in lines for _, size in line)
    # Most of each total is weights and KV, which would flatten the differences.
    bottom = 0.9 * median(median(size for _, size in line) for _, line in lines)
    return [
        Tile(
            process.info.name,
            process.last(process.devices[0]).ledger.total_bytes,
            " ".join(
                f"{at},{100 - 100 * max(0, size - bottom) / max(1, top - bottom):.0f}" for at, size in line
            ),
            troubles.get((process.info.pid, process.info.rank)),
        )
        for process, line in lines
    ]
