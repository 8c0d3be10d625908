"""The Python side of attention.c."""

import ctypes

import torch
from torch import Tensor

from memwatch_kernels.attention.base import AttentionShape, PagedBatch
from memwatch_kernels.cpu.library import TYPES, VECTOR, AttentionPlan

_MAX_HEAD_SIZE = 576  # This must equal MAX_SIZE in attention.c.


class CpuAttention:
    """The CPU back end of paged attention. It makes one C call for each layer, whatever the batch."""

    def __init__(self, shape: AttentionShape, library: ctypes.CDLL) -> None:
        if not self.supports(shape):
            raise ValueError(f"the CPU kernel cannot attend over heads of size {shape.head_size}")
        self._shape, self._library = shape, library
        self._threads = torch.get_num_threads()

    @staticmethod
    def supports(shape: AttentionShape) -> bool:
        """Returns whether the kernel covers this head size."""
        return (
            shape.head_size % VECTOR == shape.value_size % VECTOR == 0 and shape.head_size <= _MAX_HEAD_SIZE
        )

    def plan(self, host: PagedBatch, resident: PagedBatch, *, graph: bool = False) -> None:
        shape = self._shape
        self._batch = resident  # The plan holds pointers into these tensors, so they must stay alive.
        self._plan = AttentionPlan(
            *(tensor.data_ptr() for tensor in resident),
            len(resident.kv_lengths),
            resident.page_table.stride(0),
            *(shape.heads, shape.kv_heads, shape.head_size, shape.value_size, shape.kernel_window),
            *(bool(shape.latent), shape.mask == "cross", shape.scale),
        )
        self.plan_address = ctypes.addressof(self._plan)

    def __call__(self, q: Tensor, new: tuple[Tensor, ...], cache: Tensor) -> Tensor:
        if q.dtype is not torch.float32:
            raise TypeError(f"the CPU kernel computes in float32, not {q.dtype}")
        out = q.new_empty(*q.shape[:2], self._shape.value_size)
        inputs = [n for x in (q, *new) for n in (x.data_ptr(), x.stride(0))] + [0, 0] * (2 - len(new))
        pool = (cache.data_ptr(), cache.stride(0), TYPES[cache.dtype])
        self._library.attention(self.plan_address, *inputs, *pool, out.data_ptr(), self._threads)
        return out
