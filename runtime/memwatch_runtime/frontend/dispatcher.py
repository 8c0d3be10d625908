"""Sends requests to replicas, and acts on what the workers send back."""

import asyncio
import itertools
import time
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import msgspec

from memwatch_runtime.cluster.connections import Connections
from memwatch_runtime.frontend.backlog import Backlog
from memwatch_runtime.frontend.buffers import Buffer
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.images.loader import RequestImage
from memwatch_runtime.frontend.job import NOT_FINITE, Job, Jobs
from memwatch_runtime.frontend.metrics import Metrics, RequestTimer
from memwatch_runtime.frontend.prompts import Input
from memwatch_runtime.frontend.router import Router
from memwatch_runtime.ipc.messages import (
    Abort,
    ControlResult,
    FromWorker,
    NeedPixels,
    OutOfMemory,
    Pixels,
    Ready,
    SamplingParams,
    Scores,
    Status,
    Submit,
    Token,
    Tokens,
)
from memwatch_runtime.settings import Topology

#: Of the prompts that wait in the front end. Each choice counts.
_MAX_WAITING_TOKENS = 1 << 24


@dataclass
class OpenRequest:
    job: Job
    #: Its place among the job's sequences.
    index: int
    leader: int
    given: Input
    sampling: SamplingParams
    #: When it was last known to be making progress.
    moved_at: float = field(default_factory=time.monotonic)
    clock: RequestTimer = field(default_factory=RequestTimer)
    next_index: int = 0
    #: Its tokens so far, and how many of its prompt's have been scored.
    output: "array[int]" = field(default_factory=lambda: array("i"))
    scored: int = 0

    def submission(self, request_id: int) -> Submit:
        """Returns the message that makes a worker go on from where it is."""
        sampling = self.sampling
        if self.scored and (after := sampling.score_prompt_after) is not None:
            sampling = msgspec.structs.replace(sampling, score_prompt_after=after + self.scored)
        return Submit(request_id, self.given.prompt, sampling, self.output.tolist())


class Dispatcher:
    def __init__(
        self,
        connections: Connections,
        topology: Topology,
        ready: list[Ready],
        max_queued: int,
        output: Buffer,
    ) -> None:
        self.connections, self.metrics = connections, Metrics()
        self.leaders = range(0, topology.ranks, topology.tp_size)
        self.open: dict[int, OpenRequest] = {}
        self.jobs = Jobs(output, self.abort, self._resume)
        #: The leaders that have given no finite token since they last failed to, or got new weights.
        self.in_doubt: set[int] = set()
        #: Why no more requests are taken, once that is so.
        self.closed_because: str | None = None
        #: Why none is taken for the time being.
        self.refusal: str | None = None
        self.on_done: Callable[[int, ControlResult], None] = lambda rank, done: None
        self.on_close: Callable[[], None] = lambda: None
        self.on_status: Callable[[int, Status], None] = lambda leader, status: None
        self.on_lost_token: Callable[[int], None] = lambda request_id: None
        #: When each leader's replica last gave a sign of life.
        self.alive_at = dict.fromkeys(self.leaders, time.monotonic())
        self._backlogs = {rank: Backlog(ready[rank].max_total_tokens) for rank in self.leaders}
        self._holding = False
        self._capacity = sum(ready[rank].max_running_requests for rank in self.leaders) + max_queued
        self._router = Router([ready[rank].max_total_tokens for rank in self.leaders])
        self._loads: Counter[int] = Counter()
        #: For each leader, how many steps have given a finite token.
        self._steps: Counter[int] = Counter()
        self._holders: Counter[RequestImage] = Counter()
        self._ids = itertools.count()
        self._preparing: set[asyncio.Task[None]] = set()

    @property
    def at_workers(self) -> dict[int, OpenRequest]:
        """The open requests that have left the backlog."""
        return {i: request for i, request in self.open.items() if i in self._backlogs[request.leader].sent}

    def check_room(self, sequences: int = 1) -> None:
        self._check_serving()
        if sequences > self._capacity:
            raise ApiError(
                400, f"{sequences} choices are more than this server holds at once ({self._capacity})", "n"
            )
        while len(self.open) + sequences > self._capacity:
            if not self.jobs.drop_slowest():
                raise ApiError(
                    429, f"the queue is full, with {len(self.open)} requests running or waiting; retry later"
                )
        if (
            tokens := sum(backlog.waiting_tokens for backlog in self._backlogs.values())
        ) > _MAX_WAITING_TOKENS:
            raise ApiError(429, f"the queue is full, with {tokens:,} tokens of prompts; retry later")

    def submit(self, sequences: Sequence[tuple[Input, SamplingParams]]) -> Job:
        self.check_room(len(sequences))
        job = self.jobs.create([next(self._ids) for _ in sequences])
        for index, (given, sampling) in enumerate(sequences):
            replica = self._router.choose(given.prompt, [self._loads[rank] for rank in self.leaders])
            self._open(OpenRequest(job, index, self.leaders[replica], given, sampling))
        return job

    async def probe(self, given: Input) -> None:
        """Returns once every replica has generated a finite token, for anyone: a busy one is healthy too.

        Raises `ApiError` if a replica has failed at this prompt before that.
        """
        self._check_serving()
        before = self._steps.copy()
        with closing(self.jobs.create([next(self._ids) for _ in self.leaders])) as job:
            for index, leader in enumerate(self.leaders):
                self._open(OpenRequest(job, index, leader, given, SamplingParams(1)))
            while silent := [i for i, rank in enumerate(self.leaders) if self._steps[rank] == before[rank]]:
                if failed := [self.leaders[i] for i in silent if job.ids[i] not in self.open]:
                    self.in_doubt.update(failed)
                    raise ApiError(503, f"rank {failed[0]} cannot generate: {job.error or NOT_FINITE}")
                await asyncio.sleep(0.01)
                self._check_serving()

    def abort(self, request_id: int, outcome: str = "abort") -> None:
        if request_id in self.open:
            if request_id in self._backlogs[leader := self.open[request_id].leader].sent:
                self.connections.send(leader, Abort(request_id))
            self._forget(request_id, outcome)

    def fail(self, request_id: int, error: ApiError) -> None:
        if request_id in self.open:
            self.open[request_id].job.fail(error)
            self.abort(request_id, "error")

    def fail_all(self, error: ApiError) -> None:
        for request_id in reversed(list(self.open)):  # Or each would make room for the next to be sent.
            self.fail(request_id, error)

    def fail_begun(self, error: ApiError) -> None:
        """Ends the requests that have output already, and are waiting to go on."""
        for request_id in [i for i, request in self.open.items() if request.output or request.scored]:
            self.fail(request_id, error)

    def close(self, reason: str) -> None:
        """Ends every open request with an error, and takes no more."""
        self.closed_because = self.closed_because or reason
        self.fail_all(ApiError(503, reason))
        self.on_close()

    def hold(self) -> None:
        """Until `release`, requests are taken but none is sent to a worker."""
        self._holding = True

    def release(self) -> None:
        self._holding = False
        for leader in self.leaders:
            self._send_due(leader)

    def forget_prefixes(self) -> None:
        self._router.forget()

    def deliver(self, rank: int, message: FromWorker) -> None:
        if rank in self.alive_at:
            self.alive_at[rank] = time.monotonic()
        match message:
            case Tokens():
                if any(token.finish != "error" for token in message.tokens):
                    self._steps[rank] += 1
                    self.in_doubt.discard(rank)
                else:
                    self.in_doubt.add(rank)
                for token in message.tokens:
                    self._deliver_token(token)
            case NeedPixels():
                task = asyncio.create_task(self._send_pixels(rank, message.key))
                self._preparing.add(task)
                task.add_done_callback(self._preparing.discard)
            case Status():
                self.on_status(rank, message)
            case Scores() if message.request_id in self.open:
                request = self.open[message.request_id]
                request.scored += len(message.scores)
                self._pass_on(request, message)
            case OutOfMemory():
                reason = f"the server ran out of memory in this request's {message.phase}, even with it alone"
                self.fail(
                    message.request_id,
                    ApiError(503, f"{reason}; /memory has the cause", code="out_of_memory"),
                )
            case ControlResult():
                self.on_done(rank, message)

    def _check_serving(self) -> None:
        if self.closed_because is not None:
            raise ApiError(503, self.closed_because)
        if self.refusal is not None:
            raise ApiError(503, self.refusal, code="paused")

    def _open(self, request: OpenRequest) -> None:
        self.open[request_id := request.job.ids[request.index]] = request
        self._loads[request.leader] += 1
        self._holders.update(request.given.pictures)
        self._enqueue(request_id)

    def _enqueue(self, request_id: int) -> None:
        request = self.open[request_id]
        self._backlogs[request.leader].add(request.submission(request_id))
        self._send_due(request.leader)

    def _hold_back(self, job: Job) -> None:
        """Takes a job's sequences from the workers, so that a slow client holds nothing there.

        Their KV stays in the prefix cache. They get new ids, so that tokens already on their way are ignored.
        """
        job.is_held_back = True
        for index, old in enumerate(job.ids):
            if (request := self.open.pop(old, None)) is not None:
                if old in self._backlogs[request.leader].sent:
                    self.connections.send(request.leader, Abort(old))
                self._backlogs[request.leader].remove(old)
                job.ids[index] = next(self._ids)
                self.open[job.ids[index]] = request
        for leader in self.leaders:
            self._send_due(leader)

    def _resume(self, job: Job) -> None:
        job.is_held_back = False
        for request_id in filter(self.open.__contains__, job.ids):
            self._enqueue(request_id)

    def _send_due(self, leader: int) -> None:
        for submit in () if self._holding else self._backlogs[leader].due():
            self.connections.send(leader, submit)
            self.open[submit.request_id].moved_at = time.monotonic()

    def _deliver_token(self, token: Token) -> None:
        if (request := self.open.get(token.request_id)) is None:
            return
        if token.index != request.next_index:
            self.on_lost_token(token.request_id)
            return
        request.next_index, request.moved_at = token.index + 1, time.monotonic()
        prompt_tokens = len(request.given.prompt.tokens)
        self.metrics.token(request.clock, request.moved_at, prompt_tokens, token.cached_tokens)
        request.output.append(token.token_id)
        if token.finish:
            self._forget(token.request_id, token.finish)
        self._pass_on(request, token)

    def _pass_on(self, request: OpenRequest, item: Token | Scores) -> None:
        job = request.job
        job.put(request.index, item)
        if job.is_far_ahead:
            self._hold_back(job)

    async def _send_pixels(self, leader: int, key: bytes) -> None:
        picture, data = next((picture for picture in self._holders if picture.key == key), None), None
        try:
            data = None if picture is None else await picture.pixels()
        except ApiError as error:
            for request_id in [
                i for i, r in self.open.items() if any(p.key == key for p in r.given.pictures)
            ]:
                self.fail(request_id, error)
        self.connections.send(leader, Pixels(key, data))

    def _forget(self, request_id: int, outcome: str) -> None:
        request = self.open.pop(request_id)
        self.metrics.ended(request.clock, outcome)
        self._loads[request.leader] -= 1
        if request.given.pictures:
            self._holders -= Counter(request.given.pictures)
        self._backlogs[request.leader].remove(request_id)
        self._send_due(request.leader)
