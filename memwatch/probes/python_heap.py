"""Reads Python's own allocator, which serves objects of up to 512 bytes from arenas outside malloc."""

from __future__ import annotations

import ctypes
import re

from memwatch.errors import UnreadableError
from memwatch.probes.libc import process_library

_IN_USE = re.compile(rb"# bytes in allocated blocks += +([\d,]+)")
_ARENAS = re.compile(rb"arenas \* \d+ bytes/arena += +([\d,]+)")


def in_use_and_mapped_bytes() -> tuple[int, int]:
    """Returns both sizes. It calls the C function behind `sys._debugmallocstats`, which only prints."""
    libc, text = process_library(), ctypes.create_string_buffer(16384)
    try:
        report = libc._PyObject_DebugMallocStats
    except AttributeError as error:
        raise UnreadableError("this Python does not export its allocator's figures") from error
    file = ctypes.c_void_p(libc.fmemopen(text, ctypes.c_size_t(len(text) - 1), b"w"))
    in_use = report(file)
    libc.fclose(file)
    if not in_use:  # PYTHONMALLOC=malloc: everything is in malloc's figures.
        return 0, 0
    found = [pattern.search(text.value) for pattern in (_IN_USE, _ARENAS)]
    if not found[0] or not found[1]:
        raise UnreadableError("this Python's allocator gives other figures than pymalloc's")
    return int(found[0][1].replace(b",", b"")), int(found[1][1].replace(b",", b""))
