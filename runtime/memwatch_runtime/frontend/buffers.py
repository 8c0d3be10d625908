"""Counts what the front end holds for its requests, so that it stays within its plan and is in its ledger."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from memwatch import Recorder
from memwatch.probes.heap import give_back_free_heap
from memwatch.units import MIB, format_bytes
from memwatch_runtime.frontend.errors import ApiError

# After a request that held this much, malloc is told to give its free pages back.
_WORTH_TRIMMING = 4 * MIB


@dataclass(eq=False, slots=True)
class Buffer:
    """A count of the bytes that requests hold for one purpose, and the limit on that count."""

    #: Its name in the ledger.
    owner: str
    limit: int
    held: int = 0


class Lease:
    """What one request holds in the buffers. Closing it gives all of that back, however the request ended."""

    def __init__(self, buffers: Mapping[str, Buffer], make_room: Callable[[], bool]) -> None:
        """`make_room` ends a request whose client has stopped reading, and returns whether there was one."""
        self._buffers, self._make_room = buffers, make_room
        self._sizes: Counter[str] = Counter()

    def take(self, owner: str, size: int) -> None:
        """Counts bytes against the owner's buffer. Raises `ApiError` if no room can be made for them."""
        buffer = self._buffers[owner]
        if self._sizes[owner] + size > buffer.limit:
            limit = format_bytes(buffer.limit)
            raise ApiError(400, f"the request alone needs more than the {limit} of {owner}; divide it")
        while buffer.held + size > buffer.limit:
            if not self._make_room():
                held = format_bytes(buffer.held)
                raise ApiError(429, f"the queue is full, with {held} in {owner}; retry later")
        buffer.held += size
        self._sizes[owner] += size

    def close(self) -> None:
        trim_after(self._sizes.total())
        for owner, size in self._sizes.items():
            self._buffers[owner].held -= size
        self._sizes.clear()


class ByteSemaphore:
    """Makes work wait until the memory that it is expected to take fits beside the work in progress."""

    def __init__(self, limit: int) -> None:
        self.limit, self._room, self._freed = limit, limit, asyncio.Event()

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        while size > self._room:
            self._freed.clear()
            await self._freed.wait()
        self._room -= size
        try:
            yield
        finally:
            self._room += size
            self._freed.set()


def trim_after(size: int) -> None:
    """Schedules a trim of the heap if a request that is about to free `size` bytes was a large one."""
    if size >= _WORTH_TRIMMING:
        asyncio.get_running_loop().call_later(0.2, give_back_free_heap)


def new_buffers(recorder: Recorder, limits: Mapping[str, int]) -> dict[str, Buffer]:
    """Returns a buffer for each owner in `limits`, and shows those owners in the ledger from now on."""
    buffers = {owner: Buffer(owner, limit) for owner, limit in limits.items()}
    for owner, buffer in buffers.items():
        recorder.own_counted(owner, partial(getattr, buffer, "held"))
    return buffers
