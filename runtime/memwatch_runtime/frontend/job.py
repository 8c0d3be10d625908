"""Carries tokens from the dispatcher to each HTTP request's reply, within one limit for all their output."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from memwatch.units import format_bytes
from memwatch_runtime.frontend.buffers import Buffer, trim_after
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.ipc.messages import Scores, Token

NOT_FINITE = "the model's output is not finite; its weights or --dtype may overflow"
# The bytes that Python takes for a token that has arrived, and for each of its alternatives.
_TOKEN_BYTES, _ALTERNATIVE_BYTES = 256, 120
# The request table keeps each token's id until the job ends.
_ID_BYTES = 4
# A stream may run this far ahead of its client, and this much further for each of its sequences.
_AHEAD_BYTES, _SEQUENCE_AHEAD_BYTES = 256 << 10, 16 << 10
# A client that has read nothing for this long may be dropped to make room for others.
_SLOW_SECONDS = 1.0


class Job:
    """The sequences of one HTTP request, and the queue of their tokens that the reply has yet to take.

    Its owner must `close` it, which aborts the sequences that are still running.
    """

    def __init__(self, ids: list[int], jobs: "OpenJobs", on_drop: Callable[["Job"], None]) -> None:
        #: Each sequence's id in the request table. A sequence gets a new id whenever it is held back.
        self.ids = ids
        self.error: ApiError | None = None
        self.is_open = True
        #: Its share of the output buffer: its queue, and what its reply has kept.
        self.held_bytes = 0
        #: When the reply began to wait for the client to read what was written. None if it is not waiting.
        self.writing_since: float | None = None
        #: Whether its sequences have been taken from the workers until the client catches up.
        self.is_held_back = False
        self._jobs, self._on_drop = jobs, on_drop
        self._unfinished = set(range(len(ids)))
        #: Each entry has a sequence's index, its token or scores, and their size in bytes.
        self._queue: deque[tuple[int, Token | Scores, int]] = deque()
        self._queued_bytes, self._max_queued_bytes = 0, _AHEAD_BYTES + _SEQUENCE_AHEAD_BYTES * len(ids)
        self._arrived = asyncio.Event()

    @property
    def is_far_ahead(self) -> bool:
        """Whether so much output is waiting for the client that the job should be held back."""
        return self._queued_bytes > self._max_queued_bytes and self.writing_since is not None

    @property
    def has_slow_client(self) -> bool:
        since = self.writing_since
        return since is not None and (self.is_held_back or time.monotonic() - since > _SLOW_SECONDS)

    def put(self, index: int, item: Token | Scores) -> None:
        """Queues a sequence's next token, or the next scores of its prompt."""
        if isinstance(item, Token):
            size = _TOKEN_BYTES + _ALTERNATIVE_BYTES * len(item.alternatives)
        else:
            size = sum(_TOKEN_BYTES + _ALTERNATIVE_BYTES * len(x.alternatives) for x in item.scores)
        self._queue.append((index, item, size))
        self._queued_bytes += size
        self._arrived.set()
        self.count(size + _ID_BYTES)

    def hold_back(self, new_ids: list[int]) -> None:
        """Notes that its sequences were withdrawn. `tokens` resubmits them once the queue is empty."""
        self.ids, self.is_held_back = new_ids, True

    def fail(self, error: ApiError) -> None:
        """Makes `tokens` raise the error, after it has yielded the tokens that have already arrived."""
        self.error = self.error or error
        self._arrived.set()

    async def tokens(self) -> AsyncIterator[tuple[int, Token | Scores]]:
        """Yields a sequence's index with its next scores or token, until all have finished."""
        while self._unfinished or not self.is_open:
            if not self._queue:
                await self._wait()
                continue
            index, item, size = self._queue.popleft()
            self._queued_bytes -= size
            self.count(-size)
            if index in self._unfinished:
                if isinstance(item, Token) and item.finish == "error":
                    raise ApiError(500, NOT_FINITE)
                yield index, item

    def count(self, size: int) -> None:
        """Counts bytes against the output buffer. If that overflows, this job or another is dropped."""
        if self.is_open:
            output = self._jobs.output
            self.held_bytes += size
            output.held += size
            if output.held > output.limit:
                self._jobs.shed()

    def begin_write(self) -> None:
        self.writing_since = time.monotonic()

    def end_write(self) -> None:
        self.writing_since = None

    def finish(self, index: int, outcome: str = "stop") -> None:
        """Ends one sequence, and aborts it if the worker has not ended it, as after a stop string."""
        self._unfinished.discard(index)
        self._jobs.abort(self.ids[index], outcome)

    def drop(self, error: ApiError) -> None:
        """Ends the job at once, and discards the tokens that have not been sent."""
        self.error = error
        self._arrived.set()
        self.close("error")
        self._on_drop(self)

    def close(self, outcome: str = "abort") -> None:
        # The last go first. Otherwise each would make room for the next, which would then be sent.
        for index in reversed(range(len(self.ids))):
            self.finish(index, outcome)
        self._queue.clear()
        self._jobs.release(self)
        self.held_bytes = self._queued_bytes = 0
        self.is_open = self.is_held_back = False

    async def _wait(self) -> None:
        if self.error is not None:
            # A copy is raised, since a traceback would hold this job and its reply in a cycle.
            raise ApiError(self.error.status, str(self.error), self.error.param, self.error.code)
        if self.is_held_back:
            self.is_held_back = False
            self._jobs.resubmit(self.ids)
        self._arrived.clear()
        await self._arrived.wait()


class OpenJobs:
    """All the open jobs. They share one buffer for their output, and some are dropped if it overflows."""

    def __init__(
        self, output: Buffer, abort: Callable[[int, str], None], resubmit: Callable[[list[int]], None]
    ) -> None:
        """`abort` and `resubmit` are the methods of `RequestTable`."""
        self.output, self.abort, self.resubmit = output, abort, resubmit
        self._open: set[Job] = set()

    def create(self, ids: list[int], on_drop: Callable[[Job], None]) -> Job:
        job = Job(ids, self, on_drop)
        self._open.add(job)
        return job

    def release(self, job: Job) -> None:
        """Forgets a job that is closing, and takes back its share of the buffer."""
        self._open.discard(job)
        self.output.held -= job.held_bytes
        trim_after(job.held_bytes)

    def drop_slowest(self) -> bool:
        """Drops the job whose client has read nothing for longest. Returns False if no client is slow."""
        if not (slow := [job for job in self._open if job.has_slow_client]):
            return False
        slowest = min(slow, key=lambda job: job.writing_since or 0)
        slowest.drop(ApiError(429, "the reply was not being read, and other requests needed its room"))
        return True

    def shed(self) -> None:
        """Drops slow clients' jobs, and then the largest, until the output is within its limit."""
        while self.output.held > self.output.limit:
            largest = max(self._open, key=lambda job: job.held_bytes)
            if largest.held_bytes > self.output.limit:
                largest.drop(self.too_large())
            elif not self.drop_slowest():
                held = format_bytes(self.output.limit)
                largest.drop(ApiError(429, f"the open requests have {held} of output together; retry later"))

    def too_large(self) -> ApiError:
        """Returns the error for a reply that would overflow the buffer by itself."""
        return ApiError(
            400,
            f"the reply would take more than the {format_bytes(self.output.limit)} of --max-output-mib; "
            "ask for fewer choices, tokens or log-probabilities",
            code="output_too_large",
        )
