"""The interface of a decoder's operations other than attention, and their reference in PyTorch."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from memwatch_kernels.attention.base import Attention

# 16-bit weights are converted this many elements at a time, so that no full-size copy ever exists.
_WIDEN_ELEMENTS = 1 << 20


class DenseBlockWeights(NamedTuple):
    """The weights of a block that is a norm, self-attention, a norm and a SiLU MLP."""

    #: The norm before the attention, and the norm before the MLP.
    norms: list[Tensor]
    #: The norms of the queries and of the keys, or two Nones.
    head_norms: list[Tensor | None]
    #: The weight and bias of four projections: QKV, attention's output, gate and up together, and down.
    linears: list[tuple[Tensor, Tensor | None]]
    head_size: int
    eps: float


#: A whole block as one call. It takes the residual, the previous block's output, RoPE's cos and sin, the
#: attention back end and the layer's KV pages. It returns the block's output, which may overwrite the
#: previous one. With a back end that it cannot use, it does nothing and returns None.
FusedBlock = Callable[[Tensor, Tensor | None, tuple[Tensor, Tensor], Attention, Tensor], Tensor | None]


class Ops(Protocol):
    """One device's operations. Activations are [tokens, features], and weights may have a narrower type."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Returns x @ weight.T + bias, in `out` if that is given."""

    def grouped_linear(self, x: Tensor, weights: Tensor, starts: Tensor, out: Tensor) -> None:
        """Multiplies rows `starts[i]` to `starts[i + 1]` of x by `weights[i].T`, for each i, into `out`."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None, offset: float = 0.0
    ) -> Tensor:
        """Normalises the last dimension, and scales by `weight + offset`.

        `add` is first added to `x`, in place.
        """

    def gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        """Applies SiLU, or GELU's tanh form, to the first half of each row, and multiplies by the second."""

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotates x [tokens, heads, size] in place by float32 cos and sin [tokens, size / 2]."""

    def fuse(self, block: DenseBlockWeights) -> FusedBlock | None:
        """Returns the block as one faster call, if the device has one. The weights must then never move."""


class TorchOps:
    """`Ops` in plain PyTorch. Our kernels are tested against it, and fall back on it."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        bias = None if bias is None else bias.to(x.dtype)
        if weight.dtype == x.dtype:
            y = F.linear(x, weight, bias)
        else:
            chunks = weight.split(max(1, _WIDEN_ELEMENTS // weight.shape[1]))
            y = torch.cat([F.linear(x, chunk.to(x.dtype)) for chunk in chunks], dim=1)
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
        if offset:  # In 16 bits, adding the offset would lose most of a small weight.
            return F.rms_norm(x.float(), weight.shape, weight.float() + offset, eps).to(x.dtype)
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)

    def gate(self, gate_up: Tensor, gelu: bool = False) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)).mul_(up)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        cos, sin = cos[:, None], sin[:, None]
        first, second = x.chunk(2, dim=2)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))

    def fuse(self, block: DenseBlockWeights) -> FusedBlock | None:
        return None
