"""DeepSeek-VL and Janus, which pad an image to one square. Janus's image generator is not loaded."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memwatch_models.config import VisionConfig
from memwatch_models.families import read_json
from memwatch_models.vision.base import Processor, SquareImageFamily, build_vit


class _DeepseekFamily(SquareImageFamily):
    """What the two share: a ViT, followed by a projector that their checkpoints call the aligner."""

    def __init__(self, folder: Path | None, config: VisionConfig, kind: Any, text: str) -> None:
        self._config = config.for_transformers()
        vision = self._config.vision_config
        super().__init__(Processor(folder, kind), vision, (vision.image_size // vision.patch_size) ** 2, text)

    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        patches = tower.vision_model(self._processor.normalise(pixels, dtype)).last_hidden_state
        embeddings: Tensor = tower.aligner(patches)
        return embeddings[0]


class DeepseekVl(_DeepseekFamily):
    """DeepSeek-VL, whose tower is SigLIP's."""

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.deepseek_vl.image_processing_pil_deepseek_vl import (
            DeepseekVLImageProcessorPil,
        )

        super().__init__(folder, config, DeepseekVLImageProcessorPil, "{}")

    def build_tower(self) -> nn.Module:
        from transformers.models.deepseek_vl.modeling_deepseek_vl import DeepseekVLAligner

        return nn.ModuleDict(
            {"vision_model": build_vit(self._tower_config), "aligner": DeepseekVLAligner(self._config)}
        )


class Janus(_DeepseekFamily):
    """Janus, which has its own ViT and may put a default system prompt before every chat."""

    def __init__(self, folder: Path | None, config: VisionConfig, max_tokens: int) -> None:
        from transformers.models.janus.image_processing_pil_janus import JanusImageProcessorPil
        from transformers.models.janus.processing_janus import DEFAULT_SYSTEM_PROMPT

        super().__init__(folder, config, JanusImageProcessorPil, "{boi}{}{eoi}")
        for path in folder.glob("processor_config.json") if folder else ():
            self.preamble = DEFAULT_SYSTEM_PROMPT if read_json(path).get("use_default_system_prompt") else ""

    def build_tower(self) -> nn.Module:
        from transformers.models.janus.modeling_janus import JanusVisionAlignerMLP, JanusVisionModel

        vision_model = JanusVisionModel(self._tower_config)
        return nn.ModuleDict(
            {"vision_model": vision_model, "aligner": JanusVisionAlignerMLP(self._tower_config)}
        )
