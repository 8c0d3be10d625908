"""Vision families: transformers' image processors in the front end, and its towers in the workers."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from memwatch_models.config import VisionConfig

if TYPE_CHECKING:
    from memwatch_models.vision.base import VisionFamily

_UNLIMITED = 2**40
_CLASSES = {
    **dict.fromkeys(("idefics3", "smolvlm"), "idefics.Idefics"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), "qwen.QwenVl"),
    **dict.fromkeys(("kimi_k25", "kimi_vl"), "kimi.Kimi"),
    "llava": "llava.Llava",
    "llava_next": "llava.LlavaNext",
    "janus": "deepseek.Janus",
    "deepseek_vl": "deepseek.DeepseekVl",
    "gemma3": "gemma.Gemma3",
    "mllama": "mllama.Mllama",
}


def vision_family(
    folder: Path | None, config: VisionConfig, tile_tokens: int | None = None
) -> "VisionFamily":
    """Imports a good part of transformers, which a text model's worker never needs.

    An image that cannot be encoded in pieces is scaled down to at most `piece_tokens` embeddings.
    With None, the checkpoint's own limit is the only one.
    """
    module, name = _CLASSES[config.family].split(".")
    family: VisionFamily = getattr(import_module(f"{__name__}.{module}"), name)(
        folder, config, tile_tokens or _UNLIMITED
    )
    return family
