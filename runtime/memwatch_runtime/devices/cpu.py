"""The CPU as a device: regions are private mappings, and arithmetic is float32."""

import ctypes
import math
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from memwatch.errors import MemwatchError
from memwatch.units import GIB, MIB
from memwatch_kernels.attention.base import Attention, AttentionShape
from memwatch_kernels.attention.cpu import CpuAttention
from memwatch_kernels.attention.reference import TorchAttention
from memwatch_kernels.cpu import library
from memwatch_kernels.cpu.ops import CpuOps
from memwatch_kernels.ops import Ops, TorchOps
from memwatch_runtime.devices.base import Defaults, Dtypes, Region
from memwatch_runtime.devices.host_memory import available_host_bytes
from memwatch_runtime.settings import BackendName, DtypeName

_SLAB_BYTES = 256 * MIB
_ALIGNMENT = 64
# Huge pages spare TLB misses, but round a mapping's last page up by as much as 2 MiB.
_WORTH_HUGE_PAGES = 16 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Mappings:
    """A region's tensors, end to end in mappings of its own. Untouched pages cost nothing."""

    def __init__(self) -> None:
        #: The used part of each mapping, as bytes: far fewer for the ledger to read than the tensors.
        self.used: list[Tensor] = []
        self._slab: mmap.mmap | None = None

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if self._slab is None or len(self.used[-1]) + size > len(self._slab):
            self._slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            self.used.append(torch.empty(0))
            if size >= _WORTH_HUGE_PAGES or len(self.used) > 1:
                with suppress(OSError):  # A kernel may be built without them.
                    self._slab.madvise(mmap.MADV_HUGEPAGE)
        start = len(self.used[-1])
        self.used[-1] = torch.frombuffer(self._slab, dtype=torch.uint8, count=start + size)
        return torch.frombuffer(self._slab, dtype=dtype, count=count, offset=start).view(shape)


class CpuDevice:
    torch_device = torch.device("cpu")
    collectives = "gloo"
    defaults = Defaults(
        max_running_requests=32,
        chunked_prefill_size=512,
        kv_share=0.5,
        kv_bytes=GIB,
        graphs=False,
        image_pieces=1,
    )

    def __init__(self, sharers: int) -> None:
        """`sharers` ranks divide this machine's cores and memory."""
        self._sharers = sharers
        if "OMP_NUM_THREADS" not in os.environ and sharers > 1:
            torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
        # oneDNN would keep a compiled kernel for every size of image that it has seen.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        path = library.best_library()
        self._library = library.load(path) if path else None
        self.ops: Ops = CpuOps(self._library) if self._library else TorchOps()
        kernels = (
            f"{path.stem.removeprefix('lib').upper()} kernels" if path else "PyTorch's slower operations"
        )
        self.description = f"cpu, {torch.get_num_threads()} threads, {kernels}"
        self._regions: defaultdict[Region, _Mappings] = defaultdict(_Mappings)
        # Without these, glibc gives each layer's activations back and the next layer faults them in again.
        self._libc = ctypes.CDLL(None)
        self._libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        self._libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)

    def dtypes(self, asked: DtypeName, stored: str) -> Dtypes:
        # Widening a 16-bit weight as it is read is exact, so float32 needs no wider storage.
        narrow = None if asked in ("auto", "float32") else getattr(torch, asked)
        return Dtypes(weights=narrow, compute=torch.float32, kv=narrow or torch.float32)

    def allocate(self, region: Region, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._regions[region].allocate(shape, dtype)

    def staging_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def tensors(self, region: Region) -> list[Tensor]:
        return self._regions[region].used

    def available_bytes(self) -> int:
        return available_host_bytes() // self._sharers

    def attention(
        self, asked: BackendName, shapes: Sequence[AttentionShape], dtypes: Dtypes, max_batch: int
    ) -> tuple[str, list[Attention]]:
        if asked in ("auto", "cpu") and self._library and all(map(CpuAttention.supports, shapes)):
            return "cpu", [CpuAttention(shape, self._library) for shape in shapes]
        if asked in ("auto", "torch"):
            return "torch", [TorchAttention(shape) for shape in shapes]
        if asked == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
            from memwatch_kernels.attention.triton import TritonAttention

            return "triton", [TritonAttention(shape) for shape in shapes]
        needs = "the compiled kernels, and a head size that divides by 16" if asked == "cpu" else "a GPU"
        raise MemwatchError(f"--attention-backend {asked} needs {needs}")

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def settle(self) -> None:
        self._libc.malloc_trim(0)
