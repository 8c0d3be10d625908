"""The sequences of one HTTP request as their tokens come back, and the bound on all requests' output."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from memwatch.units import format_bytes
from memwatch_runtime.frontend.buffers import Buffer, trim_after
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.ipc.messages import Scores, Token

NOT_FINITE = "the model's output is not finite; its weights or --dtype may overflow"
# What Python takes for a token that has arrived, and for each of its alternatives.
_TOKEN_BYTES, _ALTERNATIVE_BYTES = 256, 120
# The dispatcher keeps each token's id until the job ends.
_ID_BYTES = 4
# How far a stream may run ahead of its client: this much, and this much more for each sequence.
_AHEAD_BYTES, _SEQUENCE_AHEAD_BYTES = 256 << 10, 16 << 10
# A client that has taken nothing for this long gives way to others.
_SLOW_SECONDS = 1.0


class Job:
    """Whoever gets one must `close` it."""

    def __init__(self, ids: list[int], jobs: "Jobs") -> None:
        #: A sequence gets a new id whenever it is held back.
        self.ids, self._jobs = ids, jobs
        self._unfinished = set(range(len(ids)))
        self._inbox: deque[tuple[int, Token | Scores, int]] = deque()
        self.error: ApiError | None = None
        self._arrived = asyncio.Event()
        self._unread_bytes, self._most_unread = 0, _AHEAD_BYTES + _SEQUENCE_AHEAD_BYTES * len(ids)
        #: What it holds of the output buffer: its inbox, and what its reply has kept.
        self.held_bytes = 0
        #: Set by the reply for as long as it waits for the client to take what has been written.
        self.writing_since: float | None = None
        #: Whether its sequences have been taken from the workers until the client catches up.
        self.is_held_back = False
        #: The reply's way to give back its other memory, and to close its connection if the client is slow.
        self.on_drop: Callable[[], None] = lambda: None
        self.is_open = True

    @property
    def is_far_ahead(self) -> bool:
        return self._unread_bytes > self._most_unread and self.writing_since is not None

    @property
    def has_slow_client(self) -> bool:
        since = self.writing_since
        return since is not None and (self.is_held_back or time.monotonic() - since > _SLOW_SECONDS)

    def put(self, index: int, item: Token | Scores) -> None:
        if isinstance(item, Token):
            size = _TOKEN_BYTES + _ALTERNATIVE_BYTES * len(item.alternatives)
        else:
            size = sum(_TOKEN_BYTES + _ALTERNATIVE_BYTES * len(x.alternatives) for x in item.scores)
        self._inbox.append((index, item, size))
        self._unread_bytes += size
        self._arrived.set()
        self.count(size + _ID_BYTES)

    def count(self, size: int) -> None:
        """Counts bytes against the output buffer. If that overflows, this job or another is dropped."""
        if self.is_open:
            output = self._jobs.output
            self.held_bytes += size
            output.held += size
            if output.held > output.limit:
                self._jobs.shed()

    def fail(self, error: ApiError) -> None:
        """The error follows the tokens that have already arrived."""
        self.error = self.error or error
        self._arrived.set()

    async def tokens(self) -> AsyncIterator[tuple[int, Token | Scores]]:
        """Yields a sequence's index with its next scores or token, until all have finished."""
        while self._unfinished or not self.is_open:
            if not self._inbox:
                await self._wait()
                continue
            index, item, size = self._inbox.popleft()
            self._unread_bytes -= size
            self.count(-size)
            if index in self._unfinished:
                if isinstance(item, Token) and item.finish == "error":
                    raise ApiError(500, NOT_FINITE)
                yield index, item

    def finish(self, index: int, outcome: str = "stop") -> None:
        self._unfinished.discard(index)
        self._jobs.abort(self.ids[index], outcome)

    def drop(self, error: ApiError) -> None:
        """Ends it at once, without the tokens that have not been sent."""
        self.error = error
        self._arrived.set()
        self.close("error")
        self.on_drop()

    def close(self, outcome: str = "abort") -> None:
        for index in reversed(range(len(self.ids))):  # Or each would make room for the next to be sent.
            self.finish(index, outcome)
        self._inbox.clear()
        self._jobs.open.discard(self)
        self._jobs.output.held -= self.held_bytes
        trim_after(self.held_bytes)
        self.held_bytes = self._unread_bytes = 0
        self.is_open = self.is_held_back = False

    async def _wait(self) -> None:
        if self.error is not None:
            # It is a copy, since a traceback would hold this job and its reply in a cycle.
            raise ApiError(self.error.status, str(self.error), self.error.param, self.error.code)
        if self.is_held_back:
            self._jobs.resume(self)
        self._arrived.clear()
        await self._arrived.wait()


class Jobs:
    """All the open jobs, which share one buffer for their output."""

    def __init__(
        self, output: Buffer, abort: Callable[[int, str], None], resume: Callable[[Job], None]
    ) -> None:
        self.output, self.abort, self.resume = output, abort, resume
        self.open: set[Job] = set()

    def create(self, ids: list[int]) -> Job:
        self.open.add(job := Job(ids, self))
        return job

    def drop_slowest(self) -> bool:
        """Drops the job whose client has taken nothing for longest. Returns False if no client is slow."""
        if not (slow := [job for job in self.open if job.has_slow_client]):
            return False
        slowest = min(slow, key=lambda job: job.writing_since or 0)
        slowest.drop(ApiError(429, "the reply was not being read, and other requests needed its room"))
        return True

    def shed(self) -> None:
        """Drops slow clients' jobs, and then the largest, until the output is within its limit."""
        while self.output.held > self.output.limit:
            largest = max(self.open, key=lambda job: job.held_bytes)
            if largest.held_bytes > self.output.limit:
                largest.drop(self.too_large())
            elif not self.drop_slowest():
                held = format_bytes(self.output.limit)
                largest.drop(ApiError(429, f"the open requests have {held} of output together; retry later"))

    def too_large(self) -> ApiError:
        return ApiError(
            400,
            f"the reply would take more than the {format_bytes(self.output.limit)} of --max-output-mib; "
            "ask for fewer choices, tokens or log-probabilities",
            code="output_too_large",
        )
