"""A replica's leader, which schedules and samples, and its followers, which do as it says."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np
from torch import Tensor

from memwatch import Recorder
from memwatch_kernels.transfers import upload
from memwatch_runtime.ipc.messages import (
    Abort,
    AskStatus,
    Control,
    Flush,
    FromWorker,
    NeedPixels,
    OutOfMemory,
    Pause,
    Pixels,
    Resume,
    Scored,
    Scores,
    Status,
    StepBroadcast,
    StepPlan,
    Submit,
    Token,
    Tokens,
    ToWorker,
    Update,
)
from memwatch_runtime.scheduler.recovery import OomRecovery
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.sampler import Choice, Sampled, sample, score
from memwatch_runtime.worker.startup import Rank
from memwatch_runtime.worker.tp_group import TPGroup

Send = Callable[[FromWorker], None]


@dataclass
class _Results:
    """Kept apart from the requests until every rank is known to have finished the step."""

    plan: StepPlan
    sampled: Sampled | None = None
    choices: list[Choice] | None = None
    scores: defaultdict[int, list[Scored]] = field(default_factory=lambda: defaultdict(list))

    def wait(self) -> list[Choice]:
        if self.choices is None:
            self.choices = self.sampled.choices() if self.sampled else []
        return self.choices


class Leader:
    def __init__(
        self, rank: Rank, group: TPGroup, recorder: Recorder, activity: Activity, send: Send
    ) -> None:
        self.scheduler, self.executor, self._rank = rank.scheduler, rank.executor, rank
        self._group, self._recorder, self._activity, self._send = group, recorder, activity, send
        self._recovery = OomRecovery(self.scheduler.chunk_tokens, self.scheduler.images.tiles_per_step)
        #: A decode that the device may still be computing. The next is planned and queued meanwhile.
        self._in_flight: _Results | None = None
        #: Since the followers were last told.
        self._served = 0
        self._states = [np.frombuffer(states, np.uint8) for states in self.scheduler.page_states]
        self._states_told = [states.copy() for states in self._states]

    def handle(self, message: ToWorker) -> None:
        scheduler, vision = self.scheduler, self.executor.vision
        match message:
            case Submit():
                scheduler.submit(message.request_id, message.prompt, message.sampling, message.output)
                self._recorder.count("requests")
                self._recorder.count("served")
                self._served += 1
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
            case Flush() | Pause() | Resume() | Update():
                self._control(message)
            case _:
                raise TypeError(f"a serving worker cannot take {type(message).__name__}")

    def step(self) -> bool:
        """Returns False if nothing could be computed, and so nothing will until the next message."""
        evicted_before = self.scheduler.pool.evicted_bytes
        moved = self._step() if self._in_flight is None else self._step_ahead(self._in_flight)
        if evicted := self.scheduler.pool.evicted_bytes - evicted_before:
            self._recorder.event("eviction", nbytes=evicted)
        return moved

    def _step(self) -> bool:
        searching, graphs = self._recovery.is_searching, self.executor.graphs
        plan, wanted = self.scheduler.plan(self._recovery.limits())
        for key in wanted:
            self._send(NeedPixels(key))
        results = _Results(plan)
        overlaps = self._rank.overlaps and not searching and graphs is not None and graphs.covers(plan)
        self._tell_followers(plan)
        if phase := self.executor.execute(plan, self._collector(results, None if overlaps else results)):
            self._recover(plan, phase)
            return True
        self._recovery.passed(plan)
        if not plan.requests and plan.encode is None:
            return searching
        if overlaps and results.sampled:
            self._in_flight = results
        else:
            self._commit(results)
        return True

    def _step_ahead(self, current: _Results) -> bool:
        self._in_flight = None
        if current.sampled and (plan := self.scheduler.plan_ahead(current.plan)):
            tokens, rows = (
                current.sampled.tokens,
                {x.request_id: i for i, x in enumerate(current.plan.requests)},
            )
            if len(plan.requests) < len(rows):
                tokens = tokens[upload([rows[piece.request_id] for piece in plan.requests], tokens.device)]
            results = _Results(plan)
            self._tell_followers(plan)
            # If it runs out of memory, an ordinary step computes the same again, and recovers.
            if self.executor.execute(plan, self._collector(results, current), tokens) is None:
                self._recovery.passed(plan)
                self._in_flight = results
        self._commit(current)
        return True

    def _collector(self, results: _Results, awaited: _Results | None) -> Callable[[Tensor], None]:
        """It waits for `awaited` too, so that the device's time is counted in the step's."""
        plan, running = results.plan, self.scheduler.running
        unscored = deque(
            (running[piece.request_id], piece.start + offset + 1)
            for piece in plan.requests
            for offset in range(*piece.scored)
        )

        def use(logits: Tensor) -> None:
            if not unscored:
                requests = [running[piece.request_id] for piece in plan.requests if piece.samples]
                results.sampled = sample(logits, requests, plan.ahead)
                if awaited:
                    awaited.wait()
                return
            rows = [unscored.popleft() for _ in logits]
            targets = [request.tokens[index] for request, index in rows]
            scores = score(logits, targets, [request.sampling.logprobs or 0 for request, _ in rows])
            for (request, _), scored in zip(rows, scores, strict=True):
                results.scores[request.id].append(scored)

        return use

    def _commit(self, results: _Results) -> None:
        plan, running = results.plan, self.scheduler.running
        for request_id, scores in results.scores.items():
            running[request_id].scored += len(scores)
            self._send(Scores(request_id, scores))
        ids = (piece.request_id for piece in plan.requests if piece.samples)
        chosen = {running[x]: choice for x, choice in zip(ids, results.wait(), strict=True) if x in running}
        finished = self.scheduler.commit(plan, {x.id: choice.token_id for x, choice in chosen.items()})
        tokens = []
        for request, (token, logprob, alternatives) in chosen.items():
            place = (request.output_length - (token is not None), request.cached_tokens or 0)
            tokens.append(
                Token(request.id, token or 0, finished.get(request.id), logprob, alternatives, *place)
            )
        if tokens:
            self._send(Tokens(tokens))

    def _recover(self, plan: StepPlan, phase: str) -> None:
        scheduler, guilty = self.scheduler, []
        if phase == "encode" and plan.encode is not None:
            scheduler.images.rewind(plan.encode)
            if self._recovery.failed_to_encode(plan.encode):
                key = plan.encode.image.key
                guilty = [
                    r.id for r in scheduler.running.values() if any(x.key == key for x in r.images_ahead())
                ]
        elif (request_id := self._recovery.failed(plan)) is not None:
            guilty = [request_id]
        for request_id in guilty:
            scheduler.abort(request_id)
            self._recorder.event("request_failed", f"out of memory in {phase}")
            self._send(OutOfMemory(request_id, phase))
        if not guilty:
            self._recorder.event("retry", f"out of memory in {phase}")
        scheduler.pool.check(len(scheduler.running))

    def _control(self, control: Control) -> None:
        scheduler, plan = self.scheduler, StepPlan([])
        if not scheduler.idle:
            raise RuntimeError(f"{type(control).__name__} came while requests were open")
        if self._in_flight is not None:
            self._step_ahead(self._in_flight)
        if control.empties_caches:
            scheduler.pool.flush()
            plan = StepPlan([], scheduler.images.clear())
        self._tell_followers(plan, control)
        self.executor.execute(plan)
        _carry_out(control, self._rank, self._group, self._activity, self._send)

    def _tell_followers(self, plan: StepPlan, control: Control | None = None) -> None:
        if self._group.size == 1:
            return
        changes = []
        for states, told in zip(self._states, self._states_told, strict=True):
            pages = np.flatnonzero(states != told)
            told[pages] = states[pages]
            changes.append((pages.tolist(), states[pages].tobytes()))
        order = StepBroadcast(plan, changes, self._served, control)
        self._served = 0
        if order != StepBroadcast(StepPlan([]), [([], b"")] * len(changes)):
            self._group.send(msgspec.msgpack.encode(order))


def follow(rank: Rank, group: TPGroup, recorder: Recorder, activity: Activity, send: Send) -> None:
    """Ends only with an exception."""
    decode = msgspec.msgpack.Decoder(StepBroadcast).decode
    while True:
        order = decode(group.receive())
        for states, (pages, values) in zip(rank.scheduler.page_states, order.page_changes, strict=True):
            for page, state in zip(pages, values, strict=True):
                states[page] = state
        if order.served:
            recorder.count("served", order.served)
        rank.executor.execute(order.plan)
        if order.control is not None:
            _carry_out(order.control, rank, group, activity, send)


def _carry_out(control: Control, rank: Rank, group: TPGroup, activity: Activity, send: Send) -> None:
    activity.begin(f"the {type(control).__name__.lower()}")
    send(rank.control_handler.carry_out(control))
    group.least(0)  # If a follower sticks, its leader waits here, which is what the watchdog sees.
    activity.doing = "scheduling"
