"""Reads weights straight into memory that the runtime provides, and remembers how to do so again."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from memwatch.errors import MemwatchError
from memwatch_models.weights import Part, Source

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Loader:
    def __init__(self, source: Source, allocate: Allocate, dtype: torch.dtype | None) -> None:
        """With no `dtype`, weights stay as they are stored."""
        self._source, self.allocate, self._dtype = source, allocate, dtype
        self._slots: list[tuple[Part, Tensor]] = []
        self._constants: list[tuple[Tensor, Tensor]] = []
        self._tied: list[tuple[Part, Part]] = []

    def __call__(self, *parts: Part, dtype: torch.dtype | None = None) -> Tensor:
        """The parts, one under another."""
        whole = self.allocate(*self._layout(parts, dtype))
        for part, target in zip(parts, whole.split([part.own_shape[0] for part in parts]), strict=True):
            self._source.read_into(part, target)
            self._slots.append((part, target))
        return whole

    def constant(self, values: Tensor) -> Tensor:
        """A small tensor that no checkpoint has, kept beside the weights."""
        target = self.allocate(tuple(values.shape), values.dtype).copy_(values)
        self._constants.append((values, target))
        return target

    def ties(self, part: Part, other: Part) -> bool:
        """Whether `other` can stand for `part`. If so, it must in any later source too."""
        if self._source.differs(part, other):
            return False
        self._tied.append((part, other))
        return True

    def finish(self) -> None:
        """Lets go of the first source, which would otherwise keep its files open after an update."""
        del self._source

    def check(self, source: Source) -> None:
        """Raises `MemwatchError` unless `source` has all that was loaded, in the same shapes and fit
        types.
        """
        for part, target in self._slots:
            stored = source.dtype(part)
            if self._dtype is None and torch.promote_types(stored, target.dtype) != target.dtype:
                raise MemwatchError(
                    f"{part.name} is stored as {stored}, and would be rounded to the {target.dtype} in use"
                )
        for part, other in self._tied:
            if source.differs(part, other):
                raise MemwatchError(f"{part.name} differs from {other.name}, and the two share their memory")

    def check_finite(self, source: Source) -> None:
        """Reads all of this rank's share of `source`, and writes nothing."""
        for part, target in self._slots:
            source.check_finite(part, target.dtype)

    def check_equal(self, source: Source) -> None:
        """Raises `MemwatchError` unless `source` has exactly the weights that are in memory."""
        for part, target in self._slots:
            if not source.holds(part, target):
                raise MemwatchError(f"{part.name} has other values")

    def refill(self, source: Source) -> None:
        """Writes every tensor again, where it is."""
        for part, target in self._slots:
            source.read_into(part, target)
        for values, target in self._constants:
            target.copy_(values)

    def checksums(self) -> dict[str, int]:
        """Of the weights as they are in memory, by name."""
        return {part.name: _checksum(target) for part, target in self._slots}

    def _layout(
        self, parts: tuple[Part, ...], dtype: torch.dtype | None
    ) -> tuple[tuple[int, ...], torch.dtype]:
        stored = {self._source.dtype(part) for part in parts}
        dtype = dtype or self._dtype or (stored.pop() if len(stored) == 1 else torch.float32)
        return (sum(part.own_shape[0] for part in parts), *parts[0].own_shape[1:]), dtype


class SizeCounter(Loader):
    """Loads nothing, and only lists the size of each tensor."""

    def __init__(self, source: Source, dtype: torch.dtype | None) -> None:
        super().__init__(source, lambda shape, dtype: torch.empty(0), dtype)
        self.sizes: list[int] = []

    def __call__(self, *parts: Part, dtype: torch.dtype | None = None) -> Tensor:
        shape, dtype = self._layout(parts, dtype)
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        return torch.empty(0)

    def constant(self, values: Tensor) -> Tensor:
        self.sizes.append(values.nbytes)
        return values


def _checksum(tensor: Tensor) -> int:
    """Each row's and column's bits are added up on the device, at its memory's speed, and the sums hashed."""
    rows = tensor.view(len(tensor), -1)
    place = math.gcd(rows.shape[1], rows.storage_offset()) * rows.itemsize
    word = next(kind for kind in (torch.int64, torch.int32, torch.int16) if place % kind.itemsize == 0)
    sums = torch.cat([rows.view(word).sum(axis, dtype=word) for axis in (0, 1)])
    return zlib.crc32(sums.cpu().numpy().data)
