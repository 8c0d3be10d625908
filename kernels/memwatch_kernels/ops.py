"""A decoder's operations in PyTorch: the reference for our kernels, and what they fall back on."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from memwatch_kernels.attention.base import Attention

# Narrow weights are widened this many elements at a time, so that no full-size copy ever exists.
_WIDEN_ELEMENTS = 1 << 20


class PlainBlock(NamedTuple):
    """The weights of a block that is a norm, self-attention, a norm and a SiLU MLP."""

    norms: list[Tensor]
    #: Of the queries and of the keys, or two Nones.
    head_norms: list[Tensor | None]
    #: With their biases: QKV, out, gate and up, down.
    linears: list[tuple[Tensor, Tensor | None]]
    head_size: int
    eps: float


#: (residual, the last block's update, RoPE's angles, back end, cache) to this block's update, which may
#: overwrite the last. It does nothing and returns None with a back end that it cannot work with.
Fused = Callable[[Tensor, Tensor | None, tuple[Tensor, Tensor], Attention, Tensor], Tensor | None]


class Ops(Protocol):
    """Activations are [tokens, features]. Weights may be narrower than they are."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """x @ weight.T + bias."""

    def grouped_linear(self, x: Tensor, weights: Tensor, starts: Tensor, out: Tensor) -> None:
        """Rows `starts[i]` to `starts[i + 1]` of x, times `weights[i].T`."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None, offset: float = 0.0
    ) -> Tensor:
        """Normalises the last dimension, and scales by `weight + offset`.

        `add` is first added to `x`, in place.
        """

    def gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        """SiLU, or GELU in its tanh form, of the first half, times the second half."""

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotates x [tokens, heads, size] in place by float32 cos and sin [tokens, size / 2]."""

    def fuse(self, block: PlainBlock) -> Fused | None:
        """The block as one operation, if there is a faster one. Its weights must stay where they are."""


class TorchOps:
    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        bias = None if bias is None else bias.to(x.dtype)
        if weight.dtype == x.dtype:
            y = F.linear(x, weight, bias)
        else:
            pieces = weight.split(max(1, _WIDEN_ELEMENTS // weight.shape[1]))
            y = torch.cat([F.linear(x, piece.to(x.dtype)) for piece in pieces], dim=1)
            y = y if bias is None else y.add_(bias)
        return y if out is None else out.copy_(y)

    def grouped_linear(self, x: Tensor, weights: Tensor, starts: Tensor, out: Tensor) -> None:
        for group, (start, end) in enumerate(pairwise(starts.tolist())):
            if start < end:
                self.linear(x[start:end], weights[group], out=out[start:end])

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None, offset: float = 0.0
    ) -> Tensor:
        if add is not None:
            x += add
        if offset:  # In 16 bits the sum would lose most of a small weight.
            return F.rms_norm(x.float(), weight.shape, weight.float() + offset, eps).to(x.dtype)
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)

    def gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)).mul_(up)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        cos, sin = cos[:, None], sin[:, None]
        first, second = x.chunk(2, dim=2)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))

    def fuse(self, block: PlainBlock) -> Fused | None:
        return None
