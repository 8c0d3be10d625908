"""The vision side of Kimi K2.5 and Kimi-VL."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from memwatch.errors import MemwatchError
from memwatch_models.config import VisionConfig
from memwatch_models.config_checks import unsupported_setting
from memwatch_models.families import read_json
from memwatch_models.vision.base import (
    SLOT,
    EncoderBounds,
    ImageLayout,
    VisionFamily,
    normalise,
    vit_temporaries,
)
from memwatch_models.vision.moonvit import MoonVit

#: The names of the projector and of its two linear layers in each family's checkpoints.
_PROJECTORS = {
    "kimi_k25": ("mm_projector", "proj.0", "proj.2"),
    "kimi_vl": ("multi_modal_projector", "linear_1", "linear_2"),
}


class Kimi(VisionFamily):
    """Keeps an image's size, up to a limit of patches, and pads it with black to whole merged patches.

    transformers' processor needs torchvision, so this class does the resizing itself. Its layout's `grid` is
    the rows and columns of patches.
    """

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        self._config, self._projector_names = config.for_transformers(), _PROJECTORS[config.family]
        self._tower_config = vision = self._config.vision_config
        if vision.hidden_act != "gelu_pytorch_tanh":
            raise unsupported_setting("vision_config.hidden_act", vision.hidden_act)
        self._patches_per_token = math.prod(vision.merge_kernel_size)
        settings = _processor_settings(folder)
        limits = [settings[x] for x in ("max_patches", "in_patch_limit", "in_token_limit") if x in settings]
        self._checkpoint_max_patches = min(limits or [4096 if config.family == "kimi_vl" else 16384])
        self._max_patches = min(self._checkpoint_max_patches, max_tokens * self._patches_per_token)
        max_height = settings.get("size", {}).get("max_height", 512)
        self._max_side = settings.get("patch_limit_on_one_side") or max_height
        self._mean, self._std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
        if not settings.get("pad_input", True):
            raise MemwatchError(
                "the image processor sets pad_input to false, which memwatch does not implement"
            )

    def process(self, image: Image.Image, **options: Any) -> tuple[ImageLayout, NDArray[np.uint8]]:
        patch = self._tower_config.patch_size
        size, (rows, columns) = self._fit(image, self._max_patches)
        unscaled_size, unscaled_grid = self._fit(image, self._checkpoint_max_patches)
        unscaled = None if size == unscaled_size else math.prod(unscaled_grid) // self._patches_per_token
        image = image.resize(size, options.get("resample", Image.Resampling.BICUBIC))
        padded = np.asarray(image.crop((0, 0, columns * patch, rows * patch)))
        by_patch = padded.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
        patches = by_patch.reshape(-1, 3, patch, patch)
        text = SLOT * (len(patches) // self._patches_per_token)
        return ImageLayout(text, patches.shape, 1, (rows, columns), unscaled_slots=unscaled), patches

    def _fit(self, image: Image.Image, limit: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the image's width and height under a limit of patches, and its rows and columns of them."""
        patch, (down, across) = self._tower_config.patch_size, self._tower_config.merge_kernel_size
        whole = max(1, image.width // patch) * max(1, image.height // patch)
        scale = min(1, math.sqrt(limit / whole), self._max_side * patch / max(image.size))
        width, height = (max(1, int(side * scale)) for side in image.size)
        rows, columns = math.ceil(height / patch / down) * down, math.ceil(width / patch / across) * across
        return (width, height), (rows, columns)

    def bounds(self) -> EncoderBounds:
        vision = self._tower_config
        down, across = vision.merge_kernel_size
        # The limit counts whole patches before padding, so each edge can add a margin of patches.
        margin = max(down, across) + 1
        most = self._max_patches + margin * (self._max_side + self._max_patches // self._max_side + margin)
        rows = math.ceil(math.sqrt(most) / down) * down
        columns = math.ceil(most / rows / across) * across
        shape = rows * columns, 3, vision.patch_size, vision.patch_size
        temporaries = math.prod(shape) + vit_temporaries(vision, shape[0])
        return EncoderBounds(shape, (rows, columns), shape[0] // self._patches_per_token, temporaries, 1)

    def build_tower(self) -> nn.Module:
        (name, *linears), width = self._projector_names, self._tower_config.hidden_size
        projector = nn.ModuleDict({"pre_norm": nn.LayerNorm(width, self._config.projection_layer_norm_eps)})
        projector["proj"] = nn.Module()
        outputs = width * self._patches_per_token, self._config.text_config.hidden_size
        for linear, size in zip(linears, outputs, strict=True):
            projector.set_submodule(linear, nn.Linear(outputs[0], size))
        return nn.ModuleDict({"vision_tower": MoonVit(self._tower_config), name: projector})

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        name, first, second = self._projector_names
        projector = tower[name]
        merged = tower.vision_tower(normalise(pixels, 1 / 255, self._mean, self._std).to(dtype), *grid or ())
        inner = projector.get_submodule(first)(projector.pre_norm(merged).flatten(1))
        embeddings: Tensor = projector.get_submodule(second)(nn.functional.gelu(inner))
        return embeddings


def _processor_settings(folder: Path | None) -> dict[str, Any]:
    """Returns the processor's settings as one flat dict. transformers and Moonshot nest them differently."""
    settings: dict[str, Any] = {}
    for path in sorted(folder.glob("*processor_config.json")) if folder else ():
        stored = read_json(path)
        settings |= stored | stored.get("image_processor", {}) | stored.get("media_proc_cfg", {})
    return settings
