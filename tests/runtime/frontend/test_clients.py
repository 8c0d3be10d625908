"""Clients that stall are timed out, and slow ones are not. The server runs in this process."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response

from memwatch.units import MIB
from memwatch_runtime.frontend.buffers import Buffer
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http import bodies as guards
from memwatch_runtime.frontend.http import clients as module

POST = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(guards, "_UPLOAD_SECONDS", 1.0)
    for name, seconds in (("_HEADER_SECONDS", 1.0), ("_READING_SECONDS", 1.5), ("_NEW_SECONDS", 0.0)):
        monkeypatch.setattr(module, name, seconds)


@asynccontextmanager
async def listening(most=100):
    """The reply has as many MiB as the body has bytes, up to 16."""
    bodies, clients = (
        guards.BodyReader(MIB),
        module.ClientConnections(most, unsent := Buffer("unsent", 64 * MIB)),
    )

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

        async with asyncio.timeout(60):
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
def test_an_upload_that_stalls_or_trickles_times_out_and_a_slow_one_does_not(chunk, status):
    async def upload():
        async with listening() as (connect, _):
            reader, writer = await connect(POST % (20 * 8192))
            answer = asyncio.create_task(reader.readline())
            for _ in range(20):
                writer.write(bytes(chunk))
                await asyncio.wait([answer], timeout=0.1)
            return await answer

    assert asyncio.run(upload()).split()[1] == status


def test_headers_that_never_end_and_a_reply_that_is_never_read_are_cut_off():
    async def stall():
        async with listening() as (connect, unsent):
            readers = [(await connect(data))[0] for data in (b"", POST[:20], POST % 16 + bytes(16))]
            while not unsent.held:
                await asyncio.sleep(0.01)
            while unsent.held:
                await asyncio.sleep(0.01)
            return [len(await rest(reader)) for reader in readers]

    silent, partial, unread = asyncio.run(stall())
    assert (silent, partial, unread < 16 * MIB) == (0, 0, True)


def test_a_slow_reader_gets_all_of_its_reply():
    async def read():
        async with listening() as (connect, _):
            reader, _ = await connect(POST % 16 + bytes(16))
            await reader.readuntil(b"\r\n\r\n")
            for _ in range(32):
                await reader.readexactly(64 << 10)
                await asyncio.sleep(0.12)
            return await reader.readexactly(14 * MIB)

    assert asyncio.run(read()) == bytes(14 * MIB)


def test_past_the_limit_of_connections_the_oldest_idle_one_makes_room(monkeypatch):
    monkeypatch.setattr(module, "_HEADER_SECONDS", 600)

    async def crowd():
        async with listening(most=3) as (connect, _):
            readers = [(await connect(b""))[0] for _ in range(3)]
            newcomer, _ = await connect(POST % 0)
            return await newcomer.readline(), await rest(readers[0]), readers[1].at_eof()

    assert asyncio.run(crowd()) == (b"HTTP/1.1 200 OK\r\n", b"", False)
