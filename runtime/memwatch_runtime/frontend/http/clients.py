"""Closes the connections of clients that have stalled, so that they hold neither memory nor descriptors."""

import asyncio
import fcntl
import resource
import sys
import termios
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from starlette.types import Scope

from memwatch_runtime.frontend.buffers import Buffer

if TYPE_CHECKING:
    from uvicorn.protocols.http.h11_impl import H11Protocol as HttpProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol as HttpProtocol

#: How long a client may take over a request's headers, and how long it may take nothing of a reply.
_HEADER_SECONDS, _READING_SECONDS = 20.0, 60.0
# A connection younger than this has had no time to send its request.
_NEW_SECONDS = 1.0
_OTHER_DESCRIPTORS = 128


def disconnect(scope: Scope) -> None:
    """Closes a request's connection at once, and discards what is waiting to be sent on it."""
    scope["state"]["transport"].abort()


class Clients:
    def __init__(self, most: int, unsent: Buffer) -> None:
        """`unsent` counts what has been written to connections whose clients are behind."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most, self._unsent = min(most, max(descriptors // 2, descriptors - _OTHER_DESCRIPTORS)), unsent
        #: Both are in order of age, and the second has each connection's part of `unsent`.
        self._open: dict[Connection, None] = {}
        self._behind: dict[Connection, int] = {}

    def connect(self, **options: Any) -> "Connection":
        """uvicorn calls this in place of its own protocol."""
        return Connection(self, **options)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            for connection in [each for each in self._open if each.has_stalled()]:
                self._close(connection)

    def opened(self, connection: "Connection") -> None:
        self._open[connection] = None
        while len(self._open) > self._most:
            if (idle := next((each for each in self._open if each.owes_a_request()), None)) is None:
                break  # They are all being served, so the queue's own limit applies.
            self._close(idle)

    def closed(self, connection: "Connection") -> None:
        self._open.pop(connection, None)
        self.caught_up(connection)

    def fell_behind(self, connection: "Connection") -> None:
        self._behind[connection] = size = connection.transport.get_write_buffer_size()
        self._unsent.held += size
        while self._unsent.held > self._unsent.limit:
            self._close(next(iter(self._behind)))

    def caught_up(self, connection: "Connection") -> None:
        self._unsent.held -= self._behind.pop(connection, 0)

    def _close(self, connection: "Connection") -> None:
        self.closed(connection)
        connection.transport.abort()


class Connection(HttpProtocol):
    def __init__(self, clients: Clients, **options: Any) -> None:
        super().__init__(**options)
        self._clients = clients
        #: When it was opened, or its last reply ended.
        self._free_at = self._read_at = time.monotonic()
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, "transport": transport}
        self._clients.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.closed(self)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._free_at = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._clients.fell_behind(self)

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        self._clients.caught_up(self)
        super().resume_writing()

    def owes_a_request(self) -> bool:
        """Whether it has had time to send a whole request, and has not."""
        waiting = self._is_between_requests() or self.cycle.more_body
        return waiting and time.monotonic() - self._free_at > _NEW_SECONDS

    def has_stalled(self) -> bool:
        """It is called regularly. A body that stalls is `Bodies`' to time out, with an answer."""
        now, before = time.monotonic(), self._unsent_bytes
        if not (unsent := self.transport.get_write_buffer_size()):
            self._read_at = now
            return self._is_between_requests() and now - self._free_at > _HEADER_SECONDS
        # The kernel may take no more until megabytes are read, so only its own queue shows slow progress.
        with suppress(OSError):
            queued = fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
            unsent += int.from_bytes(queued, sys.byteorder)
        self._unsent_bytes = unsent
        if unsent != before:
            self._read_at = now
        return now - self._read_at > _READING_SECONDS

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete
