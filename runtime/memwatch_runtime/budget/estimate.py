"""What a rank will need, from the model's config alone."""

import torch

from memwatch.units import MIB
from memwatch_kernels.ops import TorchOps
from memwatch_models.decoder import Decoder
from memwatch_models.layers import LayerContext
from memwatch_models.loader import SizeCounter
from memwatch_models.vision.base import Bounds, VisionFamily
from memwatch_models.vision.tower import load_tower
from memwatch_models.weights import RandomWeights, Source
from memwatch_runtime.budget.layout import MemoryNeeds
from memwatch_runtime.budget.shapes import BROADCAST_BYTES, Shapes, graph_sizes

# On the CPU, as measured with the CPU build of torch: the
# interpreter and libraries; transformers' towers; gloo.
_HOST_BASELINE, _HOST_VISION, _GLOO = 264 * MIB, 140 * MIB, MIB
# On CUDA, usual figures that memwatch has not measured: context and kernels; NCCL; FlashInfer; one graph.
_CUDA_BASELINE, _NCCL, _WORKSPACE, _GRAPH = 800 * MIB, 1024 * MIB, 160 * MIB, 16 * MIB
# Sampling holds about this many float32 copies of the logits at once.
_SAMPLING_COPIES = 7


def with_slack(measured: int) -> int:
    """An allocator does not pack every batch as tightly as the one that was measured."""
    return measured * 5 // 4 + 2 * MIB


def pixel_bytes(bounds: Bounds) -> int:
    """A leader holds two images' pixels, and one more copy while they arrive."""
    return 3 * bounds.image_bytes


def estimate(shapes: Shapes, family: VisionFamily | None, source: Source | None = None) -> MemoryNeeds:
    """With no `source`, weights are taken to be stored in the type that the config names."""
    config, dtypes, host = shapes.config, shapes.dtypes, shapes.defaults.is_host
    source = source or RandomWeights(getattr(torch, config.dtype))

    def size_of(tally: SizeCounter) -> int:
        return sum(size + -size % shapes.defaults.alignment for size in tally.sizes)

    Decoder(
        LayerContext(config, shapes.shard, TorchOps(), decoder := SizeCounter(source, dtypes.weights)),
        dtypes.compute,
    )
    exact = {"weights": size_of(decoder), "logits": shapes.max_running * config.vocab_size * 4}
    guessed = {"baseline": _HOST_BASELINE if host else _CUDA_BASELINE}
    temporaries, image_tokens = _step_bytes(shapes, shapes.step_tokens), 0
    if experts := shapes.expert_values * dtypes.compute.itemsize:
        exact["workspace"] = experts
    elif not host:
        guessed["workspace"] = _WORKSPACE
    if shapes.graphs:
        sizes = graph_sizes(shapes.max_running)
        guessed["graphs"] = len(sizes) * _GRAPH + sizes[-1] * _token_values(shapes) * dtypes.compute.itemsize
    if shapes.shard.size > 1:
        guessed["communication"] = shapes.spare_bytes + (_GLOO if host else _NCCL)
    if family is not None:
        bounds = family.bounds()
        load_tower(
            family.build_tower, TorchOps(), tower := SizeCounter(source, dtypes.weights), dtypes.compute
        )
        exact["vision/weights"], image_tokens = size_of(tower), bounds.tiles * bounds.tokens
        pieces = min(bounds.tiles, shapes.defaults.image_tiles)
        temporaries = max(temporaries, pieces * bounds.temporaries * dtypes.compute.itemsize)
        if host:
            exact["multimodal"] = BROADCAST_BYTES + pixel_bytes(bounds)
            guessed["baseline"] += _HOST_VISION
    guessed["activations"] = with_slack(temporaries)
    return MemoryNeeds(guessed | exact, list(guessed), image_tokens)


def _token_values(shapes: Shapes) -> int:
    """At a layer's peak: gate, up and product, or the queries thrice; and a few hidden states."""
    config, shard = shapes.config, shapes.shard
    return (
        3 * max(len(shard.inner(config.intermediate_size)), len(shard.heads) * config.head_size)
        + 4 * config.hidden_size
    )


def _step_bytes(shapes: Shapes, tokens: int) -> int:
    sampling = _SAMPLING_COPIES * shapes.max_running * shapes.config.vocab_size * 4
    layer = tokens * _token_values(shapes) * shapes.dtypes.compute.itemsize
    return max(layer, sampling + 2 * tokens * shapes.embedding_bytes)
