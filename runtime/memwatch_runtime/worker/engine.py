"""One step at a time: schedule, run, sample."""

from memwatch import Recorder
from memwatch_runtime.messages import Abort, Submit, Token
from memwatch_runtime.scheduler import Scheduler
from memwatch_runtime.worker.graphs import DecodeGraphs
from memwatch_runtime.worker.runner import Runner
from memwatch_runtime.worker.sampler import sample


class Engine:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, graphs: DecodeGraphs | None, recorder: Recorder
    ) -> None:
        self.scheduler, self.runner, self.graphs = scheduler, runner, graphs
        self._recorder = recorder

    def handle(self, message: Submit | Abort) -> None:
        if isinstance(message, Submit):
            self.scheduler.submit(message.request_id, message.prompt, message.sampling)
            self._recorder.count("requests")
        elif self.scheduler.abort(message.request_id):
            self._recorder.count("aborted_requests")
            self.scheduler.pool.check(len(self.scheduler.running))

    def step(self) -> list[Token]:
        """The scheduler must not be idle."""
        scheduler = self.scheduler
        evicted_before = scheduler.pool.evicted_bytes
        plan = scheduler.plan()
        if evicted := scheduler.pool.evicted_bytes - evicted_before:
            self._recorder.event("eviction", nbytes=evicted)
        requests = [scheduler.running[piece.request_id] for piece in plan.pieces if piece.samples]
        name = "decode" if plan.is_decode else "prefill"
        with self._recorder.phase(name, "activations", requests=len(plan.pieces), tokens=plan.token_count):
            logits = (
                self.graphs.run(plan) if self.graphs and self.graphs.covers(plan) else self.runner.run(plan)
            )
            choices = dict(zip(requests, sample(logits, requests) if requests else [], strict=True))
        finished = scheduler.commit(
            plan, {request.id: choice.token_id for request, choice in choices.items()}
        )
        return [
            Token(
                request.id,
                choice.token_id or 0,
                finished.get(request.id),
                choice.logprob,
                choice.alternatives,
                request.cached_tokens or 0,
            )
            for request, choice in choices.items()
        ]
