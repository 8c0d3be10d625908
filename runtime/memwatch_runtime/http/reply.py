"""Sends a job's output, whole or as a stream, and gives the job up if the client hangs up."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from memwatch_runtime.errors import ApiError
from memwatch_runtime.job import Job
from memwatch_runtime.messages import Token
from memwatch_runtime.text.stream import Delta, TextStream

Json = dict[str, Any]
Result = TypeVar("Result")


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return json_response(error.body(), error.status, headers)


@dataclass
class Output:
    """One sequence so far."""

    stream: TextStream
    prompt_tokens: int
    tokens: list[Token] = field(default_factory=list)
    #: All its deltas together.
    whole: Delta = field(default_factory=Delta)

    @property
    def cached_tokens(self) -> int:
        return self.tokens[0].cached_tokens if self.tokens else 0

    def push(self, token: Token) -> Delta:
        delta = self.stream.push(token)
        self.tokens.append(token)
        self.whole.text += delta.text
        self.whole.thinking += delta.thinking
        self.whole.tokens += delta.tokens
        self.whole.finish = delta.finish
        return delta


class Dialect(Protocol):
    """An API's shape of reply, over one request's outputs."""

    outputs: list[Output]
    streams: bool

    def whole(self) -> object: ...

    def opening(self) -> list[Json]: ...

    def chunk(self, index: int, delta: Delta) -> Json: ...

    def closing(self) -> list[Json]: ...


class Reply(Response):
    """The job is submitted and closed in one function, so that no path can leave it running."""

    def __init__(self, dialect: Dialect, submit: Callable[[], Job]) -> None:
        super().__init__()
        self._dialect, self._submit = dialect, submit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._submit()
        answer = self._stream(job, send) if self._dialect.streams else self._whole(job, scope, receive, send)
        with closing(job), suppress(ClientDisconnect):
            await unless_hung_up(answer, receive)

    async def _deltas(self, job: Job) -> AsyncIterator[tuple[int, Delta]]:
        async for index, token in job.tokens():
            delta = self._dialect.outputs[index].push(token)
            if delta.finish:
                job.finish(index)
            if delta.text or delta.thinking or delta.tokens or delta.finish:
                yield index, delta

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._deltas(job):
                pass
            response = json_response(self._dialect.whole())
        except ApiError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, job: Job, send: Send) -> None:
        async def events(*data: Json) -> None:
            body = b"".join(b"data: " + msgspec.json.encode(each) + b"\n\n" for each in data)
            await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await events(*self._dialect.opening())
        try:
            async for index, delta in self._deltas(job):
                await events(self._dialect.chunk(index, delta))
            await events(*self._dialect.closing())
        except ApiError as error:
            await events(error.body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def unless_hung_up(work: Awaitable[Result], receive: Receive) -> Result:
    """Cancels the work and raises `ClientDisconnect` if the client, whose body is read, goes first."""
    working, hanging_up = asyncio.ensure_future(work), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait((working, hanging_up), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        hanging_up.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
