"""Where weights come from: a checkpoint, or a seed."""

import json
import math
import os
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from memwatch.errors import MemwatchError
from memwatch_models.config import ModelConfig
from memwatch_models.hub import weight_files
from memwatch_models.published import is_never_read, weight_name

_BLOCK_VALUES = 1 << 20
_STORED = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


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
    #: It is told how many tensors have been read, and of how many.
    progress: Callable[[int, int], None]

    def dtype(self, part: Part) -> torch.dtype:
        """Raises `MemwatchError` unless the part can be read."""

    def read_into(self, part: Part, target: Tensor) -> None: ...

    def differs(self, part: Part, other: Part) -> bool:
        """Whether `part` is stored, with other values than `other`."""

    def check_all_used(self) -> None: ...

    def check_finite(self, part: Part, dtype: torch.dtype) -> None:
        """Raises `MemwatchError` unless every value of the part is finite once it is in that type."""

    def holds(self, part: Part, values: Tensor) -> bool:
        """Whether reading the part would give exactly these values."""

    def version(self) -> object:
        """Returns a value that changes whenever what can be read may have changed."""


class _Stored(NamedTuple):
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    #: Where its bytes start in the file.
    offset: int
    descriptor: int


class Checkpoint:
    """Keeps its files open, so that it can still read them after they are deleted, renamed or replaced.

    They are read in blocks, never mapped: a mapping counts as resident, and a file cut short under it is
    SIGBUS.
    """

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self._descriptors: list[int] = []
        self._stored = {
            weight_name(stored.key): stored for path in weight_files(folder) for stored in self._open(path)
        }
        self._unused = {name for name in self._stored if not is_never_read(name, config)}
        self._total = len(self._unused)
        self.progress = progress

    def dtype(self, part: Part) -> torch.dtype:
        if (stored := self._stored.get(part.name)) is None:
            raise MemwatchError(f"the checkpoint has no tensor {part.name}")
        if stored.dtype not in _STORED:
            raise MemwatchError(
                f"{part.name} is stored as {stored.dtype}; only F32, BF16 and F16 are supported"
            )
        if stored.shape != part.shape:
            raise MemwatchError(
                f"{stored.key} has shape {[*stored.shape]}, but config.json implies {[*part.shape]}"
            )
        self._unused.discard(part.name)
        return _STORED[stored.dtype]

    def read_into(self, part: Part, target: Tensor) -> None:
        row = 0
        for block in self._blocks(part):
            target[row : row + len(block)].copy_(block)
            row += len(block)
        self.progress(self._total - len(self._unused), self._total)

    def differs(self, part: Part, other: Part) -> bool:
        return part.name in self._stored and not all(
            map(torch.equal, self._blocks(part), self._blocks(other))
        )

    def check_all_used(self) -> None:
        if self._unused:
            raise MemwatchError(
                f"the checkpoint has {len(self._unused)} tensors that config.json does not account for, "
                f"such as {min(self._unused)}; leaving them out would change the answers"
            )

    def check_finite(self, part: Part, dtype: torch.dtype) -> None:
        for block in filter(Tensor.numel, self._blocks(part)):
            extremes = torch.stack(block.aminmax())  # Both are NaN if any value is.
            if not extremes.isfinite().all():
                raise MemwatchError(f"{part.name} has values that are not finite")
            if not extremes.to(dtype).isfinite().all():
                raise MemwatchError(f"{part.name} has values that are not finite in the {dtype} in use")
        self.progress(self._total - len(self._unused), self._total)

    def holds(self, part: Part, values: Tensor) -> bool:
        row = 0
        for block in self._blocks(part):
            held = values[row : row + len(block)].cpu()
            if not torch.equal(*(x.contiguous().view(torch.uint8) for x in (held, block.to(held.dtype)))):
                return False
            row += len(block)
        self.progress(self._total - len(self._unused), self._total)
        return True

    def version(self) -> object:
        try:
            return [
                (x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(os.fstat, self._descriptors)
            ]
        except OSError as error:  # A network file system does not keep what another machine deletes.
            raise MemwatchError(f"its files can no longer be read: {error.strerror}") from error

    def _open(self, path: Path) -> list[_Stored]:
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:  # Which checks every offset and length.
                header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
                descriptor = os.dup(file.fileno())
        except (OSError, ValueError, SafetensorError) as error:
            raise MemwatchError(f"{path} is missing, cut short or damaged: {error}") from error
        weakref.finalize(self, os.close, descriptor)
        self._descriptors.append(descriptor)
        return [
            _Stored(path, key, x["dtype"], tuple(x["shape"]), 8 + size + x["data_offsets"][0], descriptor)
            for key, x in header.items()
            if key != "__metadata__"
        ]

    def _blocks(self, part: Part) -> Iterator[Tensor]:
        """The part's rows, a few at a time. Each block lasts until the next is asked for."""
        dtype, stored = self.dtype(part), self._stored[part.name]
        rows = part.span if part.span is not None and part.axis == 0 else range(part.shape[0])
        width = math.prod(part.shape[1:])
        buffer = torch.empty(min(len(rows), max(1, _BLOCK_VALUES // width)), *part.shape[1:], dtype=dtype)
        try:
            for start in range(0, len(rows), len(buffer)):
                block = buffer[: len(rows) - start]
                offset = stored.offset + (rows.start + start) * width * dtype.itemsize
                target = block.view(-1).view(torch.uint8).numpy().data
                if os.preadv(stored.descriptor, [target], offset) != block.nbytes:
                    raise MemwatchError(f"{stored.path} was cut short while it was being read")
                yield block[part.selection] if part.axis else block
        except OSError as error:
            raise MemwatchError(f"cannot read {stored.path}: {error.strerror}") from error


class RandomWeights:
    """For `--load-format dummy`. Each part is seeded by its name and place."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.progress: Callable[[int, int], None] = lambda done, total: None

    def dtype(self, part: Part) -> torch.dtype:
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

    def check_finite(self, part: Part, dtype: torch.dtype) -> None:
        pass

    def holds(self, part: Part, values: Tensor) -> bool:
        self.read_into(part, again := torch.empty_like(values))
        return torch.equal(again, values)

    def version(self) -> object:
        return None
