"""The event loop that serves until a signal or a failure."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from memwatch.errors import MemwatchError
from memwatch_runtime.dispatcher import Dispatcher

#: How long open requests may go on after a signal. A second signal ends them at once.
_GRACE_SECONDS = 3


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, on_listening: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS + 2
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
    app: FastAPI, port: socket.socket, dispatcher: Dispatcher, on_listening: Callable[[], None]
) -> None:
    """Returns after a signal. Raises `MemwatchError` if the worker fails."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await dispatcher.connect()
    server = _Server(app, on_listening)
    serving = asyncio.create_task(server.serve([port]))
    routing = asyncio.create_task(dispatcher.route_until_failure())

    async def until_next_signal(timeout: float | None) -> None:
        waiting = asyncio.create_task(signalled.wait())
        await asyncio.wait((serving, routing, waiting), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        signalled.clear()

    await until_next_signal(None)
    server.should_exit = True
    await until_next_signal(_GRACE_SECONDS)
    failure = routing.result() if routing.done() else None
    routing.cancel()
    dispatcher.close("the server is shutting down")
    await serving
    if failure is not None:
        raise MemwatchError(failure)
