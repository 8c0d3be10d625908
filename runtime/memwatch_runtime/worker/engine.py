"""A replica's leader, which schedules and samples, and its followers, which do as it says."""

from collections import deque
from collections.abc import Callable

import msgspec
import numpy as np
from torch import Tensor

from memwatch import Recorder
from memwatch_runtime.messages import (
    Abort,
    AskStatus,
    Flush,
    Flushed,
    FromWorker,
    NeedPixels,
    Order,
    Pixels,
    Status,
    StepPlan,
    Submit,
    Token,
    Tokens,
    ToWorker,
)
from memwatch_runtime.scheduler import Scheduler
from memwatch_runtime.worker.executor import Executor
from memwatch_runtime.worker.group import Group
from memwatch_runtime.worker.sampler import Choice, sample, score

Send = Callable[[FromWorker], None]


class Leader:
    def __init__(
        self, scheduler: Scheduler, executor: Executor, group: Group, recorder: Recorder, send: Send
    ) -> None:
        self.scheduler, self.executor = scheduler, executor
        self._group, self._recorder, self._send = group, recorder, send
        self._states = [np.frombuffer(allocator.states, np.uint8) for allocator in scheduler.pool.allocators]
        self._states_told = [states.copy() for states in self._states]

    def handle(self, message: ToWorker) -> None:
        scheduler, vision = self.scheduler, self.executor.vision
        match message:
            case Submit():
                scheduler.submit(message.request_id, message.prompt, message.sampling)
                self._recorder.count("requests")
            case Abort():
                self._recorder.count("aborted_requests", scheduler.abort(message.request_id))
                scheduler.pool.check(len(scheduler.running))
            case Pixels() if vision is not None:
                if message.data is None:
                    scheduler.images.withdraw(message.key)
                elif scheduler.images.arrived(message.key):
                    vision.receive(message.key, message.data)
            case AskStatus():
                self._send(Status(scheduler.status()))
            case Flush():
                if scheduler.idle:
                    scheduler.pool.flush()
                    self._run(StepPlan([], scheduler.images.clear()), flush=message.call)
                    self._recorder.event("flush")
                self._send(Flushed(message.call, scheduler.idle))
            case _:
                raise TypeError(f"a serving worker cannot take {type(message).__name__}")

    def step(self) -> bool:
        """Returns False if nothing could be computed, and so nothing will until the next message."""
        scheduler = self.scheduler
        evicted_before = scheduler.pool.evicted_bytes
        plan, wanted = scheduler.plan()
        for key in wanted:
            self._send(NeedPixels(key))
        if evicted := scheduler.pool.evicted_bytes - evicted_before:
            self._recorder.event("eviction", nbytes=evicted)
        requests = [scheduler.running[piece.request_id] for piece in plan.pieces if piece.samples]
        choices = self._run(plan)
        if not plan.pieces and plan.encode is None:
            return False
        finished = scheduler.commit(plan, {r.id: c.token_id for r, c in zip(requests, choices, strict=True)})
        tokens = []
        for request, (token, logprob, alternatives) in zip(requests, choices, strict=True):
            index = request.output_length - (token is not None)
            extras = (index, request.cached_tokens or 0, request.prompt_scores if index == 0 else [])
            tokens.append(
                Token(request.id, token or 0, finished.get(request.id), logprob, alternatives, *extras)
            )
        if tokens:
            self._send(Tokens(tokens))
        return True

    def _run(self, plan: StepPlan, flush: int | None = None) -> list[Choice]:
        running, choices = self.scheduler.running, list[Choice]()
        unscored = deque(
            (running[piece.request_id], piece.start + offset + 1)
            for piece in plan.pieces
            for offset in range(*piece.scored)
        )

        def use(logits: Tensor) -> None:
            if not unscored:
                choices.extend(
                    sample(logits, [running[piece.request_id] for piece in plan.pieces if piece.samples])
                )
                return
            rows = [unscored.popleft() for _ in logits]
            targets = [request.tokens[index] for request, index in rows]
            scores = score(logits, targets, [request.sampling.logprobs or 0 for request, _ in rows])
            for (request, _), scored in zip(rows, scores, strict=True):
                request.prompt_scores.append(scored)

        if self._group.size > 1:
            self._tell_followers(plan, flush)
        self.executor.execute(plan, use)
        return choices

    def _tell_followers(self, plan: StepPlan, flush: int | None) -> None:
        changes = []
        for states, told in zip(self._states, self._states_told, strict=True):
            pages = np.flatnonzero(states != told)
            told[pages] = states[pages]
            changes.append((pages.tolist(), states[pages].tobytes()))
        order = Order(plan, changes, flush)
        if order != Order(StepPlan([]), [([], b"")] * len(changes)):
            self._group.send(msgspec.msgpack.encode(order))


def follow(
    executor: Executor, page_states: list[bytearray], group: Group, recorder: Recorder, send: Send
) -> None:
    """Ends only with an exception."""
    decode = msgspec.msgpack.Decoder(Order).decode
    while True:
        order = decode(group.receive())
        for states, (pages, values) in zip(page_states, order.page_changes, strict=True):
            for page, state in zip(pages, values, strict=True):
                states[page] = state
        executor.execute(order.plan)
        if order.flush is not None:
            recorder.event("flush")
            send(Flushed(order.flush, True))
