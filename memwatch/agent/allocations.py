"""What tracing has seen allocated and not freed, by line."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from memwatch.ledger import HOST
from memwatch.probes import sites
from memwatch.probes.cuda_allocator import CudaAllocatorProbe, initialised_torch
from memwatch.probes.objects import live_tensors
from memwatch.probes.tensors import extent, storage_of
from memwatch.recording.records import Allocation

_FOLLOWED, _REPORTED, _FRAMES = 2000, 40, 10
_Place = tuple[str, str]


class Allocations:
    """Growth is counted from a listing that is between a quarter and half of the way through them."""

    def __init__(self) -> None:
        self._count = 0
        #: For each line, its size and how often that had risen: last time, and at two earlier listings.
        self._last: dict[_Place, tuple[int, int]] = {}
        self._marks = [self._last, self._last]

    def listing(self, devices: Sequence[str]) -> list[Allocation]:
        """The lines that hold most, and those that have grown most."""
        lines: dict[_Place, Allocation] = {}
        for device, stack, size, count in _blocks(devices):
            if stack:
                line = lines.get((device, stack[0])) or Allocation(device, stack[:_FRAMES], 0, 0)
                lines[device, stack[0]] = replace(line, size=line.size + size, count=line.count + count)
        now = {}
        for place in heapq.nlargest(_FOLLOWED, lines, key=lambda place: lines[place].size):
            size, rises = self._last.get(place, (0, 0))
            now[place] = lines[place].size, rises + (lines[place].size > size)
        self._count, self._last = self._count + 1, now
        if self._count.bit_count() == 1:
            self._marks = [self._marks[1] if self._count > 1 else now, now]
        found = []
        for place, (size, rises) in now.items():
            then = self._marks[0].get(place, (0, 0))
            found.append(replace(lines[place], grown=size - then[0], rises=rises - then[1]))
        growing = heapq.nlargest(_REPORTED // 4, found, key=lambda line: line.grown * (line.rises > 1))
        return [line for at, line in enumerate(found) if at < _REPORTED or line in growing]


def _blocks(devices: Sequence[str]) -> Iterator[tuple[str, list[str], int, int]]:
    counted = set()
    for tensor in live_tensors():
        if (stack := sites.stack_of(tensor)) and (storage := storage_of(tensor)) is not None:
            device, start, end = extent(storage)
            if device == HOST and start not in counted:
                counted.add(start)
                yield HOST, stack, end - start, 0  # Its Python object is counted below.
    yield from ((HOST, *block) for block in sites.traced_blocks())
    if (torch := initialised_torch()) is not None:
        for device in (device for device in devices if device != HOST):
            for size, stack in CudaAllocatorProbe(torch, int(device.removeprefix("cuda:"))).traced_blocks():
                yield device, stack, size, 1
