"""Which part of the model each tensor-parallel rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from memwatch_models.config import ModelConfig

# Widths are cut at multiples of this where they can be, which the vector kernels need.
_GRAIN = 16


class Exchange(NamedTuple):
    """A collective, in as much detail as a rank needs to take part without having computed anything."""

    kind: Literal["all_reduce", "all_gather", "share"]
    values: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Shard:
    rank: int
    size: int
    heads: range
    kv_heads: range
    #: Adds a tensor over all ranks, in place, and returns it.
    all_reduce: Callable[[Tensor], Tensor]
    #: Every rank's tensor, all of one shape, in order of rank.
    all_gather: Callable[[Tensor], list[Tensor]]

    def inner(self, width: int) -> range:
        """This rank's part of an MLP."""
        grain = _GRAIN if width % _GRAIN == 0 and width >= _GRAIN * self.size else 1
        return scaled(_part(width // grain, self.rank, self.size), grain)

    def vocab(self, tokens: int) -> range:
        return _part(tokens, self.rank, self.size)


def shard_of(
    config: ModelConfig,
    rank: int = 0,
    size: int = 1,
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x,
    all_gather: Callable[[Tensor], list[Tensor]] = lambda x: [x],
) -> Shard:
    """`size` must not be more than the number of query heads. Earlier ranks get the larger parts."""
    group = config.heads // config.kv_heads
    if size <= config.kv_heads:
        kv_heads = _part(config.kv_heads, rank, size)
        heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:  # Several ranks each keep a copy of one KV head, and divide its query heads.
        kv_head = next(i for i in range(config.kv_heads) if rank in _part(size, i, config.kv_heads))
        sharers = _part(size, kv_head, config.kv_heads)
        own = _part(group, rank - sharers.start, len(sharers))
        kv_heads = range(kv_head, kv_head + 1)
        heads = range(kv_head * group + own.start, kv_head * group + own.stop)
    return Shard(rank, size, heads, kv_heads, all_reduce, all_gather)


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def vocab_widths(config: ModelConfig, size: int) -> list[int]:
    return [len(_part(config.vocab_size, rank, size)) for rank in range(size)]


def _part(count: int, index: int, parts: int) -> range:
    each, extra = divmod(count, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))
