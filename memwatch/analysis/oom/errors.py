"""Recognises the exceptions of a failed allocation, and reads the sizes in them."""

from __future__ import annotations

import re

from memwatch.units import parse_bytes

# PyTorch's allocators refuse before any work is queued, so the program can go on.
_REFUSED = re.compile(r"(CUDA|HIP|XPU) out of memory|DefaultCPUAllocator|bad_alloc")
_FROM_A_LIBRARY = re.compile(r"out of memory|_ALLOC_FAILED|Cannot allocate memory")
_REQUESTED = re.compile(r"ried to allocate ([\d.]+ (?:bytes|[KMGT]iB))")
_ALLOWED = re.compile(r"(\d+(?:\.\d+)? (?:bytes|[KMGT]iB)) allowed;")


def is_refused_allocation(error: BaseException) -> bool:
    """Returns whether an allocator refused a request, which leaves the program able to go on."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_REFUSED.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error is any failure to get memory.

    That includes a failure inside CUDA, NCCL or cuBLAS, after which their state cannot be trusted.
    """
    return is_refused_allocation(error) or bool(_FROM_A_LIBRARY.search(str(error)))


def requested_bytes(message: str) -> int | None:
    """Returns the size of the request that failed, if PyTorch's message gives it."""
    found = _REQUESTED.search(message)
    return parse_bytes(found[1]) if found else None


def allowed_bytes(message: str) -> int | None:
    """Returns the cap that `torch.cuda.set_per_process_memory_fraction` set, if the message gives one."""
    found = _ALLOWED.search(message)
    return parse_bytes(found[1]) if found else None
