"""A rank's weights over its life: where they came from, and how they come back or are replaced."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from memwatch.errors import MemwatchError
from memwatch_models.config import ModelConfig
from memwatch_models.loader import Loader
from memwatch_models.weights import Checkpoint, RandomWeights, Source


def open_source(folder: Path | None, config: ModelConfig, progress: Callable[[int, int], None]) -> Source:
    """With no folder, the seeded random weights."""
    return (
        RandomWeights(getattr(torch, config.dtype))
        if folder is None
        else Checkpoint(folder, config, progress)
    )


class Weights:
    def __init__(
        self,
        loaders: Sequence[Loader],
        tensors: Sequence[Tensor],
        folder: Path | None,
        config: ModelConfig,
        moved: Callable[[], None],
    ) -> None:
        """`tensors` cover all that the loaders allocated."""
        self._loaders, self._tensors, self._config, self._moved = loaders, tensors, config, moved
        self._folder, self._checksums = folder, self._current_checksums()
        #: A copy on the host, held only while the weights are paused.
        self.backup: list[Tensor] = []

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def back_up(self) -> None:
        backup = []
        for tensor in self._tensors:
            backup.append(tensor.to("cpu", copy=True))
            self._moved()
        self.backup = backup

    def drop_backup(self) -> None:
        if self.backup:
            self.backup = []
            ctypes.CDLL(None).malloc_trim(0)  # Or glibc would keep all but the largest tensors' pages.

    def check(self, folder: Path | None) -> Source:
        """Raises `MemwatchError` unless the weights in `folder` could take the place of these."""
        source = open_source(folder, self._config, lambda *_: self._moved())
        for loader in self._loaders:
            loader.check(source)
        source.check_all_used()
        return source

    def check_restorable(self) -> None:
        if not self.backup:
            try:
                self.check(self._folder)
            except MemwatchError as error:
                raise self._changed(str(error)) from error

    def restore(self) -> None:
        """Brings back exactly the weights that were last accepted, or raises `MemwatchError`."""
        if self.backup:
            for tensor, saved in zip(self._tensors, self.backup, strict=True):
                tensor.copy_(saved)
                self._moved()
        else:
            self.check_restorable()
            self.overwrite(self._folder)
        if wrong := [name for name, now in self._current_checksums().items() if now != self._checksums[name]]:
            raise self._changed(f"{wrong[0]} has other values")

    def overwrite(self, folder: Path | None) -> None:
        source = self.check(folder)
        for loader in self._loaders:
            loader.refill(source)

    def accept(self, folder: Path | None) -> None:
        """What `overwrite` wrote is from now on what `restore` brings back."""
        self._folder, self._checksums = folder, self._current_checksums()

    def _current_checksums(self) -> dict[str, int]:
        return {name: value for loader in self._loaders for name, value in loader.checksums().items()}

    def _changed(self, how: str) -> MemwatchError:
        return MemwatchError(
            f"the checkpoint in {self._folder} has changed since it was loaded: {how}. "
            "Put it back, or load other weights with /update_weights_from_disk"
        )
