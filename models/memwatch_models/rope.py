"""Rotary position embedding. Angles are computed for each step, so no table grows with the context."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from memwatch_models.config import Rope


class Rotary:
    def __init__(self, rope: Rope, head_size: int, keep: Callable[[Tensor], Tensor]) -> None:
        speeds = 1.0 / rope.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
        factor, self._gain = rope.factor or 1.0, 1.0
        # Every scaling slows some dimensions by `factor`. `kept` is each one's share that is not slowed.
        kept: Tensor | float = 1.0
        if rope.rope_type == "linear":
            kept = 0.0
        elif rope.rope_type == "llama3":
            kept = _llama3_kept(rope, speeds)
        elif rope.rope_type == "yarn":
            kept, self._gain = _yarn_kept(rope, head_size), _yarn_gain(rope, factor)
        self._speeds = keep(speeds * kept + speeds / factor * (1 - kept))
        sections = torch.tensor(rope.mrope_section or (head_size // 2, 0, 0))
        self._axes = keep(torch.arange(3).repeat_interleave(sections))

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From (time, height, width) for each token, float32 cos and sin: [tokens, head_size / 2]."""
        angles = positions.index_select(1, self._axes).float() * self._speeds
        return angles.cos().mul_(self._gain), angles.sin().mul_(self._gain)


def _llama3_kept(rope: Rope, speeds: Tensor) -> Tensor:
    """By how many turns a dimension makes over the original context."""
    turns = speeds * (rope.original_max_position_embeddings or 0) / math.tau
    few, many = rope.low_freq_factor or 0, rope.high_freq_factor or 0
    return ((turns - few) / max(many - few, 1e-9)).clamp(0, 1)


def _yarn_kept(rope: Rope, head_size: int) -> Tensor:
    """The same idea, but the ramp is linear in the dimension's index."""

    def index_making(turns: float) -> float:
        original = rope.original_max_position_embeddings or 0
        return head_size / 2 * math.log(original / (turns * math.tau), rope.rope_theta)

    fast, slow = index_making(rope.beta_fast or 32), index_making(rope.beta_slow or 1)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_size - 1)
    return 1 - ((torch.arange(head_size // 2) - fast) / (slow - fast or 0.001)).clamp(0, 1)


def _yarn_gain(rope: Rope, factor: float) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
