"""A process's ledgers: the meters' readings, joined with claims and one-time costs."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from memwatch.agent.claims import Claimed, Claims, Span, disjoint
from memwatch.agent.meters import CudaMeter, HostMeter, Meter, Paused
from memwatch.errors import UnreadableError
from memwatch.ledger import ALLOCATOR_FREE, HOST, INTERPRETER, UNATTRIBUTED, Ledger
from memwatch.probes.cuda_allocator import CudaAllocatorProbe, initialised_torch
from memwatch.probes.objects import live_tensors
from memwatch.probes.tensors import extent, storage_of


class _Amounts(NamedTuple):
    """Memory on one device, by where it lies. On the host it is all `outside`."""

    #: Outside PyTorch's CUDA allocator. None if the total was unknown.
    outside: int | None = 0
    inside: int = 0
    #: Free blocks that only a graph's pool can reuse.
    pooled: int = 0

    def plus(self, other: _Amounts) -> _Amounts:
        outside = None if self.outside is None or other.outside is None else self.outside + other.outside
        return _Amounts(outside, self.inside + other.inside, self.pooled + other.pooled)


@dataclass(eq=False)
class _Step:
    """A start-up step in progress, with what each device held unowned when it began."""

    owner: str
    before: dict[str, _Amounts]
    #: Whether what it frees on the host is taken off the owner again.
    refunds: bool = False

    def cost(self, device: str, now: _Amounts) -> _Amounts:
        then = self.before.get(device, _Amounts())
        outside = None if now.outside is None or then.outside is None else max(0, now.outside - then.outside)
        if self.refunds:  # Only on the host, and an unknown total there stays the total's problem.
            return _Amounts(
                (now.outside or 0) - (then.outside or 0) if device == HOST and outside is not None else 0
            )
        return _Amounts(outside, max(0, now.inside - then.inside), max(0, now.pooled - then.pooled))


class LedgerBuilder:
    """Not thread-safe: the recorder holds its lock around every call but `charging`."""

    def __init__(self, budgets: Mapping[str, int], costs: Mapping[str, int] | None = None) -> None:
        """`costs` has the host's one-time costs by owner, where the books are opened late.

        It then touches no object, which in a forked child would copy its page.
        """
        self.claims = Claims()
        self._host = HostMeter()
        self.meters: dict[str, Meter] = {HOST: self._host}
        self._home: CudaMeter | None = None
        self.budgets = dict(budgets)
        self.paused: defaultdict[str, Paused] = defaultdict(Paused)
        self._costs: defaultdict[str, dict[str, _Amounts]] = defaultdict(dict)
        self._steps: list[_Step] = []
        self._peaks: dict[str, int] = {}
        if costs is None:
            self._charge_interpreter(live_tensors())
        else:
            self._charge_earlier_costs(costs)

    def _charge_earlier_costs(self, costs: Mapping[str, int]) -> None:
        """Charges them in order, up to what is unowned: some of each may be malloc's free memory by now."""
        unowned = self._host.read(Claimed(), Paused()).unattributed_bytes
        for owner, size in costs.items():
            if unowned is not None:
                size = max(0, min(size, unowned))
                unowned -= size
            self.claims.declare(owner)
            self._costs[HOST][owner] = _Amounts(size)

    def _charge_interpreter(self, tensors: list[Any]) -> None:
        """What the process held before recording began, apart from tensors, which stay claimable."""
        storages = [storage for storage in map(storage_of, tensors) if storage is not None]
        spans = [
            Span((UNATTRIBUTED,), start, end)
            for device, start, end in map(extent, storages)
            if device == HOST
        ]
        held = self._host.read(disjoint(spans), Paused()).unattributed_bytes
        self.claims.declare(INTERPRETER)
        self._costs[HOST][INTERPRETER] = _Amounts(held and max(0, held))

    def watch_cuda(self, index: int) -> None:
        self._home = CudaMeter(CudaAllocatorProbe(sys.modules["torch"], index))
        self._home.identify()
        self.meters[self._home.device] = self._home

    def discover_devices(self) -> None:
        """Adds each CUDA device on which the program has a context, even a bare one."""
        torch = initialised_torch()
        for index in range(torch.cuda.device_count() if torch else 0):
            if (
                f"cuda:{index}" not in self.meters
                and (allocator := CudaAllocatorProbe(torch, index)).has_context()
            ):
                self.meters[f"cuda:{index}"] = CudaMeter(allocator, self._home)

    @contextmanager
    def charging(
        self, owner: str, lock: AbstractContextManager[object], *, refunds: bool = False
    ) -> Iterator[None]:
        """Gives `owner`, for good, whatever appears without an owner meanwhile. Takes `lock` itself."""
        with lock:
            self.claims.declare(owner)
            step = _Step(
                owner,
                {ledger.device: self._unowned(ledger, pools=True) for ledger in self._settled()},
                refunds,
            )
            self._steps.append(step)
        try:
            yield
        finally:
            with lock:
                self._steps.remove(step)
                for ledger in self._settled():
                    cost = step.cost(ledger.device, self._unowned(ledger, pools=True))
                    costs = self._costs[ledger.device]
                    costs[owner] = total = costs.get(owner, _Amounts()).plus(cost)
                    if (total.outside or 0) < 0:
                        costs[owner] = total._replace(outside=0)

    def _unowned(self, ledger: Ledger, *, pools: bool) -> _Amounts:
        inside = ledger.unattributed_inside_bytes
        outside = ledger.unattributed_bytes if inside is None else ledger.unattributed_outside_bytes
        return _Amounts(outside, inside or 0, self.meters[ledger.device].private_free_bytes() if pools else 0)

    def note_peak(self, device: str, total_bytes: int) -> None:
        self._peaks[device] = max(total_bytes, self._peaks.get(device, 0))

    def read(self) -> list[Ledger]:
        """With what a start-up step in progress has cost so far."""
        ledgers = self._settled()
        for step in reversed(self._steps):
            ledgers = [
                _charged(x, {step.owner: step.cost(x.device, self._unowned(x, pools=False))}) for x in ledgers
            ]
        return ledgers

    def _settled(self) -> list[Ledger]:
        self.discover_devices()
        resolution = self.claims.resolve()
        ledgers = []
        for device, meter in self.meters.items():
            paused = self.paused[device]
            costs = {
                owner: cost._replace(pooled=0) if paused.covers(owner) else cost
                for owner, cost in self._costs[device].items()
            }
            ledger = _charged(meter.read(resolution.by_device.get(device, Claimed()), paused), costs)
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
            owners = dict.fromkeys(self.claims.always_shown[device], 0) | ledger.owners
            owners = {owner: size for owner, size in owners.items() if owner not in unknown}
            peak, budget = self._peaks.get(device), self.budgets.get(device)
            ledgers.append(
                replace(ledger, owners=owners, unknown=unknown, peak_bytes=peak, budget_bytes=budget)
            )
        return ledgers

    def close(self) -> None:
        self._host.close()


def _charged(ledger: Ledger, costs: dict[str, _Amounts]) -> Ledger:
    owners, unknown = Counter(ledger.owners), dict(ledger.unknown)
    inside = ledger.unattributed_inside_bytes
    for owner, cost in costs.items():
        if cost.outside is None or owner in unknown:
            unknown.setdefault(owner, "the total was unknown during its start-up step")
            del owners[owner]
            continue
        if pooled := min(cost.pooled, owners[ALLOCATOR_FREE]):
            owners[ALLOCATOR_FREE] -= pooled
        if size := cost.outside + cost.inside + pooled:
            owners[owner] += size
        if inside is not None:
            inside -= cost.inside
    return replace(ledger, owners=dict(owners), unknown=unknown, unattributed_inside_bytes=inside)
