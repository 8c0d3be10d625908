"""The vision side of LLaVA 1.5 and LLaVA-NeXT."""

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
    SquareImageFamily,
    build_vit,
    tile_temporaries,
)

#: The largest intermediate image that the processor may make, by padding or enlarging a very thin one.
_MAX_PIXELS = 50_000_000


class Llava(SquareImageFamily):
    """Crops or pads an image to one square, and projects the output of chosen layers of CLIP or SigLIP."""

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int, kind: Any = None) -> None:
        from transformers.models.llava.image_processing_pil_llava import LlavaImageProcessorPil
        from transformers.models.siglip.image_processing_pil_siglip import SiglipImageProcessorPil

        self._config = config.for_transformers()
        vision = self._config.vision_config
        self._patches_per_side = vision.image_size // vision.patch_size
        # The default strategy drops the first token, which in CLIP is the class token.
        self._skipped = int(self._config.vision_feature_select_strategy == "default")
        tokens = self._patches_per_side**2 + (vision.model_type == "clip_vision_model") - self._skipped
        paths = folder.glob("*processor_config.json") if folder else ()
        stored = "".join(path.read_text("utf-8") for path in paths)
        usual = SiglipImageProcessorPil if "SiglipImageProcessor" in stored else LlavaImageProcessorPil
        super().__init__(Processor(folder, kind or usual), vision, tokens)

    def process(self, image: Image.Image, **options: Any) -> tuple[ImageLayout, NDArray[np.uint8]]:
        short, long = sorted(image.size)
        pads = getattr(self._processor.settings, "do_pad", False)
        if (long**2 if pads else self._tower_config.image_size**2 * long // short) > _MAX_PIXELS:
            raise ValueError(f"before it is cut to a square, it would have over {_MAX_PIXELS:,} pixels")
        return super().process(image, **options)

    def build_tower(self) -> nn.Module:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        projector = LlavaMultiModalProjector(self._config)
        return nn.ModuleDict(
            {"vision_tower": build_vit(self._tower_config), "multi_modal_projector": projector}
        )

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        # The blocks are run one by one here, because transformers would keep the output of every one.
        model, asked = tower.vision_tower, self._config.vision_feature_layer
        blocks = model.encoder.layers
        wanted = [depth % (len(blocks) + 1) for depth in ([asked] if isinstance(asked, int) else asked)]
        hidden, kept = model.embeddings(self._processor.normalise(pixels, dtype)), {}
        stages = [getattr(model, "pre_layrnorm", nn.Identity()), *blocks]
        for depth, block in enumerate(stages[: max(wanted) + 1]):
            hidden = block(hidden, None) if depth else block(hidden)
            if depth in wanted:
                kept[depth] = hidden[:, self._skipped :]
        embeddings: Tensor = tower.multi_modal_projector(torch.cat([kept[depth] for depth in wanted], 2))
        return embeddings.flatten(0, 1)


class LlavaNext(Llava):
    """Follows LLaVA's square with the tiles of a larger copy, leaving out the embeddings of its padding.

    Its `ImageLayout.grid` is the image's own height and width.
    """

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.llava_next.image_processing_pil_llava_next import LlavaNextImageProcessorPil

        super().__init__(folder, config, max_tokens, LlavaNextImageProcessorPil)
        self._canvases = [list(canvas) for canvas in self._config.image_grid_pinpoints]

    def process(self, image: Image.Image, **options: Any) -> tuple[ImageLayout, NDArray[np.uint8]]:
        (tiles,) = self._processor([image], image_grid_pinpoints=self._canvases, **options)[1]
        size = image.height, image.width
        return ImageLayout(SLOT * self._token_count(size), tiles.shape, 1, size), tiles

    def bounds(self) -> EncoderBounds:
        side = self._tower_config.image_size
        height, width = max(self._canvases, key=lambda canvas: (canvas[0] * canvas[1], canvas[0]))
        tiles, tokens = 1 + (height // side) * (width // side), max(map(self._token_count, self._canvases))
        temporaries = tiles * tile_temporaries(self._tower_config)
        return EncoderBounds((tiles, 3, side, side), (height, width), tokens, temporaries, 1)

    def build_tower(self) -> nn.Module:
        tower = super().build_tower()
        tower.image_newline = nn.Parameter(torch.empty(self._config.text_config.hidden_size))
        return tower

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        whole, tiles = super().encode(tower, pixels, grid, dtype).tensor_split([self._tokens])
        canvas = self._canvas(tiles, grid)
        newlines = tower.image_newline.expand(len(canvas), 1, -1)
        return torch.cat([whole, torch.cat([canvas, newlines], 1).flatten(0, 1)])

    def _token_count(self, size: Any) -> int:
        rows, columns, _ = self._canvas(None, size).shape
        return self._tokens + rows * (columns + 1)

    def _canvas(self, tiles: Tensor | None, size: Any) -> Tensor:
        """Returns the tiles' embeddings as [rows, columns, features], without the padding.

        If `tiles` is None, only the rows and columns of the result mean anything.
        """
        from transformers.models.llava_next.modeling_llava_next import (
            get_anyres_image_grid_shape,
            unpad_image,
        )

        down, across = get_anyres_image_grid_shape(size, self._canvases, self._tower_config.image_size)
        side = self._patches_per_side
        tiles = torch.empty(down * across * side**2, 1) if tiles is None else tiles
        planes = tiles.view(down, across, side, side, -1).permute(4, 0, 2, 1, 3)
        cut: Tensor = unpad_image(planes.reshape(-1, down * side, across * side), size)
        return cut.permute(1, 2, 0)
