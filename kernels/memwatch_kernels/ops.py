"""The operations of a decoder layer, in PyTorch: CUDA's implementation and the CPU kernels' reference."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

# Narrow weights are widened this many elements at a time, so that no full-size copy ever exists.
_WIDEN_ELEMENTS = 1 << 20


class Ops(Protocol):
    """Activations are [tokens, features]. Weights may be narrower than they are."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """x @ weight.T + bias."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """Normalises the last dimension. `add` is first added to `x`, in place."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """silu(first half) * second half."""

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotates x [tokens, heads, size] in place by float32 cos and sin [tokens, size / 2]."""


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

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        cos, sin = cos[:, None], sin[:, None]
        first, second = x.chunk(2, dim=2)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))
