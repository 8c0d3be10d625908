"""The rows that the terminal and the page both show."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from memwatch.leaks.history import outlooks
from memwatch.ledger import HOST, UNATTRIBUTED, Ledger
from memwatch.plans import HEADROOM, Plan
from memwatch.recording.records import Event, Finding, Phase, Process, Run
from memwatch.units import format_bytes, format_seconds
from memwatch_reports.owners import in_order

_FIGURES = ("total_bytes", "peak_bytes", "unattributed_bytes")
_ALL_IN_FULL, _FEATURED = 18, 8
#: A budget of more than this many times the total is left off a picture, which it would flatten.
FAR_BUDGET = 3


class Row(NamedTuple):
    label: str
    #: "owner", "part" (of the row above), or "total".
    kind: str
    #: One for each ledger: its size as text, and its share of that ledger's total if it has one.
    cells: list[tuple[str, float | None]]


def ledger_rows(ledgers: Sequence[Ledger]) -> list[Row]:
    def row(label: str, kind: str, sizes: Sequence[int | None], absent: Sequence[bool] = ()) -> Row:
        cells = [
            ("-", None)
            if gone
            else (format_bytes(size), size / x.total_bytes if size and x.total_bytes else None)
            for size, x, gone in zip(sizes, ledgers, absent or [False] * len(ledgers), strict=True)
        ]
        return Row(label, kind, cells)

    names = [name for x in ledgers for name in (*x.owners, *x.unknown) if name not in _FIGURES]
    rows = [
        row(
            name,
            "owner",
            [x.owners.get(name) for x in ledgers],
            [name not in x.owners | x.unknown for x in ledgers],
        )
        for name in in_order(names)
    ]
    rows.append(row(UNATTRIBUTED, "owner", [x.unattributed_bytes for x in ledgers]))
    if not all(unsplit := [x.unattributed_inside_bytes is None for x in ledgers]):
        rows.append(row("in PyTorch", "part", [x.unattributed_inside_bytes for x in ledgers], unsplit))
        rows.append(row("outside it", "part", [x.unattributed_outside_bytes for x in ledgers], unsplit))
    totals = [(("~" if x.estimated else "") + format_bytes(x.total_bytes), None) for x in ledgers]
    rows.append(Row("total", "total", list(totals)))
    if any(x.budget_bytes for x in ledgers):
        rows.append(
            Row(
                "budget",
                "total",
                [(format_bytes(x.budget_bytes) if x.budget_bytes else "-", None) for x in ledgers],
            )
        )
    return rows


def caveats(ledgers: Sequence[Ledger]) -> list[str]:
    """Why each unknown or estimated figure is so."""
    lines = [
        f"{name.removesuffix('_bytes')} is {state}: {reason}"
        for ledger in ledgers
        for state, reasons in (("unknown", ledger.unknown), ("an estimate", ledger.estimated))
        for name, reason in reasons.items()
        if name not in _FIGURES[1:]
    ]
    return list(dict.fromkeys(lines))


def plan_rows(plan: Plan, peaks: Mapping[str, int] | None = None) -> list[Row]:
    """Each item as planned and, given `peaks`, at its highest. `~` marks an estimate."""

    def row(label: str, kind: str, planned: int, *peak: int | None) -> Row:
        text = "~" * (label in plan.estimated) + format_bytes(planned)
        actual = [(format_bytes(size), size / planned if size and planned else None) for size in peak]
        return Row(label, kind, [(text, planned / plan.budget_bytes), *actual])

    items = [item for item in in_order(plan.items.keys() - {HEADROOM}) if plan.items[item]]
    rows = [
        row(item, "owner", plan.items[item], *([] if peaks is None else [peaks.get(item)]))
        for item in (*items, *({HEADROOM} & plan.items.keys()))
    ]
    if (unused := plan.budget_bytes - sum(plan.items.values())) > plan.budget_bytes // 200:
        rows.append(row("not needed", "owner", unused))
    return [*rows, Row("budget", "total", [(format_bytes(plan.budget_bytes), None)])]


def plan_notes(plan: Plan) -> list[str]:
    estimates = ["~ marks an estimate. KV gets what the rest leaves."] if plan.estimated else []
    return [f"The budget is {plan.source}.", *estimates]


class DeviceTable(NamedTuple):
    #: The host's memory, then each GPU by its number in nvidia-smi.
    devices: list[str]
    #: Each process's name and, for each device, its total and whether that is not its own device.
    rows: list[tuple[str, list[tuple[str, bool]]]]


def device_name(ledger: Ledger) -> str:
    return ledger.device if ledger.driver_index is None else f"GPU {ledger.driver_index}"


def device_table(run: Run) -> DeviceTable:
    held = [{device_name(x): x for x in (p.last(d).ledger for d in p.devices)} for p in run.processes]
    devices = sorted({name for row in held for name in row}, key=lambda name: (name != HOST, len(name), name))
    several_hosts, rows = len({process.info.host for process in run.processes}) > 1, []
    for process, ledgers in zip(run.processes, held, strict=True):
        info = process.info
        cells = [
            (format_bytes(ledgers[name].total_bytes), info.strays_on(ledgers[name].device))
            if name in ledgers
            else ("-", False)
            for name in devices
        ]
        rows.append((f"{info.name} on {info.host}" if several_hosts else info.name, cells))
    return DeviceTable(devices, rows)


PHASE_COLUMNS = ("phase", "count", "time", "peak", "rise", "at its peak")


def phase_row(phase: Phase) -> tuple[str, ...]:
    named = (
        f"{name} {x:,}" if isinstance(x, int | float) else f"{name} {x}" for name, x in phase.shape.items()
    )
    shape = "start-up" if phase.startup else ", ".join(named)
    sizes = (format_bytes(phase.peak_bytes), format_bytes(phase.rise_bytes))
    return phase.name, f"{phase.count:,}", format_seconds(phase.seconds), *sizes, shape


ALLOCATION_COLUMNS = ("line", "traced and live", "blocks", "grown lately")


def allocation_rows(process: Process, device: str) -> list[tuple[str, ...]]:
    """The lines that keep growing, and then those that hold most."""
    lines = [line for line in process.info.allocations if line.device == device]
    lines.sort(key=lambda line: (-line.grown * (line.rises > 1 and line.grown > 0), -line.size))
    return [
        (x.stack[0], format_bytes(x.size), f"{x.count:,}", format_bytes(x.grown) if x.grown > 0 else "")
        for x in lines[:10]
    ]


def describe_event(event: Event) -> str:
    details = [format_bytes(event.nbytes)] if event.nbytes is not None else []
    details += [event.message] if event.message else []
    return f"{event.kind} ×{event.count:,}" + (f" ({'; '.join(details)})" if details else "")


def evidence(finding: Finding) -> list[str]:
    """What a finding has beyond its message and remedy."""
    lines = finding.evidence()
    if owners := finding.details.get("owners") or finding.details.get("remaining"):
        held = [f"{owner} {format_bytes(owners[owner])}" for owner in in_order(owners) if owners[owner]]
        lines.append(f"It held: {', '.join(held)}")
    if others := finding.details.get("other_processes"):
        named = [f"{x['name'] or 'pid'} {x['pid']} with {format_bytes(x['bytes'])}" for x in others[:3]]
        lines.append(f"Largest others on the device: {', '.join(named)}")
    return lines


def growth_lines(run: Run) -> list[str]:
    """What can be said of growth that is no finding: the process that grew most, for each verdict."""
    lines = []
    for verdict in ("too early", "steady"):
        if found := [
            (x.size or 0, p.info.name, device, x.text)
            for p, device, x in outlooks(run)
            if x.verdict == verdict
        ]:
            _, name, device, text = max(found)
            others = f" The same verdict holds for {len(found) - 1} more." if len(found) > 1 else ""
            lines.append(f"Growth: in {name}, on {device}, {text}{others}")
    return lines


def featured(run: Run, findings: Sequence[Finding]) -> tuple[list[tuple[Process, str]], str]:
    """The ledgers to show in full, and what to say if those are not all."""
    ledgers = [(process, device) for process in run.processes for device in process.devices]
    if len(ledgers) <= _ALL_IN_FULL:
        return ledgers, ""
    places = {(x.pid, x.rank, x.device): at for at, x in reversed(list(enumerate(findings)))}

    def importance(each: tuple[Process, str]) -> tuple[int, int]:
        (process, device), info = each, each[0].info
        place = places.get(
            (info.pid, info.rank, device), places.get((info.pid, info.rank, None), len(findings))
        )
        return place, -(process.last(device).ledger.peak_bytes or 0)

    said = (
        f"Of {len(ledgers)} ledgers, {_FEATURED} are shown in full: those with "
        "findings, and then the largest. "
        "For another, give `memwatch report` its process's file."
    )
    return sorted(ledgers, key=importance)[:_FEATURED], said


def last_label(process: Process) -> str:
    return {"running": "now", "killed": "last seen", "ended": "last seen"}.get(process.status, "at end")


def facts(run: Run) -> dict[str, object]:
    """What the processes said of themselves. The first to give a fact has the say."""
    return {
        name: value
        for p in reversed(run.processes)
        for name, value in p.info.facts.items()
        if value is not None
    }


def headline(run: Run) -> str:
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.started))
    requests = sum(p.samples[-1].counters.get("requests", 0) for p in run.processes if p.samples)
    served = [f"{requests:,} request{'s' * (requests != 1)}"] if requests else []
    return " · ".join([f"started {started}", format_seconds(run.seconds), *served])
