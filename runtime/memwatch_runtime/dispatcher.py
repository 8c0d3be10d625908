"""The front end's side of a serving worker: sends it requests, and routes its tokens back."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from memwatch_runtime.errors import ApiError
from memwatch_runtime.messages import LENGTH, Abort, Failed, Sampling, Submit, Token, Tokens, frame
from memwatch_runtime.supervisor import WorkerProcess


class Job:
    """The sequences of one HTTP request. Whoever gets one must `close` it."""

    def __init__(self, dispatcher: "Dispatcher", ids: Sequence[int]) -> None:
        self._dispatcher, self._ids = dispatcher, ids
        self._unfinished = {request_id: index for index, request_id in enumerate(ids)}
        #: Bounded by the tokens that were asked for, so a slow reader never holds the worker up.
        self.inbox: asyncio.Queue[Token | ApiError] = asyncio.Queue()

    async def tokens(self) -> AsyncIterator[tuple[int, Token]]:
        """Each sequence's index with its next token, until all have finished."""
        while self._unfinished:
            token = await self.inbox.get()
            if isinstance(token, ApiError):
                raise token
            if token.request_id in self._unfinished:
                index = self._unfinished[token.request_id]
                if token.finish:
                    del self._unfinished[token.request_id]
                yield index, token

    def finish(self, index: int) -> None:
        self._unfinished.pop(self._ids[index], None)
        self._dispatcher.abort(self._ids[index])

    def close(self) -> None:
        for index in range(len(self._ids)):
            self.finish(index)


class Dispatcher:
    def __init__(self, worker: WorkerProcess, capacity: int) -> None:
        """`capacity` is how many sequences may be running or queued."""
        self.capacity = capacity
        #: Why no more requests are taken, once that is so.
        self.closed_because: str | None = None
        self._worker = worker
        self._jobs: dict[int, Job] = {}
        self._ids = itertools.count()

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._worker.link.socket)

    async def route_until_failure(self) -> str:
        """Returns why the worker stopped, having ended every open request with that reason."""
        reason = None
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while reason is None:
                (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                message = self._worker.link.decode(await self._reader.readexactly(length))
                if isinstance(message, Failed):
                    reason = f"worker rank {self._worker.rank} failed: {message.reason}"
                elif isinstance(message, Tokens):
                    self._route(message.tokens)
        reason = reason or await asyncio.to_thread(self._worker.obituary)
        self.close(reason)
        return reason

    def check_room(self, sequences: int = 1) -> None:
        if self.closed_because is not None:
            raise ApiError(503, self.closed_because)
        if sequences > self.capacity:
            raise ApiError(
                400, f"{sequences} choices are more than this server holds at once ({self.capacity})", "n"
            )
        if len(self._jobs) + sequences > self.capacity:
            raise ApiError(
                429, f"the queue is full, with {len(self._jobs)} requests running or waiting; retry later"
            )

    def submit(self, sequences: Sequence[tuple[list[int], Sampling]]) -> Job:
        self.check_room(len(sequences))
        ids = [next(self._ids) for _ in sequences]
        job = Job(self, ids)
        for request_id, (prompt, sampling) in zip(ids, sequences, strict=True):
            self._jobs[request_id] = job
            self._writer.write(frame(Submit(request_id, prompt, sampling)))
        return job

    def abort(self, request_id: int) -> None:
        if self._jobs.pop(request_id, None) is not None:
            self._writer.write(frame(Abort(request_id)))

    def close(self, reason: str) -> None:
        self.closed_because = self.closed_because or reason
        for job in set(self._jobs.values()):
            job.inbox.put_nowait(ApiError(503, reason))
        self._jobs.clear()
        self._writer.transport.abort()

    def _route(self, tokens: list[Token]) -> None:
        for token in tokens:
            if job := self._jobs.get(token.request_id):
                job.inbox.put_nowait(token)
                if token.finish:
                    del self._jobs[token.request_id]
