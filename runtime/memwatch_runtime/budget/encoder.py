"""Chooses the largest image for the families whose encoder takes an image whole: Qwen and Kimi."""

from collections.abc import Callable

from memwatch_models.vision.base import VisionFamily
from memwatch_runtime.budget.estimate import estimate
from memwatch_runtime.budget.layout import least_bytes
from memwatch_runtime.budget.limit import Budget
from memwatch_runtime.budget.shapes import Shapes

#: Unless it is told to, a worker neither plans for a smaller image than this nor tries a larger one at start.
USUAL_TOKENS = 4096


def encoder_tokens(ceiling: Budget, shapes: Shapes, family_for: Callable[[int], VisionFamily]) -> int:
    """Returns the embeddings beyond which an image is scaled down, whatever its checkpoint allows.

    That is as many as a prompt can hold, but larger images than the usual get at most half of the memory
    that is spare, since they take it from the KV pool.
    """
    settings = shapes.settings
    if settings.max_encoder_tokens is not None:
        return settings.max_encoder_tokens
    tokens = min(shapes.context, shapes.most_kv_tokens)
    if settings.vision_cache_mib is not None:
        tokens = min(tokens, (settings.vision_cache_mib << 20) // shapes.embedding_bytes)
    tokens = max(tokens, USUAL_TOKENS)
    if family_for(tokens).bounds() == family_for(USUAL_TOKENS).bounds():
        return tokens

    def needed(limit: int) -> int:
        return least_bytes(estimate(shapes, family_for(limit)), shapes)

    allowed, tokens = (
        (ceiling.size + needed(USUAL_TOKENS)) // 2,
        min(tokens, family_for(tokens).bounds().tokens),
    )
    while tokens > USUAL_TOKENS and needed(tokens) > allowed:
        tokens = tokens * 3 // 4
    return max(tokens, USUAL_TOKENS)
