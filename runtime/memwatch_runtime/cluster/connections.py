"""The links to serving workers, on the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from memwatch_runtime.cluster.cluster import Cluster
from memwatch_runtime.ipc.messages import LENGTH, Failed, FromWorker, ToWorker, frame

# How long a rank that only lost a peer is given before it is blamed itself.
_BLAME_SECONDS = 3


class Connections:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._readers: dict[int, asyncio.StreamReader] = {}

    async def open(self) -> None:
        for rank, link in self._cluster.links.items():
            self._readers[rank], self._writers[rank] = await asyncio.open_connection(sock=link.socket)

    def send(self, rank: int, message: ToWorker) -> None:
        if not self._writers[rank].is_closing():
            self._writers[rank].write(frame(message))

    async def until_failure(self, deliver: Callable[[int, FromWorker], None]) -> str:
        """Returns which rank was lost first, and why."""
        tasks = [asyncio.create_task(self._read(rank, deliver)) for rank in self._readers]
        try:
            return await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        for rank in sorted(self._writers, reverse=True):
            self._writers[rank].transport.abort()

    async def _read(self, rank: int, deliver: Callable[[int, FromWorker], None]) -> str:
        reader, decode = self._readers[rank], self._cluster.links[rank].decode
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                message = decode(await reader.readexactly(length))
                if isinstance(message, Failed):
                    await asyncio.sleep(_BLAME_SECONDS if message.collateral else 0)
                    return f"worker rank {rank} failed: {message.reason}"
                deliver(rank, message)
        return await asyncio.to_thread(self._cluster.exit_reason, rank)
