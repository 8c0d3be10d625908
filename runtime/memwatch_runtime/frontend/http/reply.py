"""Sends a job's output, whole or as a stream, and gives the job up if the client hangs up."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from memwatch_runtime.frontend.buffers import Lease
from memwatch_runtime.frontend.dispatcher import Dispatcher
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.clients import disconnect
from memwatch_runtime.frontend.http.encoded import encode, in_blocks
from memwatch_runtime.frontend.job import Job
from memwatch_runtime.frontend.prompts import Input
from memwatch_runtime.frontend.text.stream import Delta, TextStream
from memwatch_runtime.ipc.messages import FinishReason, SamplingParams, Scored, Scores, Token

Json = dict[str, Any]
Result = TypeVar("Result")


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return json_response(error.body(), error.status, headers)


@dataclass(slots=True)
class Output:
    """What is known of one sequence so far, apart from its content."""

    stream: TextStream
    prompt_tokens: int
    tokens: int = 0
    cached_tokens: int = 0
    finish: FinishReason | None = None

    def push(self, token: Token) -> Delta:
        if not self.tokens:
            self.cached_tokens = token.cached_tokens
        delta = self.stream.push(token)
        self.tokens += 1
        self.finish = delta.finish
        return delta


class Dialect(Protocol):
    """An API's shape of reply, over one request's outputs. What it returns may have `Encoded` values."""

    outputs: list[Output]
    streams: bool
    #: The fewest bytes that it keeps for a log-probability.
    logprob_bytes: int

    def keep(self, index: int, token: Token, delta: Delta) -> int:
        """Keeps what the reply will need of a token, and returns how many bytes that is."""

    def keep_scores(self, index: int, scores: list[Scored]) -> int:
        """Does the same for the next of a prompt's scores."""

    def whole(self) -> object: ...

    def opening(self) -> list[Json]: ...

    def chunk(self, index: int, delta: Delta) -> Json: ...

    def closing(self) -> list[Json]: ...


@dataclass(frozen=True)
class Reply:
    dialect: Dialect
    sequences: Sequence[tuple[Input, SamplingParams]]

    async def send(
        self, dispatcher: Dispatcher, lease: Lease, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The job is submitted and closed in this one function, so that no path can leave it running."""
        if self.dialect.logprob_bytes * self._certain_logprobs() > dispatcher.jobs.output.limit:
            raise dispatcher.jobs.too_large()
        with closing(job := dispatcher.submit(self.sequences)), suppress(ClientDisconnect):

            def give_way() -> None:
                lease.close()
                if job.writing_since is not None:
                    disconnect(scope)

            job.on_drop, writer = give_way, _Writer(self.dialect, job, send)
            try:
                await unless_hung_up(writer.stream() if self.dialect.streams else writer.whole(), receive)
            finally:
                job.on_drop = lambda: None  # The job and this function would otherwise keep each other alive.

    def _certain_logprobs(self) -> int:
        """Counts those that the reply will have however the model answers."""
        count = 0
        for (given, sampling), output in zip(self.sequences, self.dialect.outputs, strict=True):
            if sampling.logprobs is not None:
                tokens = 1 if sampling.stop_token_ids or output.stream.stops else sampling.max_tokens
                if sampling.score_prompt_after is not None:
                    tokens += max(0, len(given.prompt.tokens) - 1 - sampling.score_prompt_after)
                count += tokens * (1 + sampling.logprobs)
        return count


@dataclass(frozen=True)
class _Writer:
    dialect: Dialect
    job: Job
    send: Send

    async def whole(self) -> None:
        async for _ in self._deltas():
            pass
        pieces = encode(self.dialect.whole())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(pieces)
        await self.send({"type": "http.response.body"})

    async def stream(self) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(_events(*self.dialect.opening()))
        try:
            async for index, delta in self._deltas():
                await self._write(_events(self.dialect.chunk(index, delta)))
            await self._write(_events(*self.dialect.closing()))
        except ApiError as error:
            await self._write(_events(error.body()))
        await self.send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        dialect, job = self.dialect, self.job
        async for index, item in job.tokens():
            if isinstance(item, Scores):
                job.count(dialect.keep_scores(index, item.scores))
                continue
            delta = dialect.outputs[index].push(item)
            if delta.finish:
                job.finish(index)
            if kept := dialect.keep(index, item, delta):
                job.count(kept)
            if job.is_open and (delta.text or delta.thinking or delta.tokens or delta.finish):
                yield index, delta

    async def _write(self, pieces: list[bytes | bytearray]) -> None:
        for block in in_blocks(pieces):
            self.job.writing_since = time.monotonic()
            await self.send({"type": "http.response.body", "body": block, "more_body": True})
        self.job.writing_since = None


def _events(*data: Json) -> list[bytes | bytearray]:
    pieces: list[bytes | bytearray] = []
    for each in data:
        pieces += (b"data: ", *encode(each), b"\n\n")
    return pieces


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
        del working, work  # An error's traceback holds this frame, and a cycle would keep the request alive.


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
