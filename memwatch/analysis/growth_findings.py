"""Turns the growth verdicts of a recorded run into findings, each with a next step that suits the program."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from memwatch.analysis.history import GrowthVerdict, growing_line, growth_verdicts
from memwatch.ledger import ALLOCATOR_FREE, HOST, LIBRARIES, UNATTRIBUTED
from memwatch.recording.records import Allocation, Finding, Process, Run
from memwatch.units import format_seconds

MALLOC_REMEDY = (
    "malloc keeps freed memory that lies between live blocks. Set MALLOC_MMAP_THRESHOLD_=65536 and "
    "MALLOC_ARENA_MAX=2, preload jemalloc, or call malloc_trim(0) from time to time."
)
_CACHE_REMEDY = (
    "PyTorch keeps freed blocks that are too small for later tensors. Use fewer different shapes, or set "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
_FILES_REMEDY = (
    "These are pages of mapped files, which the kernel takes back when memory is short. If the files are "
    "no longer needed, close their mappings."
)


def growth_findings(run: Run) -> Iterator[Finding]:
    """Yields a finding for each process and device with notable growth, whether or not it has stopped.

    A process that `memwatch check` judged is skipped, since the check recorded its own findings.
    """
    for process, device, growth in growth_verdicts(run):
        info = process.info
        is_unclear = growth.verdict == "cannot tell" and not growth.is_idle
        if "leak_check" in info.facts or is_unclear or growth.size is None:
            continue
        finding = Finding(
            "bounded_growth",
            info.pid,
            info.rank,
            f"{info.label}, on {device}: {growth.text}",
            "Record it under work for longer." if growth.is_idle else "It has stopped. Leave room for it.",
            device,
            next(iter(growth.owners), UNATTRIBUTED),
            growth.size,
            growth.bytes_per_request,
            bytes_per_second=growth.bytes_per_second,
        )
        is_growing = growth.verdict in ("growing", "leak")
        yield _unbounded(finding, process, device, growth) if is_growing else finding


def _unbounded(finding: Finding, process: Process, device: str, growth: GrowthVerdict) -> Finding:
    """Completes a finding about growth that has not stopped, with its line, its time left and its remedy."""
    line = growing_line(process, device) or _line_that_holds_it(process, device, growth)
    seconds = _seconds_left(process, device, growth)
    sentences = [finding.message, _kept_by_allocator(device, growth), _time_left(process, device, seconds)]
    return replace(
        finding,
        kind="leak" if growth.verdict == "leak" else "growth",
        message=" ".join(filter(None, sentences)),
        remedy=_remedy(process, device, growth, line),
        site=line.stack[0] if line else None,
        stack=line.stack[1:] if line else [],
        details={"owners": growth.owners, "seconds_to_exhaustion": seconds},
    )


def _line_that_holds_it(process: Process, device: str, growth: GrowthVerdict) -> Allocation | None:
    """Returns a traced line that holds about as much as was gained.

    This is the fallback for a run with too few listings to show any line growing.
    """
    lines = [line for line in process.info.allocations if line.device == device]
    gained = growth.size or 0
    return next((line for line in lines if gained / 2 <= line.size <= 2 * gained), None)


def _kept_by_allocator(device: str, growth: GrowthVerdict) -> str:
    if ALLOCATOR_FREE not in growth.owners:
        return ""
    share = "Most" if next(iter(growth.owners)) == ALLOCATOR_FREE else "Some"
    return f"{share} of it is freed memory that {'malloc' if device == HOST else 'PyTorch'} keeps."


def _seconds_left(process: Process, device: str, growth: GrowthVerdict) -> float | None:
    """Returns the time until the budget or the device is full, from the process's highest sample."""
    sample = process.last(device) if process.status == "running" else process.peak(device)
    ledger = sample.ledger
    rooms = [ledger.budget_bytes - ledger.total_bytes] if ledger.budget_bytes and ledger.total_bytes else []
    rooms += [sample.counters[name] for name in [f"available_bytes/{device}"] if name in sample.counters]
    return max(0, min(rooms)) / growth.bytes_per_second if rooms and growth.bytes_per_second else None


def _time_left(process: Process, device: str, seconds: float | None) -> str:
    if seconds is None:
        return f"The time until memory runs out is unknown, since the room on {device} was not recorded."
    if process.status == "running":
        return f"At that rate, memory runs out in {format_seconds(seconds)}."
    return f"At that rate, memory would have run out in another {format_seconds(seconds)}."


def _remedy(process: Process, device: str, growth: GrowthVerdict, line: Allocation | None) -> str:
    remedies = []
    if not growth.owners or growth.owners.keys() - {ALLOCATOR_FREE, LIBRARIES}:
        remedies.append(_next_step(process, growth, line))
    if ALLOCATOR_FREE in growth.owners:
        remedies.append(MALLOC_REMEDY if device == HOST else _CACHE_REMEDY)
    if LIBRARIES in growth.owners:
        remedies.append(_FILES_REMEDY)
    return " ".join(remedies)


def _next_step(process: Process, growth: GrowthVerdict, line: Allocation | None) -> str:
    """Returns the advice that fits what is known of the growth, and how the program was watched."""
    info = process.info
    cache = "A cache that is still filling looks the same. " if growth.verdict == "growing" else ""
    if line is not None:
        return f"{cache}Release what that line allocates once it has been used, or bound what holds it."
    if declared := [x for x in growth.owners if x not in (UNATTRIBUTED, ALLOCATOR_FREE, LIBRARIES)]:
        return f"{cache}Bound what the program keeps under {declared[0]}."
    if info.watched == "outside":
        return (
            f"{cache}It was seen only from outside. If it is Python, start it with `memwatch run --watch "
            "trace -- COMMAND` to get the line. Otherwise use a native heap profiler, such as heaptrack."
        )
    if info.watched == "library" and "model" in info.facts and info.role != "other":
        return f"{cache}`memwatch check`, with the server's options, names its line and its holder."
    if info.allocations:
        return (
            f"{cache}No traced line was seen to grow with it. Trace it for longer, or look in native code "
            "with `memray run --native`."
        )
    if info.watched == "library":
        return f"{cache}Call the recorder's trace() to have the line named."
    if growth.bytes_per_request is not None:
        return f"{cache}`memwatch check --url URL -- COMMAND` names its line and its holder."
    return f"{cache}Run it again with `memwatch run --watch trace -- COMMAND` to have the line named."
