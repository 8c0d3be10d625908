"""Recognises a failed allocation, and names its cause from the figures around it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from memwatch.ledger import ALLOCATOR_FREE, HOST, Ledger
from memwatch.probes.machine import Neighbour
from memwatch.units import MIB, format_bytes, parse_bytes

#: A CUDA context with its kernels and a communicator may take this much.
USUAL_OUTSIDE_BYTES = 1536 * MIB
# PyTorch's allocators refuse before any work is queued, so the program can go on.
_REFUSED = re.compile(r"(CUDA|HIP|XPU) out of memory|DefaultCPUAllocator|bad_alloc")
_FROM_A_LIBRARY = re.compile(r"out of memory|_ALLOC_FAILED|Cannot allocate memory")
_REQUESTED = re.compile(r"ried to allocate ([\d.]+ (?:bytes|[KMGT]iB))")


def is_refused_allocation(error: BaseException) -> bool:
    """Whether an allocator said no, and nothing else is known to be wrong."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_REFUSED.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Also a failure inside CUDA, NCCL or cuBLAS, after which their state cannot be trusted."""
    return is_refused_allocation(error) or bool(_FROM_A_LIBRARY.search(str(error)))


def requested_bytes(message: str) -> int | None:
    found = _REQUESTED.search(message)
    return parse_bytes(found[1]) if found else None


@dataclass(frozen=True)
class Surroundings:
    """The device as a whole. None where it could not be read."""

    capacity_bytes: int | None = None
    free_bytes: int | None = None
    #: Largest first.
    others: list[Neighbour] = field(default_factory=list)


class Cause(NamedTuple):
    kind: str
    reason: str
    remedy: str


def diagnose(requested: int | None, ledger: Ledger, around: Surroundings) -> Cause:
    total, need = ledger.total_bytes, requested or 0
    limits = [(size, name) for size, name in _limits(ledger, around) if size is not None]
    limit, limit_name = min(limits, default=(None, ""))
    if limit is not None and need > limit:
        reason = f"That one request is more than the whole {limit_name} of {format_bytes(limit)}."
        return Cause("oversized_allocation", reason, "Split or bound the input that sets its size.")
    # Without a size, a device counts as full within the allocator's usual largest step.
    need = need or 20 * MIB
    at_limit = limit is not None and total is not None and total + need > limit
    device_full = around.free_bytes is not None and around.free_bytes < need + 2 * MIB
    if not at_limit and not device_full:
        free = format_bytes(around.free_bytes)
        reason = f"The figures do not settle why: it was within its limits, and free on the device: {free}."
        return Cause("out_of_memory", reason, "Look for another limit, such as `ulimit -v` or overcommit.")
    if not at_limit and (others := sum(other.size or 0 for other in around.others)) > need:
        largest = around.others[0]
        reason = (
            f"It was within its {limit_name}, but other processes hold {format_bytes(others)} of the device; "
            f"the largest is pid {largest.pid}, with {format_bytes(largest.size)}."
        )
        return Cause("other_process", reason, "Stop or move that process, or lower this one's budget.")
    return _within_the_process(
        need, ledger, f"{limit_name} of {format_bytes(limit)}" if at_limit else "device"
    )


def _limits(ledger: Ledger, around: Surroundings) -> list[tuple[int | None, str]]:
    return [(ledger.budget_bytes, "budget"), (around.capacity_bytes, "capacity")]


def _within_the_process(need: int, ledger: Ledger, limit: str) -> Cause:
    outside = ledger.unattributed_outside_bytes or 0
    unowned = (ledger.unattributed_bytes or 0) - outside
    if ledger.device != HOST and ledger.owners.keys() == {ALLOCATOR_FREE}:  # The program declares no owners.
        ledger = replace(ledger, owners={**ledger.owners, "tensors": unowned})
        outside, unowned = outside * (outside > USUAL_OUTSIDE_BYTES), 0
    cached = 0 if ledger.device == HOST else ledger.owners.get(ALLOCATOR_FREE, 0)
    excess = max(outside, unowned, cached)
    if excess < max(need, 32 * MIB) and excess < 0.05 * (ledger.total_bytes or 0):
        largest = sorted(ledger.owners, key=lambda owner: -ledger.owners[owner])[:3]
        shown = ", ".join(f"{owner} {format_bytes(ledger.owners[owner])}" for owner in largest)
        return Cause("capacity", f"Its {limit} is simply full: {shown}.", "Take smaller batches.")
    if excess == outside:
        reason = f"{format_bytes(outside)} of its {limit} is outside PyTorch's allocator, with no owner."
        return Cause(
            "outside_allocator", reason, "Look for a library that allocates for itself, such as NCCL."
        )
    if excess == unowned:
        reason = f"{format_bytes(unowned)} of its {limit} has no owner."
        return Cause("over_budget", reason, "That may be a leak: see in the timeline when it appeared.")
    reason = f"PyTorch has {format_bytes(cached)} free, but in no block that is large enough."
    return Cause("fragmentation", reason, "Take smaller batches, or batches of fewer different sizes.")
