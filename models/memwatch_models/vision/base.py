"""What a vision family provides, and the parts that all of them share."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from memwatch.errors import MemwatchError
from memwatch_models.limits import refusal

#: In a layout's text, the image token. `{boi}` and `{eoi}` are those that begin and end an image.
SLOT = "{image}"


class Layout(NamedTuple):
    """What an image becomes. It depends on the image's size alone."""

    #: Takes the place of the placeholder in the prompt. It has a `SLOT` for each embedding, or one in all.
    text: str
    #: Of its pixels. Their first dimension is `pieces` equal parts, which can be encoded apart.
    shape: tuple[int, ...]
    tiles: int
    #: The height and width that its encoder needs to know. For M-RoPE, in embeddings.
    grid: tuple[int, int] | None = None
    #: With cross-attention its embeddings become keys: how many show the image, and how many with padding.
    keys: tuple[int, int] | None = None
    #: If it was made smaller than the checkpoint's own processor makes it, the embeddings that that gives.
    unscaled_slots: int | None = None

    @property
    def slots(self) -> int:
        return self.text.count(SLOT)


class Bounds(NamedTuple):
    """The most that any image asks of the encoder."""

    #: Of the largest piece: the shape of its pixels, and its embeddings.
    shape: tuple[int, ...]
    grid: tuple[int, int] | None
    tokens: int
    #: About how many values the tower holds at once for it.
    temporaries: int
    #: In the largest image.
    tiles: int

    @property
    def image_bytes(self) -> int:
        """The size of the largest image's pixels."""
        return self.tiles * math.prod(self.shape)


class VisionFamily(ABC):
    #: What the model's own processor puts before every chat.
    preamble = ""

    @abstractmethod
    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        """Resizes and cuts an RGB image. Bytes, a quarter the size of floats: `encode` normalises them."""

    @abstractmethod
    def bounds(self) -> Bounds: ...

    @abstractmethod
    def build_tower(self) -> nn.Module:
        """Untrained, with its parameters under the checkpoint's names."""

    @abstractmethod
    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        """Whole pieces of one image to [embeddings, hidden size]."""


class Processor:
    """transformers' PIL image processor, which gives the same pixels with and without torchvision."""

    def __init__(self, folder: Path | None, kind: Any) -> None:
        """With no folder, the class's defaults."""
        try:
            self.settings = kind.from_pretrained(folder) if folder else kind()
        except (OSError, ValueError) as error:
            raise MemwatchError(f"{folder} has no readable preprocessor_config.json") from error

    def __call__(self, images: Any, **options: Any) -> tuple[Any, NDArray[np.uint8]]:
        output = self.settings(images=images, do_rescale=False, do_normalize=False, **options)
        return output, np.ascontiguousarray(output["pixel_values"], dtype=np.uint8)

    def normalise(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        settings = self.settings
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
        return normalise(pixels, settings.rescale_factor if settings.do_rescale else 1, mean, std).to(dtype)


def normalise(pixels: Tensor, factor: float, mean: Any, std: Any) -> Tensor:
    """For pixels whose channel is the slowest index after the first."""
    x = pixels.view(len(pixels), 3, -1).float().mul_(factor)
    return x.sub_(x.new_tensor(mean).view(-1, 1)).div_(x.new_tensor(std).view(-1, 1)).view(pixels.shape)


class OneSquare(VisionFamily):
    """For the families that fit every image into one square, which always gives as many embeddings."""

    def __init__(self, processor: Processor, tower: Any, tokens: int, text: str = "{}") -> None:
        """`tower` is its config. The image's slots go into `text`."""
        self._processor, self._tower, self._tokens = processor, tower, tokens
        self._text = text.replace("{}", SLOT * tokens)

    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        pixels = self._processor([image], **options)[1]
        if pixels.shape != (expected := self.bounds().shape):
            raise ValueError(f"its processor makes {[*pixels.shape]}, and its tower takes {[*expected]}")
        return Layout(self._text, pixels.shape, 1), pixels

    def bounds(self) -> Bounds:
        side = self._tower.image_size
        return Bounds((1, 3, side, side), None, self._tokens, tile_temporaries(self._tower), 1)


def tile_temporaries(tower: Any) -> int:
    """About how many values a ViT with this config holds at once, for one square."""
    inner = getattr(tower, "intermediate_size", None) or tower.hidden_size * tower.mlp_ratio
    return int((tower.image_size // tower.patch_size) ** 2 * (2 * inner + 5 * tower.hidden_size))


def vit(config: Any) -> nn.Module:
    """CLIP's or SigLIP's, with no pooling head."""
    from transformers import AutoModel

    if config.model_type not in ("clip_vision_model", "siglip_vision_model"):
        raise refusal("vision_config.model_type", config.model_type, "CLIP's and SigLIP's towers")
    config.vision_use_head = False
    model = AutoModel.from_config(config)
    tower: nn.Module = getattr(model, "vision_model", model)  # Older releases wrap it.
    return tower
