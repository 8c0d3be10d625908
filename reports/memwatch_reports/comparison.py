"""Renders the result of `memwatch diff`, as text or JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby

from rich.console import Group, RenderableType
from rich.text import Text

from memwatch.analysis.regressions import MOMENTS, TOTAL, Change, Comparison, Report
from memwatch.units import MIB, format_bytes, format_time
from memwatch_reports.as_json import FORMAT
from memwatch_reports.owners import in_order
from memwatch_reports.terminal import bare_table, finding_lines, plain


def as_text(comparison: Comparison, sources: tuple[str, str]) -> RenderableType:
    """Draws the verdict, the regressions and the changes. `sources` are the paths of A and B."""
    count, tolerance = len(comparison.findings), format_bytes(comparison.tolerance_bytes)
    verdict = f"{count} regression{'s' * (count != 1)}" if count else "No regression"
    parts: list[RenderableType] = [
        plain(f"{verdict}, at a tolerance of {tolerance}.", "bold red" if count else "bold green"),
        *(
            plain(f"{side} is {source}" + (f", started {format_time(started)}" if started else ""), "dim")
            for side, source, started in zip("AB", sources, comparison.started, strict=True)
        ),
        *(plain(warning, "yellow") for warning in comparison.warnings),
    ]
    for finding in comparison.findings:
        parts += finding_lines(finding)
    for (process, device), changes in groupby(comparison.changes, lambda x: (x.process, x.device)):
        parts += ["", *_section(f"{process} · {device}", list(changes))]
    if comparison.differences:
        table = bare_table("differs", "A", "B")
        for name, values in comparison.differences.items():
            table.add_row(plain(name), *(plain("-" if value is None else value) for value in values))
        parts += ["", table]
    return Group(*parts)


def as_json(comparison: Comparison, sources: tuple[str, str], after: Report) -> str:
    report = {"format": FORMAT, "sources": sources, "ledgers": after["ledgers"], **asdict(comparison)}
    return json.dumps(report, indent=2) + "\n"


def _section(title: str, changes: list[Change]) -> Iterator[RenderableType]:
    """Yields a table of B's sizes and their change from A, for the owners that moved by 1 MiB or more."""
    cells = {(change.owner, change.moment): change for change in changes}
    moments = [moment for moment in MOMENTS if (TOTAL, moment) in cells]
    table = bare_table("owner")
    for moment in moments:
        table.add_column(MOMENTS[moment], justify="right")
        table.add_column(justify="right")
    for owner in [*in_order(x.owner for x in changes if abs(x.growth) >= MIB and x.owner != TOTAL), TOTAL]:
        row = [text for moment in moments for text in _cell(cells.get((owner, moment)))]
        table.add_row(plain(owner), *row, style="bold" if owner == TOTAL else "")
    yield from (plain(title, "bold"), table)


def _cell(change: Change | None) -> tuple[Text, Text]:
    if change is None:
        return Text("-"), Text()
    moved = f"{'+' * (change.growth > 0)}{format_bytes(change.growth)}" if abs(change.growth) >= MIB else ""
    return Text(format_bytes(change.after_bytes)), Text(moved, "red" if change.growth > 0 else "green")
