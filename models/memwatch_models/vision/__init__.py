"""Vision families: transformers' image processors in the front end, and its towers in the workers."""

from pathlib import Path
from typing import TYPE_CHECKING

from memwatch_models.config import VisionConfig

if TYPE_CHECKING:
    from memwatch_models.vision.base import VisionFamily


def vision_family(folder: Path | None, config: VisionConfig, piece_tokens: int) -> "VisionFamily":
    """Imports a good part of transformers, which a text model's worker never needs.

    An image that cannot be encoded in pieces is scaled down to at most `piece_tokens` embeddings.
    """
    if config.family in ("idefics3", "smolvlm"):
        from memwatch_models.vision.idefics import Idefics

        return Idefics(folder, config)
    from memwatch_models.vision.qwen import QwenVl

    return QwenVl(folder, config, piece_tokens)
