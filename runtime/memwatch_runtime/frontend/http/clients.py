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

#: How long a client may take to send a request's headers, and how long it may read nothing of a reply.
_HEADER_SECONDS, _READING_SECONDS = 20.0, 60.0
# A connection younger than this has had no time to send its request.
_NEW_SECONDS = 1.0
# The descriptors that are kept for uses other than clients' connections.
_OTHER_DESCRIPTORS = 128
_CHECK_SECONDS = 1.0


def disconnect(scope: Scope) -> None:
    """Closes a request's connection at once, and discards what is waiting to be sent on it."""
    scope["state"]["transport"].abort()


class ClientConnections:
    """All the clients' connections. It bounds their number, and the bytes that wait in them unread."""

    def __init__(self, limit: int, unsent: Buffer) -> None:
        """`unsent` counts the bytes that have been written to connections whose clients are behind."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = min(limit, max(descriptors // 2, descriptors - _OTHER_DESCRIPTORS))
        self._unsent = unsent
        #: An ordered set, oldest first.
        self._open: dict[ClientConnection, None] = {}
        #: Each slow connection's share of `unsent`, starting with the one that fell behind first.
        self._behind: dict[ClientConnection, int] = {}

    def connect(self, **options: Any) -> "ClientConnection":
        """Makes the protocol for a new connection. uvicorn calls this in place of its own protocol class."""
        return ClientConnection(self, **options)

    async def watch(self) -> None:
        """Closes connections that have stalled, until it is cancelled."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for connection in [each for each in self._open if each.has_stalled()]:
                self._close(connection)

    def opened(self, connection: "ClientConnection") -> None:
        self._open[connection] = None
        while len(self._open) > self._limit:
            if (idle := next((each for each in self._open if each.is_late_with_request()), None)) is None:
                break  # They are all being served, so the queue's own limit applies.
            self._close(idle)

    def closed(self, connection: "ClientConnection") -> None:
        self._open.pop(connection, None)
        self.caught_up(connection)

    def fell_behind(self, connection: "ClientConnection") -> None:
        self._behind[connection] = size = connection.transport.get_write_buffer_size()
        self._unsent.held += size
        while self._unsent.held > self._unsent.limit:
            self._close(next(iter(self._behind)))

    def caught_up(self, connection: "ClientConnection") -> None:
        self._unsent.held -= self._behind.pop(connection, 0)

    def _close(self, connection: "ClientConnection") -> None:
        self.closed(connection)
        connection.transport.abort()


class ClientConnection(HttpProtocol):
    """uvicorn's protocol for one connection, extended to notice when its client is idle or behind."""

    def __init__(self, clients: ClientConnections, **options: Any) -> None:
        super().__init__(**options)
        self._clients = clients
        #: When it was opened, or its last reply ended.
        self._free_at = time.monotonic()
        #: When its client was last seen to read, or had nothing to read.
        self._read_at = self._free_at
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

    def is_late_with_request(self) -> bool:
        """Returns whether its client has had time to send a whole request, and has not done so."""
        waiting = self._is_between_requests() or self.cycle.more_body
        return waiting and time.monotonic() - self._free_at > _NEW_SECONDS

    def has_stalled(self) -> bool:
        """Returns whether its client has taken too long to send headers or to read. Call it regularly.

        A body that stalls is left to `BodyReader`, which answers with an error.
        """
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
