"""What a vision family provides, and the parts that all of them share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from memwatch.errors import MemwatchError
from memwatch_kernels.ops import Ops
from memwatch_models.loader import Loader
from memwatch_models.weights import Part


class Layout(NamedTuple):
    """What an image becomes. It depends on the image's size alone."""

    #: Takes the place of the placeholder in the prompt. It has one image token for each embedding.
    text: str
    #: Of its pixels. Their first dimension is `pieces` equal parts, which can be encoded apart.
    shape: tuple[int, ...]
    pieces: int
    #: Its embeddings as (rows, columns), where positions have a height and a width (M-RoPE).
    grid: tuple[int, int] | None = None


class Bounds(NamedTuple):
    """The most that any image asks of the encoder."""

    #: Of the largest piece: the shape of its pixels, and its embeddings.
    shape: tuple[int, ...]
    grid: tuple[int, int] | None
    tokens: int
    #: About how many values the tower holds at once for it.
    temporaries: int
    #: In the largest image.
    pieces: int


class VisionFamily(Protocol):
    placeholder: str

    def process(self, image: Image.Image, **options: Any) -> tuple[Layout, NDArray[np.uint8]]:
        """Resizes and cuts an RGB image. Bytes, a quarter the size of floats: `encode` normalises them."""

    def bounds(self) -> Bounds: ...

    def build_tower(self) -> nn.Module:
        """Untrained, with its parameters under the checkpoint's names."""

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
        """For pixels whose channel is the slowest index after the first."""
        settings, x = self.settings, pixels.view(len(pixels), 3, -1).float()
        if settings.do_rescale:
            x *= settings.rescale_factor
        if settings.do_normalize:
            x -= x.new_tensor(settings.image_mean).view(-1, 1)
            x /= x.new_tensor(settings.image_std).view(-1, 1)
        return x.view(pixels.shape).to(dtype)


class _Linear(nn.Module):
    """On our own operations, so that on the CPU a tower's weights stay as narrow as they are stored."""

    def __init__(self, ops: Ops, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._ops, self.weight, self.bias = ops, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return self._ops.linear(rows, self.weight, self.bias).view(*x.shape[:-1], -1)


class _Skip(nn.Module):
    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


@contextmanager
def shallow(tower: nn.Module) -> Iterator[None]:
    """Meanwhile only the first and last blocks run, which reach the peak of them all."""
    stacks = [(stack, list(stack)) for stack in tower.modules() if isinstance(stack, nn.ModuleList)]
    for stack, blocks in stacks:
        for index in range(1, len(blocks) - 1):
            stack[index] = _Skip()
    try:
        yield
    finally:
        for stack, blocks in stacks:
            for index, block in enumerate(blocks):
                stack[index] = block


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def load_tower(build: Callable[[], nn.Module], ops: Ops, load: Loader, dtype: torch.dtype) -> nn.Module:
    # Parameters are never allocated or initialised. Buffers are, since no checkpoint has them.
    with nn.modules.module.register_module_parameter_registration_hook(_without_memory):
        tower = build().eval()
    for path, module in list(tower.named_modules()):
        parts = {n: Part(f"{path}.{n}", tuple(p.shape)) for n, p in module.named_parameters(recurse=False)}
        if isinstance(module, nn.Linear):
            bias = load(parts["bias"]) if "bias" in parts else None
            tower.set_submodule(path, _Linear(ops, load(parts["weight"]), bias))
            continue
        for name, part in parts.items():
            setattr(module, name, nn.Parameter(load(part, dtype=dtype), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, load.constant(buffer))
    return tower
