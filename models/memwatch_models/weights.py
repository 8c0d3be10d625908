"""Reads weights straight into memory that the runtime provides, one tensor at a time."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from memwatch.errors import MemwatchError
from memwatch_models.hub import weight_files

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
_STORED = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Source(Protocol):
    def dtype(self, name: str) -> torch.dtype: ...

    def read_into(self, name: str, target: Tensor) -> None: ...

    def differs(self, name: str, other: str) -> bool:
        """Whether `name` is stored, with other values than `other`."""

    def check_all_used(self) -> None: ...


class Checkpoint:
    def __init__(self, folder: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        self._files: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                # Not mapped: the file's pages would stay in the resident set beside our copy of them.
                file = safe_open(path, "pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise MemwatchError(f"{path} is missing, cut short or damaged: {error}") from error
            self._files.update(dict.fromkeys(file.keys(), file))
        self._unused = {name for name in self._files if not name.endswith("rotary_emb.inv_freq")}
        self._total = len(self._unused)
        self._progress = progress

    def dtype(self, name: str) -> torch.dtype:
        if name not in self._files:
            raise MemwatchError(f"the checkpoint has no tensor {name}")
        stored = self._files[name].get_slice(name).get_dtype()
        if stored not in _STORED:
            raise MemwatchError(f"{name} is stored as {stored}; only F32, BF16 and F16 are supported")
        return _STORED[stored]

    def read_into(self, name: str, target: Tensor) -> None:
        tensor = self._files[name].get_tensor(name)
        if tensor.shape != target.shape:
            raise MemwatchError(
                f"{name} has shape {[*tensor.shape]}, but config.json implies {[*target.shape]}"
            )
        target.copy_(tensor)
        self._unused.discard(name)
        self._progress(self._total - len(self._unused), self._total)

    def differs(self, name: str, other: str) -> bool:
        if name not in self._files:
            return False
        self._unused.discard(name)
        return not torch.equal(self._files[name].get_tensor(name), self._files[other].get_tensor(other))

    def check_all_used(self) -> None:
        if self._unused:
            raise MemwatchError(
                f"the checkpoint has {len(self._unused)} tensors that config.json does not account for, "
                f"such as {min(self._unused)}; leaving them out would change the answers"
            )


class RandomWeights:
    """For `--load-format dummy`. Each tensor is seeded by its name."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype

    def read_into(self, name: str, target: Tensor) -> None:
        if "norm" in name:
            target.fill_(1)
        else:
            generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode()))
            target.uniform_(-0.03, 0.03, generator=generator)

    def differs(self, name: str, other: str) -> bool:
        return False

    def check_all_used(self) -> None:
        pass


class Loader:
    def __init__(self, source: Source, allocate: Allocate, dtype: torch.dtype | None) -> None:
        """With no `dtype`, weights stay as they are stored."""
        self.source, self.allocate, self._dtype = source, allocate, dtype

    def tensor(self, name: str, rows: int, *columns: int) -> Tensor:
        return self.stacked({name: rows}, *columns)

    def stacked(self, rows: Mapping[str, int], *columns: int) -> Tensor:
        """Several tensors, given by name and row count, one under another."""
        stored = {self.source.dtype(name) for name in rows}
        dtype = self._dtype or (stored.pop() if len(stored) == 1 else torch.float32)
        whole = self.allocate((sum(rows.values()), *columns), dtype)
        for name, part in zip(rows, whole.split(list(rows.values())), strict=True):
            self.source.read_into(name, part)
        return whole
