"""Finds where tensors keep their bytes. It uses the program's own torch, from `sys.modules`."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple


class Extent(NamedTuple):
    """The address range of a whole storage. A view keeps all of it alive."""

    device: str
    start: int
    end: int


def is_tensor(value: object) -> bool:
    # `isinstance` would evaluate `__class__` on proxies and lazy modules.
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def storage_of(tensor: Any) -> Any | None:
    """Returns a tensor's storage, or None if it has no single block of memory: meta, empty or sparse."""
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() else None
    except RuntimeError:
        return None


def extent(storage: Any) -> Extent:
    start = storage.data_ptr()
    return Extent(str(storage.device), start, start + storage.nbytes())


def tensor_types() -> frozenset[type]:
    """Returns `Tensor` and all its subclasses."""
    types = [getattr(sys.modules.get("torch"), "Tensor", None)]
    for kind in filter(None, types):
        types += type.__subclasses__(kind)
    return frozenset(filter(None, types))
