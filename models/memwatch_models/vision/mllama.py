"""Llama 3.2 Vision: an image is one token of the prompt, and its tiles become keys for cross-attention.

Every image is padded to the most tiles that one can have. Its `grid` is its tiles' arrangement and number.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from memwatch_models.config import VisionConfig
from memwatch_models.vision.base import SLOT, Bounds, Layout, Processor, VisionFamily, tile_temporaries


class Mllama(VisionFamily):
    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil

        self._config, self._processor = config.for_transformers(), Processor(folder, MllamaImageProcessorPil)
        self._tower = tower = self._config.vision_config
        self._tiles, self._keys = tower.max_num_tiles, (tower.image_size // tower.patch_size) ** 2 + 1

    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        output, ((tiles,),) = self._processor([[image]], max_image_tiles=self._tiles, **options)
        grid = int(output["aspect_ratio_ids"][0][0]), int(output["num_tiles"][0][0])
        return Layout(SLOT, tiles.shape, 1, grid, (grid[1] * self._keys, self._tiles * self._keys)), tiles

    def bounds(self) -> Bounds:
        tower, keys = self._tower, self._tiles * self._keys
        kept = keys * (tower.num_hidden_layers * tower.hidden_size + 2 * tower.vision_output_dim)
        temporaries = self._tiles * tile_temporaries(tower) + kept + keys**2  # The last is its mask.
        return Bounds((self._tiles, 3, tower.image_size, tower.image_size), (1, 1), keys, temporaries, 1)

    def build_tower(self) -> nn.Module:
        from transformers.models.mllama.modeling_mllama import MllamaVisionModel

        projector = nn.Linear(self._tower.vision_output_dim, self._config.text_config.hidden_size)
        return nn.ModuleDict(
            {"vision_model": MllamaVisionModel(self._tower), "multi_modal_projector": projector}
        )

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        (arrangement, count), tiles = grid or (1, 1), self._processor.normalise(pixels, dtype)
        tiles[count:] = 0
        real = torch.arange(self._tiles, device=pixels.device)[None, None] < count
        arrangements = torch.tensor([[arrangement]], device=pixels.device)
        patches = tower.vision_model(tiles[None, None], arrangements, real.long()).last_hidden_state
        embeddings: Tensor = tower.multi_modal_projector(patches)
        return embeddings.flatten(0, 3)
