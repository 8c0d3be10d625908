"""Carries out a step plan. Every rank of a replica does exactly the same, and all agree on how it went."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from memwatch import MemwatchError, Recorder
from memwatch.analysis.oom import is_out_of_memory, is_refused_allocation
from memwatch_models.sharding import Exchange
from memwatch_runtime.devices.base import Device
from memwatch_runtime.ipc.messages import EncoderStep, StepPlan
from memwatch_runtime.worker.activity import Activity, StrandedError
from memwatch_runtime.worker.admission import StepAdmission
from memwatch_runtime.worker.graphs import DecodeGraphs
from memwatch_runtime.worker.model_runner import ModelRunner
from memwatch_runtime.worker.tp_group import TPGroup
from memwatch_runtime.worker.vision import VisionEncoder

Use = Callable[[Tensor], None]


class Executor:
    def __init__(
        self,
        runner: ModelRunner,
        graphs: DecodeGraphs | None,
        vision: VisionEncoder | None,
        admission: StepAdmission,
        device: Device,
        group: TPGroup,
        recorder: Recorder,
        activity: Activity,
    ) -> None:
        self.runner, self.graphs, self.vision = runner, graphs, vision
        self._admission, self._device, self._group = admission, device, group
        self._recorder, self._activity = recorder, activity

    def execute(
        self, plan: StepPlan, use: Use = lambda logits: None, tokens: Tensor | None = None
    ) -> str | None:
        """Passes `use` the logits, in `ModelRunner.run`'s order. `tokens` are those of an overlapped plan.

        Returns the phase in which any rank ran out of memory. That phase, and any after it, came to nothing.
        """
        try:
            if self.vision is not None:
                self.vision.forget(plan.forget)
            if plan.relieve:
                self._admission.relieve()
            if (
                self.vision is not None
                and plan.encode is not None
                and not self._encode(self.vision, plan.encode)
            ):
                return "encode"
            name = "decode" if plan.is_decode else "prefill"
            return name if plan.requests and not self._compute(name, plan, use, tokens) else None
        finally:
            self._activity.doing = "scheduling"

    def _encode(self, vision: VisionEncoder, work: EncoderStep) -> bool:
        self._activity.begin("the encoder")
        admit, exchanges = partial(self._admission.admit_encoding, work), partial(vision.exchanges, work)
        shape = {"pieces": work.count}
        if done := self._together(
            "encode", "vision/activations", shape, admit, partial(vision.encode, work), exchanges
        ):
            vision.encoded(work)
        return done

    def _compute(self, name: str, plan: StepPlan, use: Use, tokens: Tensor | None) -> bool:
        self._activity.begin(name)
        shape = {"requests": len(plan.requests), "tokens": plan.token_count}
        admit = partial(self._admission.admit_step, plan)
        if self.graphs is not None and self.graphs.covers(plan):
            # A graph allocates nothing, so only the leader's sampling can fail, and no rank waits for that.
            return self._attempt(
                name,
                "activations",
                shape,
                lambda: None,
                partial(self._replay, self.graphs, plan, use, tokens),
            )

        def run() -> None:
            for logits in self.runner.run(plan.requests, self.vision.embeddings if self.vision else {}):
                use(logits)

        return self._together(
            name, "activations", shape, admit, run, partial(self.runner.exchanges, plan.requests)
        )

    def _replay(self, graphs: DecodeGraphs, plan: StepPlan, use: Use, tokens: Tensor | None) -> None:
        try:
            if plan.ahead and tokens is None:
                tokens = self.runner.logits.new_zeros(len(plan.requests), dtype=torch.int64)
            logits = graphs.run(plan, None if tokens is None else self._group.all_reduce(tokens))
        except Exception as error:
            if self._group.size > 1 and is_out_of_memory(error):
                raise StrandedError(str(error)) from error
            raise
        use(logits)

    def _together(
        self,
        name: str,
        owner: str,
        shape: dict[str, int],
        admit: Callable[[], None],
        work: Callable[[], None],
        exchanges: Callable[[], list[Exchange]],
    ) -> bool:
        """A rank that fails still takes part in the step's remaining collectives, so that none is left
        in one.
        """
        entered = self._activity.collectives
        done = self._attempt(name, owner, shape, admit, work)
        if self._group.size == 1:
            return done
        if not done:
            self._group.stand_in(exchanges()[self._activity.collectives - entered :])
        return bool(self._group.least(done))

    def _attempt(
        self,
        name: str,
        owner: str,
        shape: dict[str, int],
        admit: Callable[[], None],
        work: Callable[[], None],
    ) -> bool:
        def guarded(step: Callable[[], None]) -> bool:
            try:
                step()
            except Exception as error:
                self._record_or_raise(error, name, shape)
                return False
            return True

        done = guarded(admit)
        if done:
            phase = self._recorder.repeating_phase if name == "decode" else self._recorder.phase
            with phase(name, owner, **shape):
                done = guarded(work)
        if not done:
            self._device.settle()
        return done

    def _record_or_raise(self, error: Exception, name: str, shape: dict[str, int]) -> None:
        if not is_out_of_memory(error) and not isinstance(error, StrandedError):
            raise error
        finding = self._recorder.out_of_memory(error, name, remedies=None, **shape)
        if isinstance(error, StrandedError) or not is_refused_allocation(error):
            unsafe = "It happened inside a collective or a library, where going on is not safe."
            raise MemwatchError(f"{finding.message} {unsafe} {finding.remedy}") from error
