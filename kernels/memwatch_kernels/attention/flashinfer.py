"""Causal paged attention on FlashInfer's batch prefill and decode wrappers."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

from memwatch_kernels.attention.base import AttentionShape, PagedBatch
from memwatch_kernels.attention.triton import store
from memwatch_kernels.pages import PAGE_TOKENS

# The other back end, "fa3", is picked by default on Hopper and lacks the masks that images need.
_BACKEND = "fa2"


def workspace_bytes(shape: AttentionShape, multiprocessors: int, max_batch: int) -> int:
    """Room for split-KV attention's partial outputs and their log-sums. Overflow is an error."""
    prefill_rows = shape.heads // shape.kv_heads * (2 * multiprocessors + shape.kv_heads) * 128
    graph_decode_rows = shape.heads * max_batch * (16 + shape.heads // shape.kv_heads)
    return max(128 << 20, max(prefill_rows, graph_decode_rows) * (shape.head_size + 2) * 4)


class FlashInferAttention:
    """Each wrapper allocates 8 MiB on the device and 8 MiB pinned; each graph size needs its own."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, workspace: Tensor) -> None:
        """`workspace` is zeroed bytes. Back ends that never run at the same time may share it."""
        self._shape, self._workspace = shape, workspace
        self._options = {
            "sm_scale": shape.scale,
            "window_left": -1 if shape.window is None else shape.window - 1,
            "q_data_type": dtype,
            "kv_data_type": dtype,
        }
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=_BACKEND)
        self._decode = self._decode_wrapper()
        self._graph_decodes: dict[int, Any] = {}
        self._graph_indices: Tensor | None = None
        self._uploaded = torch.cuda.Event() if workspace.is_cuda else None

    def plan(self, host: PagedBatch, resident: PagedBatch, *, graph: bool = False) -> None:
        self._batch = resident
        page_counts = (host.kv_lengths + PAGE_TOKENS - 1) // PAGE_TOKENS
        # Host tensors: `plan` reads them, and would otherwise wait for the device.
        pages = (
            torch.nn.functional.pad(page_counts.cumsum(0, dtype=torch.int32), (1, 0)),
            host.page_table[torch.arange(host.page_table.shape[1]) < page_counts[:, None]],
            (host.kv_lengths - 1) % PAGE_TOKENS + 1,
        )
        sizes = (self._shape.heads, self._shape.kv_heads, self._shape.head_size, PAGE_TOKENS)
        if self._uploaded is not None:
            self._uploaded.synchronize()  # A plan is uploaded from a pinned buffer that the next reuses.
        if len(host.pages) > len(host.kv_lengths):
            self._active = self._prefill
            self._active.plan(host.query_starts, *pages, *sizes, causal=True, **self._options)
        else:
            self._active = self._graph_wrapper(resident) if graph else self._decode
            self._active.plan(*pages, *sizes, **self._options)
        if self._uploaded is not None:
            self._uploaded.record(torch.cuda.current_stream(self._workspace.device))

    def __call__(self, q: Tensor, new: tuple[Tensor, ...], cache: Tensor) -> Tensor:
        store(new, self._batch, cache)
        out: Tensor = self._active.run(q.contiguous(), (cache[:, 0], cache[:, 1]))
        return out

    def _decode_wrapper(self, **graph_options: Any) -> Any:
        # The plain decode kernel has no variant for groups of 5 or 7, and is slower from 4 up.
        tensor_cores = self._shape.heads // self._shape.kv_heads >= 4
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, "NHD", use_tensor_cores=tensor_cores, backend=_BACKEND, **graph_options
        )

    def _graph_wrapper(self, resident: PagedBatch) -> Any:
        size, table = len(resident.kv_lengths), resident.page_table
        if size not in self._graph_decodes:
            # The largest graph is captured first, so the later ones all share its index buffer.
            if self._graph_indices is None or len(self._graph_indices) < table.numel():
                self._graph_indices = table.new_zeros(table.numel())
            self._graph_decodes[size] = self._decode_wrapper(
                use_cuda_graph=True,
                paged_kv_indptr_buffer=table.new_zeros(size + 1),
                paged_kv_indices_buffer=self._graph_indices,
                paged_kv_last_page_len_buffer=table.new_zeros(size),
            )
        return self._graph_decodes[size]
