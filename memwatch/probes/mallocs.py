"""Reads what the process's malloc has handed out and mapped, whether it is glibc, jemalloc or tcmalloc."""

from __future__ import annotations

import ctypes
from contextlib import closing
from typing import Any

from memwatch.errors import UnreadableError
from memwatch.probes.heap import HeapProbe
from memwatch.probes.host import HostProbe
from memwatch.probes.libc import process_library


def in_use_and_mapped_bytes(host: HostProbe) -> tuple[int, int]:
    """Returns both sizes. Raises `UnreadableError` for a malloc that keeps no count, such as mimalloc."""
    try:
        with closing(HeapProbe(host)) as heap:
            return heap.in_use_bytes(), heap.mapped_bytes()
    except UnreadableError:
        process = process_library()
        if hasattr(process, "mallctl"):
            return _jemalloc(process.mallctl)
        if hasattr(process, "MallocExtension_GetNumericProperty"):
            return _tcmalloc(process.MallocExtension_GetNumericProperty)
        raise


def _jemalloc(mallctl: Any) -> tuple[int, int]:
    value, length = ctypes.c_size_t(1), ctypes.c_size_t(ctypes.sizeof(ctypes.c_size_t))

    def read(name: str) -> int:
        if mallctl(name.encode(), ctypes.byref(value), ctypes.byref(length), None, ctypes.c_size_t(0)):
            raise UnreadableError("this jemalloc was built without statistics")
        return value.value

    mallctl(b"epoch", None, None, ctypes.byref(value), length)  # This refreshes its statistics.
    return read("stats.allocated"), read("stats.mapped") + read("stats.retained")


def _tcmalloc(get_property: Any) -> tuple[int, int]:
    def read(name: str) -> int:
        if not get_property(name.encode(), ctypes.byref(value := ctypes.c_size_t())):
            raise UnreadableError(f"this tcmalloc does not report {name}")
        return value.value

    return read("generic.current_allocated_bytes"), read("generic.heap_size")
