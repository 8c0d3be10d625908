"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from memwatch_kernels.pages import PAGE_TOKENS, pages_for
from memwatch_runtime.ipc.messages import (
    FinishReason,
    ImageRef,
    Prompt,
    SamplingParams,
    ScheduledRequest,
    StepPlan,
    Wait,
    Waiting,
)
from memwatch_runtime.scheduler.encoder_cache import EncoderCacheManager
from memwatch_runtime.scheduler.kv.pool import KvPool
from memwatch_runtime.scheduler.recovery import StepLimits
from memwatch_runtime.scheduler.request import Request

_UNLIMITED = StepLimits()


class Scheduler:
    """First come, first served. The oldest request is never preempted, so one always progresses."""

    def __init__(
        self,
        pool: KvPool,
        images: EncoderCacheManager,
        max_running: int,
        chunk_tokens: int,
        on_preempt: Callable[[int], None] = lambda released_bytes: None,
    ) -> None:
        self.pool, self.images = pool, images
        self.running: dict[int, Request] = {}  # Oldest first.
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self._max_running, self.chunk_tokens, self._on_preempt = max_running, chunk_tokens, on_preempt
        self._max_length = max(group.pages for group in pool.groups) * PAGE_TOKENS
        self._short_of_pages = False
        self._stepped_at = 0.0

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    @property
    def page_states(self) -> list[bytearray]:
        """Of each layer group, and then of any cross-attention."""
        return [x.states for x in (*self.pool.allocators, self.images.cross) if x is not None]

    def submit(
        self, request_id: int, prompt: Prompt, sampling: SamplingParams, output: Sequence[int] = ()
    ) -> None:
        # Such a request would wait at the head of the queue for ever.
        if not prompt.tokens or len(prompt.tokens) + sampling.max_tokens > self._max_length:
            raise ValueError(
                f"request {request_id} is empty, or longer than the pool's {self._max_length} tokens"
            )
        request = Request(request_id, prompt, sampling)
        for token in output:
            request.append(token)
        if not all(map(self.images.could_hold, [request.attended, *([image] for image in prompt.images)])):
            raise ValueError(f"request {request_id} needs more than the vision cache at once")
        self.waiting[request_id] = request

    def abort(self, request_id: int) -> bool:
        """Returns whether the request was still here: it may have finished while the abort was on its way."""
        if request_id in self.running:
            self._release(self.running[request_id])
            return True
        self._short_of_pages = False  # Those behind it may fit.
        return self.waiting.pop(request_id, None) is not None

    def plan(self, limits: StepLimits = _UNLIMITED) -> tuple[StepPlan, list[bytes]]:
        """Every decode, a chunk of prompt tokens and a piece of an image; and the pixels to ask for.

        A plan with nothing to compute means that nothing can move until the next message.
        """
        pieces: list[ScheduledRequest] = []
        budget = whole = limits.tokens or self.chunk_tokens
        running_before = len(self.running)
        if limits.relieve:
            self.pool.flush()
        for request in [r for r in self.running.values() if limits.only is None or r.id in limits.only]:
            count = self._computable(request, 1 if request.pending == 1 else budget, budget == whole)
            if count and self._make_room(request, count):
                pieces.append(self._piece(request, count))
                budget -= min(budget, count) if request.pending > 1 else 0
        self._short_of_pages = len(self.running) < running_before
        if self.waiting and not self._short_of_pages and limits.only is None:
            self._admit(budget, whole, pieces)
        needed = [
            x for request in self.running.values() for x in request.attended or request.images_ahead()[:1]
        ]
        work = self.images.plan(needed, (part.key for piece in pieces for part in piece.embeddings), limits)
        return StepPlan(pieces, work.forget, work.encode, limits.relieve), work.fetch

    def plan_ahead(self, current: StepPlan) -> StepPlan | None:
        """The decode after `current`, which is not yet committed. None unless it is sure to be a plain one.

        A request that `current` stops is then computed once too often, and that token is dropped.
        """
        requests = [self.running[x.request_id] for x in current.requests if x.request_id in self.running]
        going_on = [x for x in requests if x.output_length + 1 < x.sampling.max_tokens]
        is_full = len(going_on) == (len(current.requests) if self._short_of_pages else self._max_running)
        if (
            not going_on
            or len(requests) < len(self.running)
            or (self.waiting and not is_full)
            or any(request.sampling.reads_history for request in going_on)
            or not all(self.pool.extend(request.id, len(request.tokens) + 1) for request in going_on)
        ):
            return None
        cross = self.images.cross.tables if self.images.cross else {}
        return StepPlan([x.piece_ahead(self.pool.tables(x.id), cross) for x in going_on], ahead=True)

    def commit(self, plan: StepPlan, sampled: Mapping[int, int | None]) -> dict[int, FinishReason]:
        """Takes in a step's tokens, None where sampling failed. Returns the requests that finished."""
        finished: dict[int, FinishReason] = {}
        self._stepped_at = time.monotonic()
        for piece in plan.requests:
            if (request := self.running.get(piece.request_id)) is None:
                continue  # It ended while the step was on the device.
            request.moved_at = self._stepped_at
            token = sampled[request.id] if piece.samples else None
            if piece.samples and token is None:
                finished[request.id] = "error"  # And its KV is suspect, so it is not shared.
            else:
                request.computed += len(piece.tokens)
                self.pool.commit(request.id, request.keys, request.computed)
            if token is not None:
                request.append(token)
                if token in request.sampling.stop_token_ids:
                    finished[request.id] = "stop"
                elif request.output_length >= request.sampling.max_tokens:
                    finished[request.id] = "length"
            if request.id in finished:
                self._release(request)
        self.pool.check(len(self.running))
        return finished

    def status(self) -> dict[int, Waiting]:
        """What each request waits for. One behind others counts as moving while steps are taken."""
        now, status = time.monotonic(), {}
        for request in self.running.values():
            wait: Wait = "its turn"
            moved_at = max(request.moved_at, self._stepped_at)
            if not self._computable(request, 1, True) and (image := self._unready(request)):
                wait = self.images.awaited(image.key)
                if wait == "pixels":
                    moved_at = max(request.moved_at, self.images.asked_at(image.key))
            status[request.id] = Waiting(wait, now - moved_at)
        for request in self.waiting.values():
            moved_at = max(request.moved_at, self._stepped_at)
            status[request.id] = Waiting("pages" if self._short_of_pages else "its turn", now - moved_at)
        return status

    def _release(self, request: Request) -> int:
        """The one way out of the batch, for finish, failure, abort and preemption alike."""
        del self.running[request.id]
        request.computed = 0
        return self.pool.close(request.id)

    def _piece(self, request: Request, count: int) -> ScheduledRequest:
        cross = self.images.cross
        return request.piece(count, self.pool.tables(request.id), cross.tables if cross else {})

    def _unready(self, request: Request) -> ImageRef | None:
        return next((x for x in request.images_ahead() if not self.images.is_ready(x.key)), None)

    def _computable(self, request: Request, limit: int, is_first: bool) -> int:
        """Up to `limit` tokens, stopping short of an image that is not yet encoded, or that must not be cut.

        The first prompt of a step may pass the limit, to take such an image whole.
        """
        start = request.computed
        end = start + min(request.pending, limit)
        if not request.prompt.images:
            return end - start
        for image in request.images_ahead():
            if image.together and image.slots[0] < end <= image.slots[-1]:
                end = (
                    image.slots[-1] + 1
                    if is_first and image.slots[0] <= start
                    else max(start, image.slots[0])
                )
        if unready := self._unready(request):
            end = start if unready.keys else min(end, unready.slots[bisect_left(unready.slots, start)])
        return end - start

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

    def _admit(self, budget: int, whole: int, pieces: list[ScheduledRequest]) -> None:
        prefilling = [request for request in self.running.values() if request.pending > 1]
        promised = sum(map(self._pages_to_come, prefilling))
        being_filled = {self.pool.next_page(request.id, request.keys) for request in prefilling}
        attended = {x.key: x for request in self.running.values() for x in request.attended}
        for request in list(islice(self.waiting.values(), self._max_running)):
            if not budget or len(self.running) >= self._max_running:
                return
            prefix = self.pool.match(request.keys, request.cacheable)
            start, page = len(prefix) * PAGE_TOKENS, self.pool.page_after(prefix, request.keys)
            if start + PAGE_TOKENS <= request.cacheable and page in being_filled:
                continue  # It can share that page in a step or two.
            chunk = max([self.chunk_tokens, *(x.rows for x in request.prompt.images if x.together)])
            attended |= {image.key: image for image in request.attended}
            if not self.pool.has_room(prefix, len(request.tokens), chunk, promised) or (
                request.attended and not self.images.could_hold(attended.values())
            ):
                self._short_of_pages = True
                return
            self.running[request.id] = self.waiting.pop(request.id)
            self.pool.open(request.id, prefix)
            request.computed, request.moved_at = start, time.monotonic()
            if request.cached_tokens is None:
                request.cached_tokens = start
            if count := self._computable(request, budget, budget == whole):
                self.pool.extend(request.id, start + count)
                pieces.append(self._piece(request, count))
                budget -= min(budget, count)
            promised += self._pages_to_come(request)
            being_filled.add(page)

    def _pages_to_come(self, request: Request) -> int:
        return pages_for(len(request.tokens)) - self.pool.span(request.id)
