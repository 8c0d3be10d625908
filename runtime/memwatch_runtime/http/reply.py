"""Sends a job's output, whole or as a stream, and gives the job up if the client hangs up."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from memwatch_runtime.dispatcher import Job
from memwatch_runtime.errors import ApiError
from memwatch_runtime.http.formats import Format, Json
from memwatch_runtime.http.schema import Options
from memwatch_runtime.text.stream import Delta, TextStream


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return json_response(error.body(), error.status, headers)


@dataclass(frozen=True)
class Generation:
    model: str
    options: Options
    format: Format
    prompt_tokens: int
    with_logprobs: bool
    #: One for each choice.
    streams: list[TextStream]
    submit: Callable[[], Job]


class Reply(Response):
    """The job is submitted and closed in one function, so that no path can leave it running."""

    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self._generation = generation
        self._head = {
            "id": f"{generation.format.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": generation.model,
        }
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._generation.submit()
        answer = (
            self._stream(job, send)
            if self._generation.options.stream
            else self._whole(job, scope, receive, send)
        )
        answering, hanging_up = asyncio.create_task(answer), asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((answering, hanging_up), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            job.close()
            answering.cancel()
            hanging_up.cancel()

    async def _deltas(self, job: Job) -> AsyncIterator[tuple[int, Delta]]:
        async for index, token in job.tokens():
            if token.finish == "error":
                raise ApiError(500, "the model's output is not finite; its weights or --dtype may overflow")
            self._completion_tokens += 1
            if index % self._generation.options.n == 0:  # A prompt is counted once, whatever `n`.
                self._cached_tokens[index] = token.cached_tokens
            delta = self._generation.streams[index].push(token)
            if delta.finish:
                job.finish(index)
            if delta.text or delta.tokens or delta.finish:
                yield index, delta

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        parts: list[list[Delta]] = [[] for _ in self._generation.streams]
        try:
            async for index, delta in self._deltas(job):
                parts[index].append(delta)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
            return
        joined = [
            Delta("".join(d.text for d in deltas), [t for d in deltas for t in d.tokens], deltas[-1].finish)
            for deltas in parts
        ]
        choices = [self._choice(index, delta, streamed=False) for index, delta in enumerate(joined)]
        body = {"object": self._generation.format.whole_object, "choices": choices, "usage": self._usage()}
        await json_response(self._head | body)(scope, receive, send)

    async def _stream(self, job: Job, send: Send) -> None:
        async def event(data: Json) -> None:
            body = b"data: " + msgspec.json.encode(data) + b"\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})

        generation = self._generation
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        head: Json = self._head | {"object": generation.format.chunk_object}
        if opening := generation.format.opening():
            for index in range(len(generation.streams)):
                await event(head | {"choices": [{"index": index, **opening, "finish_reason": None}]})
        try:
            async for index, delta in self._deltas(job):
                await event(head | {"choices": [self._choice(index, delta, streamed=True)]})
            if generation.options.stream_options.include_usage:
                await event(head | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            await event(error.body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _choice(self, index: int, delta: Delta, streamed: bool) -> Json:
        shape = self._generation.format
        logprobs = shape.logprobs(delta) if self._generation.with_logprobs else None
        return {
            "index": index,
            **shape.content(delta.text, streamed),
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._generation.prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._generation.prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
