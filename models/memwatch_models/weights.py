"""Reads weights straight into memory that the runtime provides, one tensor at a time."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from memwatch.errors import MemwatchError
from memwatch_models.hub import weight_files

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
_STORED = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# Vision-language checkpoints nest their parts in several ways. We ask for one spelling.
_DECODER_PREFIX = re.compile(r"^model\.(text_model|language_model)\.")
_VISION_PREFIX = re.compile(r"^model\.(?=visual\.|vision_model\.|connector\.)")


class Part(NamedTuple):
    """A stored tensor, or a rank's share of it."""

    name: str
    #: Of the whole tensor.
    shape: tuple[int, ...]
    span: range | None = None
    axis: int = 0

    @property
    def selection(self) -> tuple[slice, ...]:
        return (
            ()
            if self.span is None
            else (slice(None),) * self.axis + (slice(self.span.start, self.span.stop),)
        )

    @property
    def own_shape(self) -> tuple[int, ...]:
        if self.span is None:
            return self.shape
        return *self.shape[: self.axis], len(self.span), *self.shape[self.axis + 1 :]


class Source(Protocol):
    def dtype(self, name: str) -> torch.dtype: ...

    def read_into(self, part: Part, target: Tensor) -> None: ...

    def differs(self, part: Part, other: Part) -> bool:
        """Whether `part` is stored, with other values than `other`."""

    def check_all_used(self) -> None: ...


class _Stored(NamedTuple):
    path: Path
    key: str
    dtype: str


class Checkpoint:
    def __init__(self, folder: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        self._stored: dict[str, _Stored] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is no dictionary)
                        name = _VISION_PREFIX.sub("", _DECODER_PREFIX.sub("model.", key))
                        self._stored[name] = _Stored(path, key, file.get_slice(key).get_dtype())
            except (OSError, SafetensorError) as error:
                raise MemwatchError(f"{path} is missing, cut short or damaged: {error}") from error
        self._unused = {name for name in self._stored if not name.endswith("inv_freq")}
        self._total = len(self._unused)
        self._progress = progress

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._stored:
            raise MemwatchError(f"the checkpoint has no tensor {name}")
        if (stored := self._stored[name].dtype) not in _STORED:
            raise MemwatchError(f"{name} is stored as {stored}; only F32, BF16 and F16 are supported")
        return _STORED[stored]

    def read_into(self, part: Part, target: Tensor) -> None:
        target.copy_(self._mapped(part))
        self._progress(self._total - len(self._unused), self._total)

    def differs(self, part: Part, other: Part) -> bool:
        return part.name in self._stored and not torch.equal(self._mapped(part), self._mapped(other))

    def check_all_used(self) -> None:
        if self._unused:
            raise MemwatchError(
                f"the checkpoint has {len(self._unused)} tensors that config.json does not account for, "
                f"such as {min(self._unused)}; leaving them out would change the answers"
            )

    def _mapped(self, part: Part) -> Tensor:
        """A view of the file, so that only this rank's share is read.

        The file is mapped anew for each tensor, or all of it would stay resident beside our copy.
        """
        stored = self._stored[part.name]
        with safe_open(stored.path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored.key)
        if tensor.shape != part.shape:
            raise MemwatchError(
                f"{stored.key} has shape {[*tensor.shape]}, but config.json implies {[*part.shape]}"
            )
        self._unused.discard(part.name)
        return tensor[part.selection]


class RandomWeights:
    """For `--load-format dummy`. Each part is seeded by its name and place."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def read_into(self, part: Part, target: Tensor) -> None:
        if "norm" in part.name and part.name.endswith("weight"):
            target.fill_(1)
        else:
            seed = zlib.crc32(f"{part.name}{part.span}".encode())
            target.uniform_(-0.03, 0.03, generator=torch.Generator(target.device).manual_seed(seed))

    def differs(self, part: Part, other: Part) -> bool:
        return False

    def check_all_used(self) -> None:
        pass


class Loader:
    def __init__(self, source: Source, allocate: Allocate, dtype: torch.dtype | None) -> None:
        """With no `dtype`, weights stay as they are stored."""
        self.source, self.allocate, self._dtype = source, allocate, dtype

    def __call__(self, *parts: Part, dtype: torch.dtype | None = None) -> Tensor:
        """The parts, one under another."""
        stored = {self.source.dtype(part.name) for part in parts}
        dtype = dtype or self._dtype or (stored.pop() if len(stored) == 1 else torch.float32)
        rows = [part.own_shape[0] for part in parts]
        whole = self.allocate((sum(rows), *parts[0].own_shape[1:]), dtype)
        for part, target in zip(parts, whole.split(rows), strict=True):
            self.source.read_into(part, target)
        return whole
