"""Clients that stall are timed out, and slow ones are not. Both ends run here, on a simulated clock."""

import asyncio
import selectors
import socket
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response

from memwatch.units import MIB
from memwatch_runtime.frontend.buffers import Buffer
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http import clients as module
from memwatch_runtime.frontend.http.bodies import BodyReader

POST = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


class SimulatedTimeLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock moves only when no socket is ready. It then jumps to the next timer."""

    def __init__(self):
        self.now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if not (events := super().select(0 if timeout == 0 else 0.001)):
                    loop.now += timeout or 0
                return events

        super().__init__(Selector())

    def time(self):
        return self.now


@pytest.fixture
def run(monkeypatch):
    with asyncio.Runner(loop_factory=SimulatedTimeLoop) as runner:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=runner.get_loop().time))
        yield runner.run


@asynccontextmanager
async def listening(limit=100):
    """Serves an app whose reply has as many MiB as the request's body has bytes, up to 16."""
    unsent = Buffer("unsent", 64 * MIB)
    bodies, clients = BodyReader(MIB), module.ClientConnections(limit, unsent)

    async def app(scope, receive, send):
        try:
            async with bodies.read(Request(scope, receive)) as body:
                response = Response(bytes(len(body) * MIB if len(body) <= 16 else 0))
        except ApiError as error:
            response = Response(status_code=error.status)
        await response(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, http=clients.connect, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as port:
        tasks = [asyncio.create_task(server.serve([port])), asyncio.create_task(clients.watch())]
        writers = []

        async def connect(data):
            reader, writer = await asyncio.open_connection(*port.getsockname())
            writer.write(data)
            writers.append(writer)
            return reader, writer

        async with asyncio.timeout(600):
            yield connect, unsent
        for writer in writers:
            writer.transport.abort()
        server.should_exit = True
        tasks[1].cancel()
        await tasks[0]


async def rest(reader):
    with suppress(ConnectionError):
        return await reader.read()
    return b""


@pytest.mark.parametrize(("chunk", "status"), [(0, b"408"), (1, b"408"), (8192, b"200")])
def test_an_upload_that_stalls_or_trickles_times_out_and_a_slow_one_does_not(run, chunk, status):
    async def upload():
        async with listening() as (connect, _):
            reader, writer = await connect(POST % (20 * 8192))
            answer = asyncio.create_task(reader.readline())
            for _ in range(20):
                writer.write(bytes(chunk))
                await asyncio.wait([answer], timeout=1.5)
            return await answer

    assert run(upload()).split()[1] == status


def test_headers_that_never_end_and_a_reply_that_is_never_read_are_cut_off(run):
    async def stall():
        async with listening() as (connect, unsent):
            readers = [(await connect(data))[0] for data in (b"", POST[:20], POST % 16 + bytes(16))]
            while not unsent.held:
                await asyncio.sleep(0.5)
            while unsent.held:
                await asyncio.sleep(0.5)
            return [len(await rest(reader)) for reader in readers]

    silent, partial, unread = run(stall())
    assert (silent, partial, unread < 16 * MIB) == (0, 0, True)


def test_a_slow_reader_gets_all_of_its_reply(run):
    async def read():
        async with listening() as (connect, _):
            reader, _ = await connect(POST % 16 + bytes(16))
            await reader.readuntil(b"\r\n\r\n")
            for _ in range(32):
                await reader.readexactly(64 << 10)
                await asyncio.sleep(3)
            return await reader.readexactly(14 * MIB)

    assert run(read()) == bytes(14 * MIB)


def test_past_the_limit_of_connections_the_oldest_idle_one_makes_room(run):
    async def crowd():
        async with listening(limit=3) as (connect, _):
            readers = [(await connect(b""))[0] for _ in range(3)]
            await asyncio.sleep(2)  # A new connection is given a second to send its request.
            newcomer, _ = await connect(POST % 0)
            return await newcomer.readline(), await rest(readers[0]), readers[1].at_eof()

    assert run(crowd()) == (b"HTTP/1.1 200 OK\r\n", b"", False)
