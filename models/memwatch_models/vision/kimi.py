"""Kimi K2.5 and Kimi-VL: an image keeps its size, up to a limit of patches, and is padded with black."""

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
from memwatch_models.families import read_json
from memwatch_models.limits import refusal
from memwatch_models.vision.base import SLOT, Bounds, Layout, VisionFamily, normalise
from memwatch_models.vision.moonvit import MoonVit

#: The names of the projector, and of its two linears.
_PROJECTORS = {
    "kimi_k25": ("mm_projector", "proj.0", "proj.2"),
    "kimi_vl": ("multi_modal_projector", "linear_1", "linear_2"),
}


class Kimi(VisionFamily):
    """transformers' processor needs torchvision, so this one is our own. Its `grid` is in patches."""

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        self._config, self._names = config.for_transformers(), _PROJECTORS[config.family]
        self._tower = tower = self._config.vision_config
        if tower.hidden_act != "gelu_pytorch_tanh":
            raise refusal("vision_config.hidden_act", tower.hidden_act)
        self._merged, settings = math.prod(tower.merge_kernel_size), _processor_settings(folder)
        limits = [settings[x] for x in ("max_patches", "in_patch_limit", "in_token_limit") if x in settings]
        self._own_patches = min(limits or [4096 if config.family == "kimi_vl" else 16384])
        self._patches = min(self._own_patches, max_tokens * self._merged)
        self._side = settings.get("patch_limit_on_one_side") or settings.get("size", {}).get(
            "max_height", 512
        )
        self._mean, self._std = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
        if not settings.get("pad_input", True):
            raise MemwatchError(
                "the image processor sets pad_input to false, which memwatch does not implement"
            )

    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        patch = self._tower.patch_size
        size, (rows, columns) = self._fit(image, self._patches)
        own_size, own_grid = self._fit(image, self._own_patches)
        unscaled = None if size == own_size else math.prod(own_grid) // self._merged
        image = image.resize(size, options.get("resample", Image.Resampling.BICUBIC))
        padded = np.asarray(image.crop((0, 0, columns * patch, rows * patch)))
        patches = (
            padded.reshape(rows, patch, columns, patch, 3)
            .transpose(0, 2, 4, 1, 3)
            .reshape(-1, 3, patch, patch)
        )
        text = SLOT * (len(patches) // self._merged)
        return Layout(text, patches.shape, 1, (rows, columns), None, unscaled), patches

    def _fit(self, image: Image.Image, limit: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the image's width and height under a limit of patches, and its rows and columns of them."""
        patch, (down, across) = self._tower.patch_size, self._tower.merge_kernel_size
        whole = max(1, image.width // patch) * max(1, image.height // patch)
        scale = min(1, math.sqrt(limit / whole), self._side * patch / max(image.size))
        width, height = (max(1, int(side * scale)) for side in image.size)
        rows, columns = math.ceil(height / patch / down) * down, math.ceil(width / patch / across) * across
        return (width, height), (rows, columns)

    def bounds(self) -> Bounds:
        """The limit counts whole patches before padding, so each edge can add a fringe."""
        tower, (down, across) = self._tower, self._tower.merge_kernel_size
        fringe = max(down, across) + 1
        most = self._patches + fringe * (self._side + self._patches // self._side + fringe)
        rows = math.ceil(math.sqrt(most) / down) * down
        columns = math.ceil(most / rows / across) * across
        shape = rows * columns, 3, tower.patch_size, tower.patch_size
        temporaries = math.prod(shape) + shape[0] * (2 * tower.intermediate_size + 5 * tower.hidden_size)
        return Bounds(shape, (rows, columns), shape[0] // self._merged, temporaries, 1)

    def build_tower(self) -> nn.Module:
        (name, *linears), width = self._names, self._tower.hidden_size
        projector = nn.ModuleDict({"pre_norm": nn.LayerNorm(width, self._config.projection_layer_norm_eps)})
        projector["proj"] = nn.Module()
        outputs = width * self._merged, self._config.text_config.hidden_size
        for linear, size in zip(linears, outputs, strict=True):
            projector.set_submodule(linear, nn.Linear(outputs[0], size))
        return nn.ModuleDict({"vision_tower": MoonVit(self._tower), name: projector})

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        projector, first, second = tower[self._names[0]], *self._names[1:]
        squares = tower.vision_tower(normalise(pixels, 1 / 255, self._mean, self._std).to(dtype), *grid or ())
        inner = projector.get_submodule(first)(projector.pre_norm(squares).flatten(1))
        embeddings: Tensor = projector.get_submodule(second)(nn.functional.gelu(inner))
        return embeddings


def _processor_settings(folder: Path | None) -> dict[str, Any]:
    """Flat, though transformers and Moonshot each nest them in their own way."""
    settings: dict[str, Any] = {}
    for path in sorted(folder.glob("*processor_config.json")) if folder else ():
        stored = read_json(path)
        settings |= stored | stored.get("image_processor", {}) | stored.get("media_proc_cfg", {})
    return settings
