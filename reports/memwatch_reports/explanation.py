"""What `memwatch explain` prints."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from memwatch.analysis.oom import breakdown
from memwatch.explain.failures import Explanation, Failure
from memwatch.ledger import ALLOCATOR_FREE, UNATTRIBUTED
from memwatch.recording.records import Process
from memwatch.units import format_bytes, format_share
from memwatch_reports.as_json import summary
from memwatch_reports.owners import colour
from memwatch_reports.terminal import bare_table, finding_lines, plain

_BAR, _LINES = 36, 12
#: The owner whose colour each part of a message takes.
_LIKE = {
    breakdown.TENSORS: "weights",
    breakdown.CACHED: ALLOCATOR_FREE,
    breakdown.POOLS: "graphs",
    breakdown.OUTSIDE: UNATTRIBUTED,
    breakdown.UNSEEN: UNATTRIBUTED,
    breakdown.FREE: "baseline",
    "tensors": "weights",
}


def as_text(explanation: Explanation) -> RenderableType:
    parts: list[RenderableType] = [plain(note, "yellow") for note in explanation.run.notes]
    if explanation.run.path is not None:
        parts.append(plain(explanation.run.path, "dim"))
    if not explanation.failures:
        parts.append(Text("No memory error was found in it.", "bold"))
        if not explanation.pools and explanation.run.path is None:
            parts.append(
                Text("A process that only says `Killed` leaves its story in `dmesg -T`: give that.", "dim")
            )
    for failure in explanation.failures:
        finding = failure.finding
        parts += [*([""] if parts else []), *_heading(failure)]
        parts += finding_lines(replace(finding, details={"reasons": finding.details.get("reasons", ())}))
        parts += ["", _bars(failure.parts)] if failure.parts else []
    for device in explanation.pools:
        parts += ["", *_snapshot(explanation.run.processes[0], device, explanation.pools[device])]
    if explanation.run.path is not None:
        parts += [
            plain(f"PyTorch's snapshot: memwatch explain {x}", "dim")
            for x in explanation.run.path.glob("*.pickle")
        ]
    return Group(*parts)


def as_json(explanation: Explanation) -> str:
    findings = [
        asdict(x.finding)
        | {
            "details": x.finding.details
            | {"parts": x.parts, "line": x.line, "count": x.count, "ranks": sorted(x.ranks)}
        }
        for x in explanation.failures
    ]
    said = summary(explanation.run)
    for ledger in said["ledgers"]:
        ledger["pid"] = ledger["pid"] or None
        pools = explanation.pools.get(ledger["device"], {})
        names = ("reserved_bytes", "live_bytes", "largest_free_bytes")
        ledger["pools"] = {name: dict(zip(names, sizes, strict=True)) for name, sizes in pools.items()}
    if explanation.run.path is None:
        said = {name: said[name] for name in ("format", "ledgers")}
    return json.dumps(said | {"findings": findings}, indent=2) + "\n"


def _heading(failure: Failure) -> Iterator[Text]:
    ranks = sorted(failure.ranks)
    listed = (
        f"{ranks[0]} to {ranks[-1]}"
        if len(ranks) > 2 and ranks[-1] - ranks[0] < len(ranks)
        else str(ranks[:16])[1:-1]
    )
    said = [
        f"line {failure.line:,}" if failure.line else "",
        failure.finding.device or "",
        f"rank{'s' * (len(ranks) > 1)} {listed}" if ranks else "",
        f"{failure.count:,} times" if failure.count > 1 else "",
    ]
    if any(said):
        yield plain(" · ".join(filter(None, said)), "bold")


def _bars(parts: dict[str, int]) -> RenderableType:
    table, whole = bare_table("", "", "", ""), max(1, sum(parts.values()))
    table.show_header, table.columns[1].justify, table.columns[2].justify = False, "right", "right"
    for name, size in parts.items():
        bar = Text("█" * round(_BAR * size / whole) or "▏", colour(_LIKE.get(name, name)))
        table.add_row(plain(name), format_bytes(size), Text(format_share(size / whole), "dim"), bar)
    return Padding(table, (0, 4), expand=False)


def _snapshot(
    process: Process, device: str, pools: dict[str, tuple[int, int, int]]
) -> Iterator[RenderableType]:
    ledger = process.last(device).ledger
    total, live = ledger.total_bytes or 0, ledger.owners["tensors"]
    yield plain(f"{device}: {format_bytes(total)} reserved, {format_bytes(live)} allocated", "bold")
    yield Text(f"In bytes: {total:,} and {live:,}. What lies outside PyTorch is in no snapshot.", "dim")
    table = bare_table("pool")
    for name in ("reserved", "live", "free", "largest free block"):
        table.add_column(name, justify="right")
    for name, (reserved, in_use, largest) in sorted(pools.items(), key=lambda each: -each[1][0])[:_LINES]:
        table.add_row(name, *map(format_bytes, (reserved, in_use, reserved - in_use, largest)))
    yield from ("", table)
    table = bare_table()
    for at, name in enumerate(("allocated at", "live", "blocks")):
        table.add_column(name, justify="right" if at else "left", overflow="fold")
    for line in [line for line in process.info.allocations if line.device == device][:_LINES]:
        table.add_row(plain(line.stack[0]), format_bytes(line.size), f"{line.count:,}")
    yield from ("", table)
