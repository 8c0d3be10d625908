"""The interface of a vision family, and the code that the families share."""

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
from memwatch_models.config_checks import unsupported_setting

#: Stands for the image token in `ImageLayout.text`, where `{boi}` and `{eoi}` stand for the tokens that begin
#: and end an image.
SLOT = "{image}"


class ImageLayout(NamedTuple):
    """The prompt tokens and the pixel array that one image becomes. It depends only on the image's size."""

    #: The text that replaces the image's placeholder in the prompt. It has a `SLOT` for each embedding,
    #: or a single one with cross-attention.
    text: str
    #: The shape of the pixels. The first dimension divides into `tiles` parts that can be encoded separately.
    shape: tuple[int, ...]
    tiles: int
    #: Two numbers that the family's `encode` needs. For M-RoPE, they are the rows and columns of embeddings.
    grid: tuple[int, int] | None = None
    #: With cross-attention, the number of keys that show the image, and the number with padding included.
    keys: tuple[int, int] | None = None
    #: If memwatch scaled the image down, the number of embeddings that the checkpoint's own processor gives.
    unscaled_slots: int | None = None

    @property
    def slots(self) -> int:
        """Returns the number of image tokens in the prompt."""
        return self.text.count(SLOT)


class EncoderBounds(NamedTuple):
    """Upper bounds on what any image needs from the encoder, for planning memory."""

    #: The largest tile's shape of pixels, its `ImageLayout.grid`, and its number of embeddings.
    shape: tuple[int, ...]
    grid: tuple[int, int] | None
    tokens: int
    #: An estimate of how many values the tower holds at once while it encodes that tile.
    temporaries: int
    #: The number of tiles in the largest image.
    tiles: int

    @property
    def image_bytes(self) -> int:
        """Returns the size of the largest image's pixels."""
        return self.tiles * math.prod(self.shape)


class VisionFamily(ABC):
    """Turns images into pixels, in the front end, and pixels into embeddings, in a worker."""

    #: The text that the model's own processor puts before every chat.
    preamble = ""

    @abstractmethod
    def process(self, image: Image.Image, **options: Any) -> tuple[ImageLayout, NDArray[np.uint8]]:
        """Resizes and tiles an RGB image, and returns its layout and its pixels.

        The pixels stay bytes, which are a quarter the size of floats, until `encode` normalises them.
        """

    @abstractmethod
    def bounds(self) -> EncoderBounds:
        """Returns limits that no result of `process` exceeds."""

    @abstractmethod
    def build_tower(self) -> nn.Module:
        """Returns an untrained vision tower and projector, with parameters named as in the checkpoint."""

    @abstractmethod
    def encode(self, tower: Any, pixels: Tensor, grid: tuple[int, int] | None, dtype: torch.dtype) -> Tensor:
        """Encodes one or more whole tiles of one image, and returns [embeddings, hidden size]."""


class Processor:
    """Wraps one of transformers' PIL image processors, whose pixels do not depend on torchvision.

    `kind` is the processor's class. Its settings are read from `folder`, or with None are its defaults.
    """

    def __init__(self, folder: Path | None, kind: Any) -> None:
        try:
            self.settings = kind.from_pretrained(folder) if folder else kind()
        except (OSError, ValueError) as error:
            raise MemwatchError(f"{folder} has no readable preprocessor_config.json") from error

    def __call__(self, images: Any, **options: Any) -> tuple[Any, NDArray[np.uint8]]:
        """Returns the processor's whole output, and its pixels as bytes that are not yet normalised."""
        output = self.settings(images=images, do_rescale=False, do_normalize=False, **options)
        return output, np.ascontiguousarray(output["pixel_values"], dtype=np.uint8)

    def normalise(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Rescales and normalises pixels as the processor would have done."""
        settings = self.settings
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
        return normalise(pixels, settings.rescale_factor if settings.do_rescale else 1, mean, std).to(dtype)


def normalise(pixels: Tensor, factor: float, mean: Any, std: Any) -> Tensor:
    """Returns (pixels * factor - mean) / std in float32. Each row of `pixels` must be channel-major."""
    x = pixels.view(len(pixels), 3, -1).float().mul_(factor)
    return x.sub_(x.new_tensor(mean).view(-1, 1)).div_(x.new_tensor(std).view(-1, 1)).view(pixels.shape)


class SquareImageFamily(VisionFamily):
    """The base of the families that fit every image into one square of `tokens` embeddings.

    The image's slots replace the `{}` in `text`.
    """

    def __init__(self, processor: Processor, tower_config: Any, tokens: int, text: str = "{}") -> None:
        self._processor, self._tower_config, self._tokens = processor, tower_config, tokens
        self._text = text.replace("{}", SLOT * tokens)

    def process(self, image: Image.Image, **options: Any) -> tuple[ImageLayout, NDArray[np.uint8]]:
        pixels = self._processor([image], **options)[1]
        if pixels.shape != (expected := self.bounds().shape):
            raise ValueError(f"its processor makes {[*pixels.shape]}, and its tower takes {[*expected]}")
        return ImageLayout(self._text, pixels.shape, 1), pixels

    def bounds(self) -> EncoderBounds:
        side = self._tower_config.image_size
        return EncoderBounds((1, 3, side, side), None, self._tokens, tile_temporaries(self._tower_config), 1)


def vit_temporaries(config: Any, patches: int) -> int:
    """Estimates how many values a ViT with this config holds at once, for a number of patches."""
    inner = getattr(config, "intermediate_size", None) or config.hidden_size * config.mlp_ratio
    return int(patches * (2 * inner + 5 * config.hidden_size))


def tile_temporaries(config: Any) -> int:
    """Returns `vit_temporaries` for one square of the ViT's own image size."""
    return vit_temporaries(config, (config.image_size // config.patch_size) ** 2)


def build_vit(config: Any) -> nn.Module:
    """Returns an untrained CLIP or SigLIP vision transformer, with no pooling head."""
    from transformers import AutoModel

    if config.model_type not in ("clip_vision_model", "siglip_vision_model"):
        raise unsupported_setting("vision_config.model_type", config.model_type, "CLIP's and SigLIP's towers")
    config.vision_use_head = False
    model = AutoModel.from_config(config)
    tower: nn.Module = getattr(model, "vision_model", model)  # Older transformers releases wrap it.
    return tower
