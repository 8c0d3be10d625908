"""Analysis: pure functions from records to findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from memwatch.ledger import UNATTRIBUTED, Ledger
from memwatch.recording.records import Process, Run
from memwatch.units import MIB, format_bytes, format_seconds

#: Most important first.
KINDS = (
    "crash",
    "kv_miscount",
    "over_budget",
    "outside_allocator",
    "unattributed",
    "kv_exhausted",
    "double_claim",
)
# Unattributed memory is a finding only when it is large both in bytes and as a share of the total.
_NOTABLE_BYTES = 64 * MIB
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Finding:
    kind: str
    pid: int
    rank: int | None
    message: str
    remedy: str
    device: str | None = None
    owner: str | None = None
    bytes: int | None = None
    bytes_per_request: int | None = None
    trigger: str | None = None
    site: str | None = None
    held_by: str | None = None


def analyse(run: Run) -> list[Finding]:
    findings = []
    for process in run.processes:
        findings += [*_crash(process), *_kv(process)]
        for device in process.devices:
            ledger = process.last(device).ledger
            for rule in (_over_budget, _unattributed, _double_claim):
                findings += rule(process, ledger)
    return sorted(findings, key=lambda finding: (KINDS.index(finding.kind), -(finding.bytes or 0)))


def _finding(
    kind: str,
    process: Process,
    what: str,
    remedy: str,
    device: str | None = None,
    owner: str | None = None,
    size: int | None = None,
) -> Finding:
    info = process.info
    message = f"{info.name.capitalize()} (pid {info.pid}) {what}."
    return Finding(kind, info.pid, info.rank, message, remedy, device, owner, size)


def _crash(process: Process) -> Iterator[Finding]:
    if process.status not in ("killed", "failed"):
        return
    after = format_seconds(process.last_time - process.info.started)
    device = process.devices[0] if process.samples else None
    size = process.last(device).ledger.total_bytes if device else None
    holding = "" if size is None else f", holding {format_bytes(size)} on {device}"
    if process.status == "failed":
        what = f"failed after {after}{holding}: {process.info.failure}"
        remedy = "The program's own log has the details."
    else:
        what = f"ended after {after} without closing its recording{holding}"
        remedy = "It was killed, or it crashed. If the kernel killed it for memory, `dmesg` says so."
    yield _finding("crash", process, what, remedy, device, size=size)


def _kv(process: Process) -> Iterator[Finding]:
    events = process.event_totals()
    if miscount := events.get("kv_miscount"):
        what = f"lost count of its KV pages: {miscount.message}"
        yield _finding(
            "kv_miscount", process, what, "This is a fault in the server. Report it with this run."
        )
    if preempted := events.get("preemption"):
        times = "once" if preempted.count == 1 else f"{preempted.count} times"
        what = f"ran out of KV pages, and {times} set a running request aside to compute it again later"
        remedy = "Raise --max-total-tokens, or lower --max-running-requests."
        yield _finding("kv_exhausted", process, what, remedy, owner="kv/active", size=preempted.nbytes)


def _over_budget(process: Process, ledger: Ledger) -> Iterator[Finding]:
    peak, budget = ledger.peak_bytes, ledger.budget_bytes
    if peak is not None and budget is not None and peak > budget:
        what = f"peaked at {format_bytes(peak)} on {ledger.device}, over its budget of {format_bytes(budget)}"
        remedy = "The ledger at peak shows which owners held it."
        yield _finding("over_budget", process, what, remedy, ledger.device, size=peak - budget)


def _unattributed(process: Process, ledger: Ledger) -> Iterator[Finding]:
    floor = max(_NOTABLE_BYTES, _NOTABLE_SHARE * (ledger.total_bytes or 0))
    inside, outside = ledger.unattributed_inside_bytes, ledger.unattributed_outside_bytes
    size = ledger.unattributed_bytes if inside is None else inside
    if size is not None and size > floor:
        what = f"holds {format_bytes(size)} on {ledger.device} that no owner claims"
        remedy = "See in the timeline when it appeared. If it is meant to be there, declare its owner."
        yield _finding("unattributed", process, what, remedy, ledger.device, UNATTRIBUTED, size)
    # An estimated total includes the neighbours' changes, which would be blamed on this process.
    if outside is not None and outside > floor and "total_bytes" not in ledger.estimated:
        what = f"holds {format_bytes(outside)} on {ledger.device} outside PyTorch's allocator, with no owner"
        remedy = "Look for libraries that allocate for themselves: the CUDA context, NCCL, kernel workspaces."
        yield _finding("outside_allocator", process, what, remedy, ledger.device, UNATTRIBUTED, outside)


def _double_claim(process: Process, ledger: Ledger) -> Iterator[Finding]:
    for pair, size in ledger.claimed_twice.items():
        what = f"has {format_bytes(size)} on {ledger.device} claimed twice, by {pair}"
        remedy = "It is counted once, under the first. A view claims its whole storage."
        yield _finding("double_claim", process, what, remedy, ledger.device, size=size)
