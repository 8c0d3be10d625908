"""Where tensors keep their bytes. torch is the program's own, found through `sys.modules`."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple


class Extent(NamedTuple):
    """The addresses of a whole storage: a view pins all of it."""

    device: str
    start: int
    end: int


def is_tensor(value: object) -> bool:
    # Not isinstance, which would evaluate `__class__` on proxies and lazy modules.
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def storage_of(tensor: Any) -> Any | None:
    """None for a tensor with no memory of its own, or none in one piece: meta, empty, sparse."""
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() else None
    except RuntimeError:
        return None


def extent(storage: Any) -> Extent:
    start = storage.data_ptr()
    return Extent(str(storage.device), start, start + storage.nbytes())


def tensor_types() -> frozenset[type]:
    """`Tensor` and all its subclasses."""
    types = [getattr(sys.modules.get("torch"), "Tensor", None)]
    for kind in filter(None, types):
        types += type.__subclasses__(kind)
    return frozenset(filter(None, types))
