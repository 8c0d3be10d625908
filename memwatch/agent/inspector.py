"""The agent's answers to a hunt for leaks. All but `trace` are for a process at rest, never for a step."""

from __future__ import annotations

import gc
import os
import resource
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from memwatch.agent.census import Census
from memwatch.errors import UnreadableError
from memwatch.ledger import ALLOCATOR_FREE, HOST, Ledger
from memwatch.probes import python_heap, sites
from memwatch.probes.cuda_allocator import CudaAllocatorProbe, initialised_torch, pinned_bytes
from memwatch.probes.heap import HeapProbe, give_back_free_heap
from memwatch.probes.host import HostProbe, shared_memory_ranges
from memwatch.probes.machine import Machine
from memwatch.probes.tracing import Tracer

#: The levels that `vitals` gives. The first four add up to what the process has allocated on the host.
HEAP, MAPPINGS, SHARED, PINNED = "heap", "mappings", "shared memory", "pinned memory"
HEAP_FREE, DESCRIPTORS, THREADS, KV = "heap free", "descriptors", "threads", "kv/active"
GPU, GPU_OUTSIDE = "GPU tensors", "GPU memory outside PyTorch"


class Inspector:
    def __init__(self, ledgers: Callable[[], list[Ledger]], profiler: Iterable[object] = ()) -> None:
        self._ledgers, self.tracer = ledgers, Tracer()
        self._census = Census([*profiler, self, self.tracer])

    def vitals(self) -> dict[str, Any]:
        """What is allocated, to the byte.

        Unlike a resident set, it does not move with an allocator's caches.
        """
        ledgers, unknown = self._ledgers(), dict[str, str]()
        levels = _gpu_levels(ledgers, unknown)
        levels[KV] = sum(ledger.owners.get(KV, 0) for ledger in ledgers)
        levels[HEAP_FREE] = ledgers[0].owners.get(ALLOCATOR_FREE, 0)
        room = _room(ledgers)
        del ledgers
        _collect()
        sys._clear_type_cache()
        levels |= _host_levels(unknown)
        levels[DESCRIPTORS], levels[THREADS] = (
            len(os.listdir("/proc/self/fd")),
            len(os.listdir("/proc/self/task")),
        )
        room[DESCRIPTORS] = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - levels[DESCRIPTORS]
        return {"levels": levels, "unknown": unknown, "room": room}

    def census(self, largest: bool = False) -> dict[str, Any]:
        """Raises `NoRoomError` if it would take the process past its budget, or exhaust the machine."""
        room = _room(self._ledgers())[HOST]
        with self.tracer.paused():
            _collect()  # It empties the free lists too, whose objects tracemalloc would go on following.
            stack, size, _ = next(iter(sites.traced_blocks()), ([], 0, 0))
            grown, big = self._census.take(room, largest=largest)
        give_back_free_heap()  # Or the census's own tables would stay resident.
        return {
            "grown": [asdict(holder) for holder in grown],
            "largest": [asdict(holder) for holder in big],
            "traced": {"size": size, "stack": stack},
            "shared_memory": dict(self.tracer.touched),
        }

    def trace(self, mode: str, files: bool = False) -> None:
        if files:
            self.tracer.follow_files()
        self.tracer.switch(mode)

    def forget(self) -> None:
        self._census.forget()
        give_back_free_heap()


def _room(ledgers: list[Ledger]) -> dict[str, int]:
    """Returns the bytes that are left under each device's budget and, on the host, in the machine."""
    room = {x.device: x.budget_bytes - x.total_bytes for x in ledgers if x.budget_bytes and x.total_bytes}
    return room | {HOST: min(room.get(HOST, sys.maxsize), Machine().available().size)}


def _collect() -> None:
    if gc.isenabled() and gc.get_threshold()[0]:  # Otherwise cycles are never freed, and are a leak.
        gc.collect()


def _host_levels(unknown: dict[str, str]) -> dict[str, int]:
    shared = sum(end - start for start, end in shared_memory_ranges())
    small, arenas = 0, 0
    try:
        small, arenas = python_heap.in_use_and_mapped_bytes()
    except UnreadableError as error:
        unknown["small Python objects"] = str(error)
    host, heap = HostProbe(), None
    try:
        heap = HeapProbe(host)
        mappings = host.figures()["VmData"] - heap.mapped_bytes() - arenas
        return {HEAP: heap.in_use_bytes() + small, MAPPINGS: mappings, SHARED: shared}
    except UnreadableError as error:
        unknown["the native heap, apart from the resident set"] = str(error)
        return {HEAP: small, MAPPINGS: host.figures().get("RssAnon", 0), SHARED: shared}
    finally:
        host.close()
        if heap is not None:
            heap.close()


def _gpu_levels(ledgers: list[Ledger], unknown: dict[str, str]) -> dict[str, int]:
    if (torch := initialised_torch()) is None:
        return {}
    levels = {GPU: 0, GPU_OUTSIDE: 0, PINNED: pinned_bytes(torch)}
    for ledger in ledgers[1:]:
        with suppress(UnreadableError):
            levels[GPU] += CudaAllocatorProbe(torch, int(ledger.device[5:])).stats().allocated_bytes
        if ledger.unattributed_outside_bytes is None or ledger.estimated:
            unknown[GPU_OUTSIDE] = "the driver gives no figure for this process alone"
        else:
            levels[GPU_OUTSIDE] += ledger.unattributed_outside_bytes
    return {name: level for name, level in levels.items() if name not in unknown}
