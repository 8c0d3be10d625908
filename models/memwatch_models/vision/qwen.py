"""Qwen2-VL and Qwen2.5-VL: an image keeps its shape, and all its patches attend to one another."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from memwatch_models.config import VisionConfig
from memwatch_models.vision.base import SLOT, Bounds, Layout, Processor, VisionFamily

#: The processor refuses an image whose sides are further apart.
_THINNEST = 200


class QwenVl(VisionFamily):
    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        self._family, self._config = config.family, config.for_transformers().vision_config
        self._processor = Processor(folder, Qwen2VLImageProcessorPil)
        size, side = self._processor.settings.size, self._config.patch_size * self._config.spatial_merge_size
        # Despite their names, both are areas.
        self._areas = {
            edge: min(size[edge], max_tokens * side**2) for edge in ("shortest_edge", "longest_edge")
        }

    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        output, patches = self._processor([image], size=dict(self._areas), **options)
        rows, columns = (
            int(side) // self._config.spatial_merge_size for side in output["image_grid_thw"][0][1:]
        )
        size, side = self._processor.settings.size, self._config.patch_size * self._config.spatial_merge_size
        own = smart_resize(image.height, image.width, side, size["shortest_edge"], size["longest_edge"])
        scaled = self._processor.settings.do_resize and own != (rows * side, columns * side)
        unscaled = math.prod(own) // side**2 if scaled else None
        return Layout(SLOT * (rows * columns), patches.shape, 1, (rows, columns), None, unscaled), patches

    def bounds(self) -> Bounds:
        tower, merge = self._config, self._config.spatial_merge_size
        most = max(1, self._areas["longest_edge"] // (tower.patch_size * merge) ** 2)
        most = max(most, math.isqrt(_THINNEST * most))  # An image never shrinks to less than one row.
        rows = math.isqrt(most)
        columns = -(-most // rows)
        patches, values = rows * columns * merge**2, 3 * tower.temporal_patch_size * tower.patch_size**2
        width = getattr(tower, "embed_dim", tower.hidden_size)
        inner = getattr(tower, "intermediate_size", None) or width * tower.mlp_ratio
        temporaries = int(patches * (3 * inner + 6 * width + values))
        return Bounds((patches, values), (rows, columns), rows * columns, temporaries, 1)

    def build_tower(self) -> nn.Module:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
            Qwen2_5_VisionTransformerPretrainedModel,
        )
        from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

        older = self._family == "qwen2_vl"
        kind = Qwen2VisionTransformerPretrainedModel if older else Qwen2_5_VisionTransformerPretrainedModel
        return nn.ModuleDict({"visual": kind(self._config)})

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        patches = [[1, *(side * self._config.spatial_merge_size for side in grid or ())]]
        normalised = self._processor.normalise(pixels, dtype)
        embeddings: Tensor = tower.visual(
            normalised, torch.tensor(patches, device=pixels.device)
        ).pooler_output
        return embeddings
