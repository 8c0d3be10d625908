"""Carries out a step plan. Every rank of a replica does exactly the same."""

from collections.abc import Callable

from torch import Tensor

from memwatch import Recorder
from memwatch_runtime.messages import StepPlan
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.graphs import DecodeGraphs
from memwatch_runtime.worker.runner import Runner
from memwatch_runtime.worker.vision import Vision


class Executor:
    def __init__(
        self,
        runner: Runner,
        graphs: DecodeGraphs | None,
        vision: Vision | None,
        recorder: Recorder,
        activity: Activity,
    ) -> None:
        self.runner, self.graphs, self.vision = runner, graphs, vision
        self._recorder, self._activity = recorder, activity

    def execute(self, plan: StepPlan, use: Callable[[Tensor], None] = lambda logits: None) -> None:
        """Hands `use` the logits, in the order of `Runner.run`."""
        if self.vision is not None:
            self.vision.forget(plan.forget)
            if plan.encode is not None:
                self._activity.begin("the encoder")
                with self._recorder.phase("encode", "vision/activations", pieces=plan.encode.count):
                    self.vision.encode(plan.encode)
        if plan.pieces:
            name = "decode" if plan.is_decode else "prefill"
            self._activity.begin(name)
            with self._recorder.phase(
                name, "activations", requests=len(plan.pieces), tokens=plan.token_count
            ):
                if self.graphs is not None and self.graphs.covers(plan):
                    use(self.graphs.run(plan))
                else:
                    for logits in self.runner.run(plan.pieces, self.vision.embeddings if self.vision else {}):
                        use(logits)
        self._activity.doing = "scheduling"
