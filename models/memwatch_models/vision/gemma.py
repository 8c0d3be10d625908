"""The vision side of Gemma 3."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memwatch.errors import MemwatchError
from memwatch_models.config import VisionConfig
from memwatch_models.vision.base import Processor, SquareImageFamily, build_vit


class Gemma3(SquareImageFamily):
    """Stretches an image to one square, and pools its patches. Pan and scan is not implemented."""

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        self._config, processor = config.for_transformers(), Processor(folder, Gemma3ImageProcessorPil)
        if processor.settings.do_pan_and_scan:
            raise MemwatchError("the image processor sets do_pan_and_scan, which memwatch does not implement")
        super().__init__(processor, self._config.vision_config, config.block_tokens, "\n\n{boi}{}{eoi}\n\n")

    def build_tower(self) -> nn.Module:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        projector = Gemma3MultiModalProjector(self._config)
        return nn.ModuleDict(
            {"vision_tower": build_vit(self._tower_config), "multi_modal_projector": projector}
        )

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        patches = tower.vision_tower(self._processor.normalise(pixels, dtype)).last_hidden_state
        embeddings: Tensor = tower.multi_modal_projector(patches)
        return embeddings[0]
