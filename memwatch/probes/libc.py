"""The C functions of this process, as its own code would call them."""

import ctypes
from functools import cache


@cache
def process_library() -> ctypes.PyDLL:
    """Calls keep the GIL. It is made once, since each `PyDLL` leaves cyclic garbage that a check would see."""
    library = ctypes.PyDLL(None)
    library.malloc.restype = library.fmemopen.restype = ctypes.c_void_p
    library.free.argtypes = (ctypes.c_void_p,)
    return library
