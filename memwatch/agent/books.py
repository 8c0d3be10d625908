"""A process's ledgers: the meters' readings, joined with claims and one-time costs."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from memwatch.agent.claims import Claimed, Claims, Span, disjoint
from memwatch.agent.meters import CudaMeter, HostMeter, Meter
from memwatch.errors import UnreadableError
from memwatch.ledger import ALLOCATOR_FREE, HOST, INTERPRETER, UNATTRIBUTED, Ledger
from memwatch.probes.cuda_allocator import CudaAllocatorProbe, initialised_torch
from memwatch.probes.tensors import extent, live_storages


class Unowned(NamedTuple):
    """What a device holds that no owner has yet. A one-time cost is its rise across a step."""

    #: None while the driver's total is unknown.
    outside_bytes: int | None = 0
    inside_bytes: int = 0
    private_free_bytes: int = 0


@dataclass
class _Cost:
    outside_bytes: int = 0
    inside_bytes: int = 0
    private_free_bytes: int = 0
    unknown: bool = False


class Books:
    """Not thread-safe: the recorder holds its lock around every call."""

    def __init__(self, budgets: Mapping[str, int]) -> None:
        self.claims = Claims()
        self._host = HostMeter()
        self.meters: dict[str, Meter] = {HOST: self._host}
        self._budgets = dict(budgets)
        self._costs: defaultdict[str, dict[str, _Cost]] = defaultdict(dict)
        self._peaks: dict[str, int] = {}
        self._charge_interpreter()

    def _charge_interpreter(self) -> None:
        """What the process held before recording began, apart from tensors, which stay claimable."""
        storages = live_storages()
        spans = [
            Span((UNATTRIBUTED,), start, end)
            for device, start, end in map(extent, storages)
            if device == HOST
        ]
        held = self._host.read(disjoint(spans)).unattributed_bytes
        self.claims.declare(INTERPRETER)
        self._costs[HOST][INTERPRETER] = _Cost(max(0, held or 0), unknown=held is None)

    def watch_cuda(self, index: int) -> None:
        torch = sys.modules["torch"]
        has_context = initialised_torch() is not None
        meter = CudaMeter(CudaAllocatorProbe(torch, index))
        meter.identify(has_context)
        self.meters[meter.device] = meter

    def discover_devices(self) -> None:
        """Adds each CUDA device on which the program has allocated."""
        torch = initialised_torch()
        for index in range(torch.cuda.device_count() if torch else 0):
            if f"cuda:{index}" not in self.meters:
                allocator = CudaAllocatorProbe(torch, index)
                if allocator.stats().reserved_bytes:
                    self.meters[f"cuda:{index}"] = CudaMeter(allocator)

    def unowned(self) -> dict[str, Unowned]:
        return {
            ledger.device: Unowned(
                ledger.unattributed_bytes
                if ledger.unattributed_inside_bytes is None
                else ledger.unattributed_outside_bytes,
                ledger.unattributed_inside_bytes or 0,
                self.meters[ledger.device].private_free_bytes(),
            )
            for ledger in self.read()
        }

    def charge(self, owner: str, before: dict[str, Unowned]) -> None:
        """Gives `owner`, for good, whatever has appeared without an owner since `before`."""
        for device, after in self.unowned().items():
            start = before.get(device, Unowned())
            cost = self._costs[device].setdefault(owner, _Cost())
            if after.outside_bytes is None or start.outside_bytes is None:
                cost.unknown = True
            else:
                cost.outside_bytes += max(0, after.outside_bytes - start.outside_bytes)
            cost.inside_bytes += max(0, after.inside_bytes - start.inside_bytes)
            cost.private_free_bytes += max(0, after.private_free_bytes - start.private_free_bytes)

    def note_peak(self, device: str, total_bytes: int) -> None:
        self._peaks[device] = max(total_bytes, self._peaks.get(device, 0))

    def read(self) -> list[Ledger]:
        self.discover_devices()
        resolution = self.claims.resolve()
        ledgers = []
        for device, meter in self.meters.items():
            ledger = self._with_costs(meter.read(resolution.by_device.get(device, Claimed())))
            if ledger.total_bytes is not None:
                self.note_peak(device, ledger.total_bytes)
            if meter.gauge_is_total:
                with suppress(UnreadableError):
                    self.note_peak(device, meter.gauge()[1])
            unknown = {**ledger.unknown, **resolution.unknown}
            if ledger.total_bytes is None:
                unknown["unattributed_bytes"] = "the total is unknown"
            if device not in self._peaks:
                unknown["peak_bytes"] = "the total is unknown"
            owners = {owner: size for owner, size in ledger.owners.items() if owner not in unknown}
            peak, budget = self._peaks.get(device), self._budgets.get(device)
            ledgers.append(
                replace(ledger, owners=owners, unknown=unknown, peak_bytes=peak, budget_bytes=budget)
            )
        return ledgers

    def _with_costs(self, ledger: Ledger) -> Ledger:
        owners, unknown = Counter(ledger.owners), dict(ledger.unknown)
        inside = ledger.unattributed_inside_bytes
        for owner, cost in self._costs[ledger.device].items():
            if cost.unknown:
                unknown[owner] = "the total was unknown during its start-up step"
                continue
            pooled = min(cost.private_free_bytes, owners[ALLOCATOR_FREE])
            if pooled:
                owners[ALLOCATOR_FREE] -= pooled
            if size := cost.outside_bytes + cost.inside_bytes + pooled:
                owners[owner] += size
            if inside is not None:
                inside -= cost.inside_bytes
        return replace(ledger, owners=dict(owners), unknown=unknown, unattributed_inside_bytes=inside)

    def close(self) -> None:
        self._host.close()
