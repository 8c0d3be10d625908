"""Loads weights straight into memory that the runtime provides, and can reload them in place."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from memwatch.errors import MemwatchError
from memwatch_models.weights import WeightSlice, WeightSource

#: Returns an uninitialised tensor of a shape and a type.
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Loader:
    """Allocates and reads each weight as a layer's constructor asks for it.

    It remembers where each one went, so that a resume or a weight update can refill the same memory from
    any `WeightSource`. Weights are converted to `dtype`, or with None keep their stored type.
    """

    def __init__(self, source: WeightSource, allocate: Allocate, dtype: torch.dtype | None) -> None:
        self._source, self.allocate, self._dtype = source, allocate, dtype
        self._loaded: list[tuple[WeightSlice, Tensor]] = []
        self._constants: list[tuple[Tensor, Tensor]] = []
        self._tied: list[tuple[WeightSlice, WeightSlice]] = []

    def __call__(self, *parts: WeightSlice, dtype: torch.dtype | None = None) -> Tensor:
        """Loads the slices into one new tensor, concatenated along the first dimension, and returns it."""
        whole = self.allocate(*self._layout(parts, dtype))
        for part, target in zip(parts, whole.split([part.local_shape[0] for part in parts]), strict=True):
            self._source.read_into(part, target)
            self._loaded.append((part, target))
        return whole

    def constant(self, values: Tensor) -> Tensor:
        """Copies a small tensor that no checkpoint has into the weights' memory, and returns the copy."""
        target = self.allocate(tuple(values.shape), values.dtype).copy_(values)
        self._constants.append((values, target))
        return target

    def try_tie(self, part: WeightSlice, other: WeightSlice) -> bool:
        """Ties `part` to `other` unless the source stores other values for it, and returns whether it did.

        Once they are tied, `check` refuses any later source in which they differ.
        """
        if self._source.differs(part, other):
            return False
        self._tied.append((part, other))
        return True

    def finish(self) -> None:
        """Drops the source that was loaded, which would otherwise keep its files open after an update."""
        del self._source

    def check(self, source: WeightSource) -> None:
        """Raises `MemwatchError` unless `source` has each loaded weight, in its shape and a suitable type."""
        for part, target in self._loaded:
            stored = source.dtype(part)
            if self._dtype is None and torch.promote_types(stored, target.dtype) != target.dtype:
                raise MemwatchError(
                    f"{part.name} is stored as {stored}, and would be rounded to the {target.dtype} in use"
                )
        for part, other in self._tied:
            if source.differs(part, other):
                raise MemwatchError(f"{part.name} differs from {other.name}, and the two share their memory")

    def check_finite(self, source: WeightSource) -> None:
        """Raises `MemwatchError` unless this rank's part of `source` is all finite. It writes nothing."""
        for part, target in self._loaded:
            source.check_finite(part, target.dtype)

    def check_equal(self, source: WeightSource) -> None:
        """Raises `MemwatchError` unless `source` has exactly the weights that are in memory."""
        for part, target in self._loaded:
            if not source.holds(part, target):
                raise MemwatchError(f"{part.name} has other values")

    def refill(self, source: WeightSource) -> None:
        """Overwrites every weight in place from `source`, and restores the constants."""
        for part, target in self._loaded:
            source.read_into(part, target)
        for values, target in self._constants:
            target.copy_(values)

    def checksums(self) -> dict[str, int]:
        """Returns a checksum of each weight as it is in memory, by name."""
        return {part.name: _checksum(target) for part, target in self._loaded}

    def _layout(
        self, parts: tuple[WeightSlice, ...], dtype: torch.dtype | None
    ) -> tuple[tuple[int, ...], torch.dtype]:
        stored = {self._source.dtype(part) for part in parts}
        dtype = dtype or self._dtype or (stored.pop() if len(stored) == 1 else torch.float32)
        return (sum(part.local_shape[0] for part in parts), *parts[0].local_shape[1:]), dtype


class SizeCounter(Loader):
    """A loader for estimates, which reads nothing and lists each tensor's size in bytes in `sizes`."""

    def __init__(self, source: WeightSource, dtype: torch.dtype | None) -> None:
        super().__init__(source, lambda shape, dtype: torch.empty(0), dtype)
        self.sizes: list[int] = []

    def __call__(self, *parts: WeightSlice, dtype: torch.dtype | None = None) -> Tensor:
        shape, dtype = self._layout(parts, dtype)
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        return torch.empty(0)

    def constant(self, values: Tensor) -> Tensor:
        self.sizes.append(values.nbytes)
        return values


def _checksum(tensor: Tensor) -> int:
    """Hashes the integer sums of each row and column, so that only the sums have to leave the device."""
    rows = tensor.view(len(tensor), -1)
    alignment = math.gcd(rows.shape[1], rows.storage_offset()) * rows.itemsize
    word = next(kind for kind in (torch.int64, torch.int32, torch.int16) if alignment % kind.itemsize == 0)
    sums = torch.cat([rows.view(word).sum(axis, dtype=word) for axis in (0, 1)])
    return zlib.crc32(sums.cpu().numpy().data)
