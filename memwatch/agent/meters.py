"""Turns the probes' readings into one device's ledger."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

from memwatch.agent.claims import Claimed
from memwatch.analysis.oom.breakdown import DeviceUsage
from memwatch.errors import UnreadableError
from memwatch.ledger import ALLOCATOR_FREE, HOST, LIBRARIES, Ledger
from memwatch.probes.cuda_allocator import CudaAllocatorProbe
from memwatch.probes.heap import HeapProbe
from memwatch.probes.host import HostProbe, shared_memory_ranges
from memwatch.probes.machine import Machine, Neighbour
from memwatch.probes.nvml import NvmlProbe
from memwatch.units import MIB, format_bytes

_ATTEMPTS, _TORN_BYTES = 3, MIB


class Paused(NamedTuple):
    """Memory that has been unmapped behind the back of an allocator, which goes on counting it."""

    #: The first parts of the owners' names.
    owners: tuple[str, ...] = ()
    reserved_bytes: int = 0

    def covers(self, owner: str) -> bool:
        return any(f"{owner}/".startswith(f"{name}/") for name in self.owners)


class Meter(Protocol):
    """A device, as the ledger sees it. Only `read` answers in place of raising `UnreadableError`."""

    device: str
    #: Whether `gauge` is the ledger's total, rather than the allocator's bytes in use.
    gauge_is_total: bool

    def read(self, claimed: Claimed, paused: Paused) -> Ledger:
        """The total, the claimed tensors, and the owners that are read live."""

    def gauge(self) -> tuple[int, int]:
        """A level that is cheap enough for every step, and its peak since `reset_peak`."""

    def reset_peak(self) -> None: ...

    def in_use_bytes(self) -> int:
        """What the allocator has handed out."""

    def private_free_bytes(self) -> int:
        """The part of `allocator/free` that only a private pool can reuse."""

    def available_bytes(self) -> int:
        """What is free on the whole device."""

    def device_usage(self) -> DeviceUsage:
        """Too slow for every sample."""


class HostMeter:
    device = HOST
    gauge_is_total = True

    def __init__(self) -> None:
        self._host = HostProbe()
        self._heap: HeapProbe | None = None
        try:
            self._heap = HeapProbe(self._host)
        except UnreadableError as error:
            self._no_heap = str(error)

    def read(self, claimed: Claimed, paused: Paused) -> Ledger:
        """Only resident pages count here, so what is paused needs no correction.

        Pages that another thread gives back meanwhile would be in their owner, but not in the total.
        """
        for _ in range(_ATTEMPTS):
            before = 0
            with suppress(UnreadableError):
                before = self._host.figures().get("VmRSS", 0)
            ledger = self._read_once(claimed)
            if ledger.total_bytes is None or before - ledger.total_bytes < _TORN_BYTES:
                return ledger
        return replace(ledger, estimated={"total_bytes": "it kept falling while the owners were read"})

    def _read_once(self, claimed: Claimed) -> Ledger:
        owners: Counter[str] = Counter()
        unknown: dict[str, str] = {}
        claimed_file_bytes, shared = 0, None
        for span in claimed.spans:
            try:
                residency = self._host.residency(span.start, span.end)
            except UnreadableError as error:
                unknown.update(dict.fromkeys(span.owners, str(error)))
                continue
            owners.update(dict.fromkeys(span.owners, 0))
            for owner, start, end in span.ranges():
                owners[owner] += residency.count(start, end)
            if residency.file_bytes:
                shared = shared_memory_ranges() if shared is None else shared
                if not any(start <= span.start < end for start, end in shared):
                    claimed_file_bytes += residency.file_bytes
        try:
            owners[ALLOCATOR_FREE] = self._heap_probe().resident_free_bytes()
        except UnreadableError as error:
            unknown[ALLOCATOR_FREE] = str(error)
        try:
            figures, missing = self._host.figures(), "this kernel does not report it"
        except UnreadableError as error:
            figures, missing = {}, str(error)
        if "RssFile" in figures:
            owners[LIBRARIES] = max(0, figures["RssFile"] - claimed_file_bytes)
        else:
            unknown[LIBRARIES] = missing
        if "VmRSS" not in figures:
            unknown["total_bytes"] = missing
        known = {owner: size for owner, size in owners.items() if owner not in unknown}
        return Ledger(HOST, figures.get("VmRSS"), known, claimed_twice=dict(claimed.twice), unknown=unknown)

    def gauge(self) -> tuple[int, int]:
        return self._host.resident_and_peak()

    def reset_peak(self) -> None:
        self._host.reset_peak()

    def in_use_bytes(self) -> int:
        return self._heap_probe().in_use_bytes()

    def private_free_bytes(self) -> int:
        return 0

    def available_bytes(self) -> int:
        return Machine().available().size

    def device_usage(self) -> DeviceUsage:
        machine = Machine()
        return DeviceUsage(machine.capacity().size, machine.available().size, _by_size(machine.neighbours()))

    def _heap_probe(self) -> HeapProbe:
        if self._heap is None:
            raise UnreadableError(self._no_heap)
        return self._heap

    def close(self) -> None:
        self._host.close()
        if self._heap is not None:
            self._heap.close()


class CudaMeter:
    gauge_is_total = False

    def __init__(self, allocator: CudaAllocatorProbe, home: CudaMeter | None = None) -> None:
        """`home` is the meter of the process's own device, if this is another."""
        self.device = f"cuda:{allocator.index}"
        self._allocator = allocator
        self._driver_pid: int = os.getpid() if home is None else home._driver_pid
        self._unidentified: str | None = None if home is None else home._unidentified
        self._used_before_context: int | None = None
        self._stray, self._site_at = home is not None, 0
        self._site: str | None = None
        self._nvml: NvmlProbe | None = None
        self._driver_index: int | None = None
        try:
            self._nvml = NvmlProbe(allocator.uuid())
            self._driver_index = self._nvml.index()
        except UnreadableError as error:
            self._unidentified = str(error)

    def identify(self) -> None:
        """Makes this the thread's device, and finds this process among the driver's entries."""
        if self._nvml is not None and not self._allocator.has_context():
            with suppress(UnreadableError):
                self._used_before_context = self._nvml.used_bytes()
        self._allocator.make_current()
        with self._allocator.held_block(1):
            pass
        if self._nvml is not None:
            try:
                self._driver_pid = self._nvml.find_own_pid(self._allocator.held_block)
            except UnreadableError as error:
                self._unidentified = str(error)

    def read(self, claimed: Claimed, paused: Paused) -> Ledger:
        """Reads again if the allocator took or returned a segment while the driver was being asked."""
        for _ in range(_ATTEMPTS):
            before = self._reserved_bytes()
            ledger, after = self._read_once(claimed, paused), self._reserved_bytes()
            if before == after:
                break
        mapped = min(before, after) - paused.reserved_bytes
        if ledger.total_bytes is not None and mapped > ledger.total_bytes:
            return _partly_unmapped(ledger, mapped)
        return ledger

    def _reserved_bytes(self) -> int:
        """An allocator that cannot be read yet has reserved nothing."""
        with suppress(UnreadableError):
            return self._allocator.stats().reserved_bytes
        return 0

    def _read_once(self, claimed: Claimed, paused: Paused) -> Ledger:
        owners: Counter[str] = Counter()
        for span in claimed.spans:
            for owner, size in span.sizes():
                owners[owner] += size
        unmapped = {owner: size for owner, size in owners.items() if paused.covers(owner)}
        unknown: dict[str, str] = {}
        total, estimate, inside = None, None, None
        try:
            total, estimate = self._total(paused)
        except UnreadableError as error:
            unknown["total_bytes"] = str(error)
        try:
            stats = self._allocator.stats()
            inside = stats.allocated_bytes - sum(owners.values())
            unmapped_free = paused.reserved_bytes - sum(unmapped.values())
            owners[ALLOCATOR_FREE] = stats.reserved_bytes - stats.allocated_bytes - unmapped_free
            if self._stray and self._site is None and stats.reserved_bytes != self._site_at:
                self._site = next((stack[0] for _, stack in self._allocator.traced_blocks()), None)
                self._site_at = stats.reserved_bytes
        except UnreadableError as error:
            unknown[ALLOCATOR_FREE] = str(error)
        return Ledger(
            self.device,
            total,
            {**owners, **dict.fromkeys(unmapped, 0)},
            unattributed_inside_bytes=inside,
            claimed_twice=dict(claimed.twice),
            unknown=unknown,
            estimated={"total_bytes": estimate} if estimate else {},
            driver_index=self._driver_index,
            site=self._site,
        )

    def _total(self, paused: Paused) -> tuple[int, str | None]:
        if self._nvml is not None and self._unidentified is None:
            return self._nvml.process_bytes(self._driver_pid), None
        if self._nvml is None or self._used_before_context is None:
            raise UnreadableError(self._unidentified)
        change = self._nvml.used_bytes() - self._used_before_context
        # A neighbour that leaves would take the figure below what PyTorch is known to hold.
        total = max(change, self._allocator.stats().reserved_bytes - paused.reserved_bytes)
        return total, f"the whole device's change since before this process's context ({self._unidentified})"

    def gauge(self) -> tuple[int, int]:
        stats = self._allocator.stats()
        return stats.allocated_bytes, stats.peak_allocated_bytes

    def reset_peak(self) -> None:
        self._allocator.reset_peak()

    def in_use_bytes(self) -> int:
        return self._allocator.stats().allocated_bytes

    def private_free_bytes(self) -> int:
        return self._allocator.private_pool_free_bytes()

    def available_bytes(self) -> int:
        if self._nvml is None:
            raise UnreadableError(self._unidentified)
        return self._nvml.capacity_and_free_bytes()[1]

    def device_usage(self) -> DeviceUsage:
        capacity, free, others, allowed = None, None, [], None
        if self._nvml is not None:
            with suppress(UnreadableError):
                capacity, free = self._nvml.capacity_and_free_bytes()
            with suppress(UnreadableError):
                # If this process's own entry is not known, no other can be told from it.
                listed = self._nvml.processes() if self._unidentified is None else []
                others = [Neighbour(pid, size) for pid, size in listed if pid != self._driver_pid]
        with suppress(UnreadableError):
            allowed = self._allocator.allowed_bytes()
        return DeviceUsage(capacity, free, _by_size(others), allowed)


def _partly_unmapped(ledger: Ledger, counted: int) -> Ledger:
    """Keeps only the driver's total, since nothing tells which of PyTorch's blocks are still there."""
    reason = (
        f"PyTorch counts {format_bytes(counted)}, which is more than the driver does, "
        "as when an engine sleeps and unmaps its memory"
    )
    unknown = {**ledger.unknown, **dict.fromkeys(ledger.owners, reason)}
    return replace(ledger, owners={}, unattributed_inside_bytes=None, unknown=unknown)


def _by_size(others: list[Neighbour]) -> list[Neighbour]:
    return sorted(others, key=lambda other: -(other.size or 0))
