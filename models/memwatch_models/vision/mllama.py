"""The vision side of Llama 3.2 Vision."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from memwatch_models.config import VisionConfig
from memwatch_models.vision.base import (
    SLOT,
    EncoderBounds,
    ImageLayout,
    Processor,
    VisionFamily,
    tile_temporaries,
)


class Mllama(VisionFamily):
    """Makes an image one token of the prompt, and turns its tiles into keys for cross-attention.

    Every image is padded to the most tiles that one can have. Its `ImageLayout.grid` is the id of its tiles'
    arrangement, and the number of tiles that are not padding.
    """

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil

        self._config, self._processor = config.for_transformers(), Processor(folder, MllamaImageProcessorPil)
        self._tower_config = vision = self._config.vision_config
        self._max_tiles = vision.max_num_tiles
        self._keys_per_tile = (vision.image_size // vision.patch_size) ** 2 + 1

    def process(self, image: Image.Image, **options: Any) -> tuple[ImageLayout, NDArray[np.uint8]]:
        output, ((tiles,),) = self._processor([[image]], max_image_tiles=self._max_tiles, **options)
        grid = int(output["aspect_ratio_ids"][0][0]), int(output["num_tiles"][0][0])
        keys = grid[1] * self._keys_per_tile, self._max_tiles * self._keys_per_tile
        return ImageLayout(SLOT, tiles.shape, 1, grid, keys), tiles

    def bounds(self) -> EncoderBounds:
        vision, keys = self._tower_config, self._max_tiles * self._keys_per_tile
        layer_outputs = keys * (vision.num_hidden_layers * vision.hidden_size + 2 * vision.vision_output_dim)
        attention_mask = keys**2
        temporaries = self._max_tiles * tile_temporaries(vision) + layer_outputs + attention_mask
        shape = self._max_tiles, 3, vision.image_size, vision.image_size
        return EncoderBounds(shape, (1, 1), keys, temporaries, 1)

    def build_tower(self) -> nn.Module:
        from transformers.models.mllama.modeling_mllama import MllamaVisionModel

        projector = nn.Linear(self._tower_config.vision_output_dim, self._config.text_config.hidden_size)
        return nn.ModuleDict(
            {"vision_model": MllamaVisionModel(self._tower_config), "multi_modal_projector": projector}
        )

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        arrangement, count = grid or (1, 1)
        tiles = self._processor.normalise(pixels, dtype)
        tiles[count:] = 0
        real = torch.arange(self._max_tiles, device=pixels.device)[None, None] < count
        arrangements = torch.tensor([[arrangement]], device=pixels.device)
        patches = tower.vision_model(tiles[None, None], arrangements, real.long()).last_hidden_state
        embeddings: Tensor = tower.multi_modal_projector(patches)
        return embeddings.flatten(0, 3)
