"""What tracing has seen allocated and not freed, by line."""

from __future__ import annotations

import heapq
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from memwatch.analysis import HORIZON_SECONDS
from memwatch.analysis.growth import Limits, Noise, Point, before_release, judge
from memwatch.ledger import HOST
from memwatch.probes import sites
from memwatch.probes.cuda_allocator import CudaAllocatorProbe, initialised_torch
from memwatch.probes.objects import live_tensors
from memwatch.probes.tensors import extent, storage_of
from memwatch.recording.records import Allocation
from memwatch.units import KIB

_FOLLOWED, _REPORTED, _FRAMES, _LISTINGS = 2000, 40, 10, 32
_LIMITS = Limits(Noise(0, 16 * KIB), HORIZON_SECONDS, least_plateau=4, plateau_share=1 / 2)
_Place = tuple[str, str]


class Allocations:
    """Follows the size of each line from one listing to the next, to tell which lines keep growing."""

    def __init__(self) -> None:
        #: When each kept listing was made, and each line's size in it. Older listings are thinned.
        self._times: list[float] = []
        self._sizes: dict[_Place, array[int]] = {}
        #: For each line, the last listing in which it was growing.
        self._growing: dict[_Place, Allocation] = {}

    def listing(self, devices: Sequence[str]) -> list[Allocation]:
        """Returns the lines that hold most, and those that keep growing.

        A line that grew stays listed through the last listing of a program, which has freed it by then.
        """
        lines: dict[_Place, Allocation] = {}
        for device, stack, size, count in _blocks(devices):
            if stack:
                line = lines.get((device, stack[0])) or Allocation(device, stack[:_FRAMES], 0, 0)
                lines[device, stack[0]] = replace(line, size=line.size + size, count=line.count + count)
        largest = heapq.nlargest(_FOLLOWED, lines, key=lambda place: lines[place].size)
        now = {place: replace(line, size=0, count=0) for place, line in self._growing.items()}
        now |= {place: lines[place] for place in (*largest, *now) if place in lines}
        self._note({place: line.size for place, line in now.items()})
        now = {place: self._with_growth(place, line) for place, line in now.items()}
        most_grown = heapq.nlargest(_REPORTED // 4, now, key=lambda place: now[place].grown)
        self._growing = {place: now[place] for place in most_grown if now[place].grown}
        listed = {place: now[place] for place in largest[:_REPORTED]} | self._growing
        return sorted(listed.values(), key=lambda line: -line.size)

    def _note(self, sizes: dict[_Place, int]) -> None:
        unseen = array("q", [0]) * len(self._times)
        self._sizes = {place: self._sizes.get(place, unseen) + array("q", [x]) for place, x in sizes.items()}
        self._times.append(time.monotonic())
        if len(self._times) > _LISTINGS:
            times = self._times
            at = min(
                range(1, _LISTINGS), key=lambda x: (times[x + 1] - times[x - 1]) / (times[-1] - times[x])
            )
            del times[at]
            for column in self._sizes.values():
                del column[at]

    def _with_growth(self, place: _Place, line: Allocation) -> Allocation:
        sizes = self._sizes[place]
        if max(sizes) - min(sizes) < _LIMITS.noise.amount:
            return line
        points = before_release(list(map(Point, self._times, sizes)))
        if not (growth := judge(points, _LIMITS)).recurs:
            return line
        rises = sum(b.level > a.level and b.progress > growth.start for a, b in pairwise(points))
        return replace(line, grown=growth.amount, rises=rises)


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
