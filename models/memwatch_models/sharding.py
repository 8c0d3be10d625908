"""Decides which part of the model each tensor-parallel rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from memwatch_models.config import ModelConfig

# An MLP is split at multiples of this where possible, because the CPU kernels need whole vectors.
_ALIGNMENT = 16


class Collective(NamedTuple):
    """Describes a collective well enough for a rank whose step has failed to take part with zeros."""

    kind: Literal["all_reduce", "all_gather", "broadcast"]
    #: The number of elements that each rank contributes.
    values: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model, and the collectives that combine it with the other ranks' parts."""

    rank: int
    #: The number of tensor-parallel ranks.
    size: int
    heads: range
    kv_heads: range
    #: Sums a tensor over all ranks, in place, and returns it.
    all_reduce: Callable[[Tensor], Tensor]
    #: Returns every rank's tensor, in order of rank. All must have the same shape.
    all_gather: Callable[[Tensor], list[Tensor]]

    def mlp_range(self, width: int) -> range:
        """Returns this rank's range of an MLP's intermediate features."""
        alignment = _ALIGNMENT if width % _ALIGNMENT == 0 and width >= _ALIGNMENT * self.size else 1
        return scaled(_part(width // alignment, self.rank, self.size), alignment)

    def vocab(self, tokens: int) -> range:
        """Returns this rank's range of a vocabulary of `tokens` entries."""
        return _part(tokens, self.rank, self.size)


def shard_of(
    config: ModelConfig,
    rank: int = 0,
    size: int = 1,
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x,
    all_gather: Callable[[Tensor], list[Tensor]] = lambda x: [x],
) -> Shard:
    """Returns the shard of one rank out of `size`, which must not exceed the number of query heads.

    Where a dimension does not divide evenly, earlier ranks get the larger parts.
    """
    group = config.heads // config.kv_heads
    if size <= config.kv_heads:
        kv_heads = _part(config.kv_heads, rank, size)
        heads = range(kv_heads.start * group, kv_heads.stop * group)
    else:  # Several ranks each keep a copy of one KV head, and divide its query heads.
        kv_head = next(i for i in range(config.kv_heads) if rank in _part(size, i, config.kv_heads))
        sharers = _part(size, kv_head, config.kv_heads)
        local = _part(group, rank - sharers.start, len(sharers))
        kv_heads = range(kv_head, kv_head + 1)
        heads = range(kv_head * group + local.start, kv_head * group + local.stop)
    return Shard(rank, size, heads, kv_heads, all_reduce, all_gather)


def scaled(span: range, factor: int) -> range:
    """Converts a range of groups, such as heads, to the range of their elements."""
    return range(span.start * factor, span.stop * factor)


def vocab_widths(config: ModelConfig, size: int) -> list[int]:
    """Returns the number of logits that each of `size` ranks computes."""
    return [len(_part(config.vocab_size, rank, size)) for rank in range(size)]


def _part(count: int, index: int, parts: int) -> range:
    each, extra = divmod(count, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))
