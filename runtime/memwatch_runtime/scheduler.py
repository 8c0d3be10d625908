"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from memwatch_kernels.pages import PAGE_TOKENS
from memwatch_runtime.kv.pool import KvPool
from memwatch_runtime.messages import FinishReason, Piece, Sampling, StepPlan


@dataclass(eq=False, slots=True)
class Request:
    id: int
    #: The prompt, then the output so far.
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    #: How many leading tokens have their KV in the pool.
    computed: int = 0
    #: How many the prefix cache supplied when the request was first admitted.
    cached_tokens: int | None = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length


class Scheduler:
    """First come, first served. The oldest request is never preempted, so one always progresses."""

    def __init__(
        self,
        pool: KvPool,
        max_running: int,
        chunk_tokens: int,
        on_preempt: Callable[[int], None] = lambda released_bytes: None,
    ) -> None:
        self.pool = pool
        self.running: dict[int, Request] = {}  # Oldest first.
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self._max_running, self._chunk_tokens, self._on_preempt = max_running, chunk_tokens, on_preempt
        self._max_length = min(group.pages for group in pool.groups) * PAGE_TOKENS

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def submit(self, request_id: int, prompt: list[int], sampling: Sampling) -> None:
        # Such a request would wait at the head of the queue for ever.
        if not prompt or len(prompt) + sampling.max_tokens > self._max_length:
            raise ValueError(
                f"request {request_id} is empty, or longer than the pool's {self._max_length} tokens"
            )
        self.waiting[request_id] = Request(request_id, list(prompt), len(prompt), sampling)

    def abort(self, request_id: int) -> bool:
        """Returns whether the request was still here: it may have finished while the abort was on its way."""
        if request_id in self.running:
            self._release(self.running[request_id])
            return True
        return self.waiting.pop(request_id, None) is not None

    def plan(self) -> StepPlan:
        """Every decode, and up to a chunk of prompt tokens. Not empty unless the scheduler is idle."""
        pieces: list[Piece] = []
        budget, running_before = self._chunk_tokens, len(self.running)
        for request in list(self.running.values()):
            count = 1 if request.pending == 1 else min(request.pending, budget)
            if count and self._make_room(request, count):
                pieces.append(self._piece(request, count))
                budget -= count if request.pending > 1 else 0
        preempted = len(self.running) < running_before
        while self.waiting and budget and len(self.running) < self._max_running and not preempted:
            piece = self._admit(next(iter(self.waiting.values())), budget, pieces)
            if piece is None:
                break
            pieces.append(piece)
            budget -= len(piece.tokens)
        return StepPlan(pieces)

    def commit(self, plan: StepPlan, sampled: Mapping[int, int | None]) -> dict[int, FinishReason]:
        """Takes in a step's tokens, None where sampling failed. Returns the requests that finished."""
        finished: dict[int, FinishReason] = {}
        for piece in plan.pieces:
            request = self.running[piece.request_id]
            token = sampled[request.id] if piece.samples else None
            if piece.samples and token is None:
                finished[request.id] = "error"  # And its KV is suspect, so it is not shared.
            else:
                request.computed += len(piece.tokens)
                self.pool.commit(request.id, request.tokens, request.computed)
            if token is not None:
                request.tokens.append(token)
                if token in request.sampling.stop_token_ids:
                    finished[request.id] = "stop"
                elif request.output_length >= request.sampling.max_tokens:
                    finished[request.id] = "length"
            if request.id in finished:
                self._release(request)
        self.pool.check(len(self.running))
        return finished

    def _release(self, request: Request) -> int:
        """The one way out of the batch, for finish, failure, abort and preemption alike."""
        del self.running[request.id]
        request.computed = 0
        return self.pool.close(request.id)

    def _make_room(self, request: Request, count: int) -> bool:
        """Preempts the youngest requests until this one fits, or is itself preempted."""
        while request.id in self.running:
            if self.pool.extend(request.id, request.computed + count):
                return True
            youngest = next(reversed(self.running.values()))
            self._on_preempt(self._release(youngest))
            self.waiting[youngest.id] = youngest
            self.waiting.move_to_end(youngest.id, last=False)
        return False

    def _admit(self, request: Request, budget: int, pieces: list[Piece]) -> Piece | None:
        prefix = self.pool.match(request.tokens)
        start = len(prefix) * PAGE_TOKENS
        if self._is_being_computed(request, start, pieces):
            return None
        if not self.pool.has_room(prefix, len(request.tokens), self._chunk_tokens):
            return None
        self.running[request.id] = self.waiting.pop(request.id)
        self.pool.open(request.id, prefix)
        request.computed = start
        if request.cached_tokens is None:
            request.cached_tokens = start
        count = min(request.pending, budget)
        self.pool.extend(request.id, start + count)
        return self._piece(request, count)

    def _is_being_computed(self, request: Request, start: int, pieces: list[Piece]) -> bool:
        """Whether this step fills the request's next page for another, so that it can share it after."""
        end = start + PAGE_TOKENS
        return end < len(request.tokens) and any(
            piece.start < end <= piece.start + len(piece.tokens)
            and self.running[piece.request_id].tokens[:end] == request.tokens[:end]
            for piece in pieces
        )

    def _piece(self, request: Request, count: int) -> Piece:
        tokens = request.tokens[request.computed : request.computed + count]
        return Piece(
            request.id, request.computed, tokens, self.pool.tables(request.id), count == request.pending
        )
