"""The C functions of this process, as its own code would call them."""

import ctypes
from functools import cache


@cache
def process_library() -> ctypes.PyDLL:
    """Calls keep the GIL. It is made once, since each `PyDLL` leaves garbage that a check would see."""
    library = ctypes.PyDLL(None)
    library.malloc.restype = library.fmemopen.restype = ctypes.c_void_p
    library.free.argtypes = (ctypes.c_void_p,)
    return library


@cache
def glibc() -> ctypes.PyDLL:
    """glibc's own functions, whatever is preloaded. Calls keep the GIL. Raises `OSError`."""
    return ctypes.PyDLL("libc.so.6")


@cache
def blocking_library() -> ctypes.CDLL:
    """For calls that may take a while: they release the GIL, and set `ctypes.get_errno`."""
    return ctypes.CDLL(None, use_errno=True)
