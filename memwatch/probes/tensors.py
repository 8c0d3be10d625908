"""Where tensors keep their bytes. torch is the program's own, found through `sys.modules`."""

from __future__ import annotations

import gc
import sys
from typing import Any, NamedTuple

from memwatch.ledger import HOST


class Extent(NamedTuple):
    """The addresses of a whole storage: a view pins all of it."""

    device: str
    start: int
    end: int
    #: Shared memory, which the kernel counts apart from mapped files.
    shared: bool


def is_tensor(value: object) -> bool:
    # Not isinstance, which would evaluate `__class__` on proxies and lazy modules.
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def extent(tensor: Any) -> Extent | None:
    """None for a tensor with no memory of its own, or none in one piece: meta, empty, sparse."""
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:
        return None
    if not start:
        return None
    if tensor.is_cpu:
        return Extent(HOST, start, start + storage.nbytes(), storage.is_shared())
    return Extent(str(tensor.device), start, start + storage.nbytes(), False)


def live_tensors() -> list[Any]:
    """Every tensor that the garbage collector tracks. Takes about 0.1 s: never inside a step."""
    return [value for value in gc.get_objects() if is_tensor(value)] if "torch" in sys.modules else []
