"""The event loop that serves until a signal or a failure."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI

from memwatch.errors import MemwatchError
from memwatch_runtime.frontend.dispatcher import Dispatcher
from memwatch_runtime.frontend.http.clients import Clients
from memwatch_runtime.frontend.watchdog import Watchdog

#: How long open requests may go on after a signal. A second signal ends them at once.
_GRACE_SECONDS = 3
#: How long a wedged server still answers `/health`, with 503, and `/memory`.
_WEDGED_SECONDS = 5


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, clients: Clients, on_listening: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=clients.connect,  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=_GRACE_SECONDS + 2,
        )
        super().__init__(config)
        self._on_listening = on_listening

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handlers raise the signal again afterwards, before recordings are closed.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_listening()


async def listen(
    app: FastAPI,
    port: socket.socket,
    clients: Clients,
    dispatcher: Dispatcher,
    watchdog: Watchdog,
    on_listening: Callable[[], None],
) -> None:
    """Returns after a signal. Raises `MemwatchError` if a worker fails or is wedged."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await dispatcher.connections.open()
    server = _Server(app, clients, on_listening)
    serving = asyncio.create_task(server.serve([port]))
    watching = asyncio.create_task(clients.watch())
    lost = asyncio.create_task(dispatcher.connections.until_failure(dispatcher.deliver))
    wedged = asyncio.create_task(watchdog.until_wedged())

    async def until_next_signal(timeout: float | None, *tasks: asyncio.Task[Any]) -> None:
        waiting = asyncio.create_task(signalled.wait())
        await asyncio.wait((serving, waiting, *tasks), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        signalled.clear()

    await until_next_signal(None, lost, wedged)
    if wedged.done():
        dispatcher.close(wedged.result())
        await until_next_signal(_WEDGED_SECONDS)
    server.should_exit = True
    await until_next_signal(_GRACE_SECONDS, lost, wedged)
    failure = next((task.result() for task in (wedged, lost) if task.done()), None)
    lost.cancel()
    wedged.cancel()
    watching.cancel()
    dispatcher.close(failure or "the server is shutting down")
    dispatcher.connections.close()
    await serving
    if failure is not None:
        raise MemwatchError(failure)
