"""Tries the largest steps once, before there is a KV pool, to learn what they need."""

from collections.abc import Callable

from memwatch import Recorder
from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS, pages_for
from memwatch_runtime.budget.shapes import Shapes, graph_sizes
from memwatch_runtime.devices.base import Device
from memwatch_runtime.ipc.messages import CrossAttentionSpan, Prompt, SamplingParams, ScheduledRequest
from memwatch_runtime.scheduler.request import Request
from memwatch_runtime.worker.batches import filler
from memwatch_runtime.worker.model_runner import ModelRunner
from memwatch_runtime.worker.sampler import sample, score

#: A longer step is not tried in full. Its needs are scaled up from this one's.
MOST_TRIED_TOKENS = 8192
_EVERYTHING = SamplingParams(
    1, 1.0, 0.9, 0, 0.1, frequency_penalty=1, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=20
)


def temporaries(name: str, work: Callable[[], None], device: Device, recorder: Recorder) -> int | None:
    """How far above its level at rest `work` takes the device. None if the device keeps no peak."""
    cached = 0

    def work_and_settle() -> None:
        nonlocal cached
        work()
        cached = device.held_bytes()
        device.settle()
        cached -= device.held_bytes()

    owner = "vision/activations" if "encode" in name else "activations"
    peak = recorder.temporaries(name, owner, str(device.torch_device), work_and_settle)
    # A caching allocator takes more from the driver than it hands out.
    return None if peak is None else max(peak, cached)


def small_steps(runner: ModelRunner, shapes: Shapes) -> None:
    """Loads the kernels that requests will need, so that their cost is not taken for growth."""
    groups = len(shapes.config.groups)
    for pieces in (
        [filler(groups, 2 * PAGE_TOKENS)],
        *([filler(groups)] * size for size in graph_sizes(shapes.max_running)),
    ):
        (logits,) = runner.run(pieces, {}, trial=True)
        sample(logits[:2], [Request(-1, Prompt([0]), _EVERYTHING) for _ in pieces[:2]]).choices()


def largest_step(runner: ModelRunner, shapes: Shapes, cross_keys: int, *, at_end_of_context: bool) -> None:
    """A whole chunk beside a full batch, with its prompt scored and every option of sampling."""
    rows, left = shapes.max_running, min(shapes.step_tokens, MOST_TRIED_TOKENS + shapes.max_running)
    context = min(shapes.context, shapes.most_kv_tokens)
    tables, pieces = [[NULL_PAGE] * pages_for(context)] * len(shapes.config.groups), list[ScheduledRequest]()
    for others in reversed(range(rows)):
        length = min(context, left - others)
        start, scored = context - length if at_end_of_context else 0, (0, 0 if pieces else min(rows, length))
        cross_spans = [CrossAttentionSpan(length, True, [([NULL_PAGE] * pages_for(cross_keys), cross_keys)])]
        pieces.append(
            ScheduledRequest(
                -1,
                start,
                [0] * length,
                tables,
                True,
                scored=scored,
                cross_spans=cross_spans * at_end_of_context,
            )
        )
        left -= length
    scoring = True
    for logits in runner.run(pieces, {}, trial=True):
        if scoring:
            score(logits, [0] * len(logits), [20] * len(logits))
        else:  # Equal logits make top-p sort the whole vocabulary.
            sample(logits.zero_(), [Request(-1, Prompt([0]), _EVERYTHING) for _ in pieces])
        scoring = False
