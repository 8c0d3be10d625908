"""What every attention back end is given, and what it must do."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from memwatch_kernels.pages import PAGE_TOKENS
from memwatch_kernels.transfers import upload

_NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class AttentionShape:
    """What the layers of one KV group have in common."""

    heads: int
    kv_heads: int
    head_size: int
    #: A token sees this many tokens back, itself included. None for all before it.
    window: int | None = None
    #: Of the scores. None for the usual inverse root of the head size.
    scaling: float | None = None
    #: Latent attention stores only keys, whose first this many numbers are also the values.
    latent: int | None = None
    #: With `blocks`, tokens may see later ones. With `cross`, the keys are not the tokens' own.
    mask: Literal["causal", "blocks", "cross"] = "causal"

    @property
    def scale(self) -> float:
        return self.scaling or float(self.head_size**-0.5)

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def reach(self) -> int:
        """The window as a number that a kernel can compare ages with."""
        return min(self.window or _NO_WINDOW, _NO_WINDOW)

    def page_shape(self) -> tuple[int, ...]:
        """One layer's share of a page: keys, then any values."""
        return 1 if self.latent else 2, PAGE_TOKENS, self.kv_heads, self.head_size


class PagedBatch(NamedTuple):
    """Where a step's tokens belong. In self-attention, each sequence's new tokens are the last of its KV."""

    #: int32 [sequences + 1]: where each sequence's new tokens start among the step's.
    query_starts: Tensor
    #: int32 [sequences], counting the new tokens.
    kv_lengths: Tensor
    #: int32 [sequences, width]. Entries past the end, or wholly outside the window, are the null page.
    page_table: Tensor
    #: int64 [tokens]: the page, and the place in it, of each new token. Cross-attention has none.
    pages: Tensor
    offsets: Tensor
    #: int32 [tokens]: each sees the keys before this index. It never falls within a sequence.
    ends: Tensor
    #: int32, like `page_table`: how many keys each page holds. Only cross-attention has any columns.
    fills: Tensor

    def to(self, device: torch.device) -> "PagedBatch":
        return PagedBatch(*(upload(tensor, device) for tensor in self))


class Attention(Protocol):
    def plan(self, host: PagedBatch, resident: PagedBatch, *, graph: bool = False) -> None:
        """Prepares a step, given the batch both on the host and on the device.

        With `graph`, the step is a decode whose `resident` tensors keep their addresses, and a graph
        captured after one such plan must replay correctly after any other of the same size.
        """

    def __call__(self, q: Tensor, new: tuple[Tensor, ...], cache: Tensor) -> Tensor:
        """Stores the `new` keys and values in one layer's `cache` [pages, *page_shape], and attends.

        Latent attention has no new values, and cross-attention nothing new at all. Each tensor is
        [tokens, heads, size], dense within a token. The result is dense, and zero where no key is seen.
        """


def store(new: tuple[Tensor, ...], pages: Tensor, offsets: Tensor, cache: Tensor) -> None:
    for half, rows in enumerate(new):
        cache[:, half].index_put_((pages, offsets), rows.to(cache.dtype))
