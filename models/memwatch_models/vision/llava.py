"""LLaVA 1.5 sees one square.

LLaVA-NeXT adds tiles of a larger copy, less the padding that its shape needed.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from memwatch_models.config import VisionConfig
from memwatch_models.vision.base import SLOT, Bounds, Layout, OneSquare, Processor, tile_temporaries, vit

_MOST_PIXELS = 50_000_000


class Llava(OneSquare):
    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int, kind: Any = None) -> None:
        from transformers.models.llava.image_processing_pil_llava import LlavaImageProcessorPil
        from transformers.models.siglip.image_processing_pil_siglip import SiglipImageProcessorPil

        self._config = config.for_transformers()
        tower = self._config.vision_config
        self._side = tower.image_size // tower.patch_size
        self._skipped = int(self._config.vision_feature_select_strategy == "default")
        tokens = self._side**2 + (tower.model_type == "clip_vision_model") - self._skipped
        stored = (
            "".join(path.read_text("utf-8") for path in folder.glob("*processor_config.json"))
            if folder
            else ""
        )
        usual = SiglipImageProcessorPil if "SiglipImageProcessor" in stored else LlavaImageProcessorPil
        super().__init__(Processor(folder, kind or usual), tower, tokens)

    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        short, long = sorted(image.size)
        pads = getattr(self._processor.settings, "do_pad", False)
        if (long**2 if pads else self._tower.image_size**2 * long // short) > _MOST_PIXELS:
            raise ValueError(f"before it is cut to a square, it would have over {_MOST_PIXELS:,} pixels")
        return super().process(image, **options)

    def build_tower(self) -> nn.Module:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        projector = LlavaMultiModalProjector(self._config)
        return nn.ModuleDict({"vision_tower": vit(self._tower), "multi_modal_projector": projector})

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        """Block by block, because transformers would keep the output of every one."""
        model, asked = tower.vision_tower, self._config.vision_feature_layer
        blocks = model.encoder.layers
        wanted = [depth % (len(blocks) + 1) for depth in ([asked] if isinstance(asked, int) else asked)]
        hidden, kept = model.embeddings(self._processor.normalise(pixels, dtype)), {}
        for depth, block in enumerate(
            [getattr(model, "pre_layrnorm", nn.Identity()), *blocks][: max(wanted) + 1]
        ):
            hidden = block(hidden, None) if depth else block(hidden)
            if depth in wanted:
                kept[depth] = hidden[:, self._skipped :]
        embeddings: Tensor = tower.multi_modal_projector(torch.cat([kept[depth] for depth in wanted], 2))
        return embeddings.flatten(0, 1)


class LlavaNext(Llava):
    """Its `grid` is the image's own size."""

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.llava_next.image_processing_pil_llava_next import LlavaNextImageProcessorPil

        super().__init__(folder, config, max_tokens, LlavaNextImageProcessorPil)
        self._canvases = [list(canvas) for canvas in self._config.image_grid_pinpoints]

    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        (tiles,) = self._processor([image], image_grid_pinpoints=self._canvases, **options)[1]
        size = image.height, image.width
        return Layout(SLOT * self._count(size), tiles.shape, 1, size), tiles

    def bounds(self) -> Bounds:
        side = self._tower.image_size
        height, width = max(self._canvases, key=lambda canvas: (canvas[0] * canvas[1], canvas[0]))
        tiles, tokens = 1 + (height // side) * (width // side), max(map(self._count, self._canvases))
        return Bounds(
            (tiles, 3, side, side), (height, width), tokens, tiles * tile_temporaries(self._tower), 1
        )

    def build_tower(self) -> nn.Module:
        tower = super().build_tower()
        tower.image_newline = nn.Parameter(torch.empty(self._config.text_config.hidden_size))
        return tower

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        whole, tiles = super().encode(tower, pixels, grid, dtype).tensor_split([self._tokens])
        canvas = self._canvas(tiles, grid)
        ends = tower.image_newline.expand(len(canvas), 1, -1)
        return torch.cat([whole, torch.cat([canvas, ends], 1).flatten(0, 1)])

    def _count(self, size: Any) -> int:
        rows, columns, _ = self._canvas(None, size).shape
        return self._tokens + rows * (columns + 1)

    def _canvas(self, tiles: Tensor | None, size: Any) -> Tensor:
        """The tiles' embeddings as [rows, columns, features], without the padding.

        With none, only the shape.
        """
        from transformers.models.llava_next.modeling_llava_next import (
            get_anyres_image_grid_shape,
            unpad_image,
        )

        (down, across), side = (
            get_anyres_image_grid_shape(size, self._canvases, self._tower.image_size),
            self._side,
        )
        tiles = torch.empty(down * across * side**2, 1) if tiles is None else tiles
        planes = tiles.view(down, across, side, side, -1).permute(4, 0, 2, 1, 3)
        cut: Tensor = unpad_image(planes.reshape(-1, down * side, across * side), size)
        return cut.permute(1, 2, 0)
