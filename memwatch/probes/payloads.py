"""Measures the memory and references of tensors, arrays and images, which Python itself does not report."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from memwatch.probes.tensors import Extent, extent, storage_of


class Payload(NamedTuple):
    """What one object holds beyond what `sys.getsizeof` and the garbage collector show."""

    size: int = 0
    device: str = "cpu"
    #: How many tensors and autograd nodes it consists of. Each also has some native memory.
    parts: int = 0
    #: Objects that it keeps alive.
    references: tuple[Any, ...] = ()
    #: The storages that `size` is made of.
    storages: tuple[Extent, ...] = ()


class Payloads:
    """Reads payloads for one census. Each storage counts for the first object that is found to hold it."""

    def __init__(self) -> None:
        self._storages: set[Extent] = set()
        self._nodes: set[Any] = set()

    def reader(self, kind: type) -> Callable[[Any], Payload] | None:
        """Returns the function that reads the payload of objects of this type, or None if they have none.

        A library's types are recognised only if the program has imported it.
        """
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        readers: list[tuple[Any, Callable[[Any], Payload]]] = [
            (getattr(torch, "Tensor", ()), self._tensor),
            (getattr(torch, "UntypedStorage", ()), self._storage),
            (getattr(numpy, "ndarray", ()), _array),
            (mmap.mmap, lambda mapping: Payload(0 if mapping.closed else len(mapping))),
        ]
        if kind.__name__ == "ImagingCore":  # This type holds a Pillow image's pixels.
            return lambda core: Payload(core.size[0] * core.size[1] * (1 if core.mode in "1LP" else 4))
        return next((read for base, read in readers if issubclass(kind, base)), None)

    def _storage(self, storage: Any) -> Payload:
        device, start, end = found = extent(storage)
        if not start or found in self._storages:
            return Payload(0, device)
        self._storages.add(found)
        return Payload(end - start, device, storages=(found,))

    def _tensor(self, tensor: Any) -> Payload:
        held, nodes = [tensor], len(self._nodes)
        if tensor.requires_grad:
            held += (
                self._saved(tensor.grad_fn) if tensor.grad_fn else [tensor.grad] * (tensor.grad is not None)
            )
        found = [self._storage(storage) for storage in map(storage_of, held) if storage is not None]
        device = max(found, default=Payload()).device
        storages, parts = (
            tuple(x for each in found for x in each.storages),
            len(held) + len(self._nodes) - nodes,
        )
        base = () if tensor._base is None else (tensor._base,)  # A view keeps that tensor's object too.
        return Payload(sum(each.size for each in found), device, parts, base, storages)

    def _saved(self, last: Any) -> Iterator[Any]:
        """Yields the tensors that an autograd graph keeps for its backward pass, apart from parameters."""
        pending = [last]
        while pending:
            if (node := pending.pop()) is None or node in self._nodes:
                continue
            self._nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            for name in dir(type(node)):
                if name.startswith("_raw_saved_"):
                    with suppress(RuntimeError):  # Backward has run, and freed it.
                        raw = getattr(node, name)
                        # Reading `_saved_*` would run hooks, and so recompute a checkpointed block.
                        kept = [
                            getattr(each, "data", None) for each in (raw if isinstance(raw, tuple) else [raw])
                        ]
                        yield from (
                            x for x in kept if hasattr(x, "untyped_storage") and not self._is_weight(x)
                        )

    @staticmethod
    def _is_weight(tensor: Any) -> bool:
        base = tensor if tensor._base is None else tensor._base
        return type(base).__name__ == "Parameter"


def _array(array: Any) -> Payload:
    """Returns a NumPy array's references. `sys.getsizeof` already counts the data that it owns."""
    items = tuple(array.flat) if array.dtype.kind == "O" else ()
    return Payload(references=items if array.base is None else (array.base, *items))
