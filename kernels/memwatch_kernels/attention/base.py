"""What every attention back end is given, and what it must do."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from memwatch_kernels.pages import PAGE_TOKENS

_NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class AttentionShape:
    """What the layers of one KV group have in common."""

    heads: int
    kv_heads: int
    head_size: int
    #: A token sees this many tokens, itself included. None for all before it.
    window: int | None = None

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def reach(self) -> int:
        """The window as a number that a kernel can compare ages with."""
        return min(self.window or _NO_WINDOW, _NO_WINDOW)

    def page_shape(self) -> tuple[int, ...]:
        """One layer's share of a page: keys, then values."""
        return 2, PAGE_TOKENS, self.kv_heads, self.head_size


class PagedBatch(NamedTuple):
    """Where a step's tokens belong. Each sequence's new tokens are the last of its KV."""

    #: int32 [sequences + 1]: where each sequence's new tokens start among the step's.
    query_starts: Tensor
    #: int32 [sequences], counting the new tokens.
    kv_lengths: Tensor
    #: int32 [sequences, width]. Entries past the end, or wholly outside the window, are the null page.
    page_table: Tensor
    #: int64 [tokens]: the page, and the place in it, of each new token.
    pages: Tensor
    offsets: Tensor

    def to(self, device: torch.device) -> "PagedBatch":
        return PagedBatch(*(tensor.to(device, non_blocking=True) for tensor in self))


class Attention(Protocol):
    def plan(self, host: PagedBatch, resident: PagedBatch, *, graph: bool = False) -> None:
        """Prepares a step, given the batch both on the host and on the device.

        With `graph`, the step is a decode whose `resident` tensors keep their addresses, and a graph
        captured after one such plan must replay correctly after any other of the same size.
        """

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensor:
        """Stores k and v in one layer's `cache` [pages, *page_shape], and attends.

        q, k and v are [tokens, heads, size], dense within a token. Returns a dense tensor like q.
        """


def store(batch: PagedBatch, k: Tensor, v: Tensor, cache: Tensor) -> None:
    cache[:, 0].index_put_((batch.pages, batch.offsets), k.to(cache.dtype))
    cache[:, 1].index_put_((batch.pages, batch.offsets), v.to(cache.dtype))
