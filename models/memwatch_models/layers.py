"""The layers that decoders share. Weights are plain tensors; activations are [tokens, features]."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from memwatch_kernels.ops import Ops
from memwatch_models.config import ModelConfig
from memwatch_models.weights import Loader


class Step(NamedTuple):
    """What every layer needs to know of the batch."""

    cos: Tensor
    sin: Tensor
    #: (layer, q, k, v): stores k and v in that layer's pages, and attends.
    attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Linear:
    """One or more projections of the same input, given by name and width, fused into one."""

    def __init__(self, ops: Ops, load: Loader, outputs: Mapping[str, int], inputs: int, bias: bool) -> None:
        self._ops = ops
        self.weight = load.stacked({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
        self.bias = load.stacked({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self.weight, self.bias)


class RmsNorm:
    def __init__(self, ops: Ops, load: Loader, name: str, size: int, eps: float) -> None:
        self._ops, self._eps = ops, eps
        self.weight = load.tensor(f"{name}.weight", size)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """`add` is first added to `x`, in place."""
        return self._ops.rms_norm(x, self.weight, self._eps, add)


class SelfAttention:
    def __init__(self, ops: Ops, load: Loader, name: str, config: ModelConfig, layer: int) -> None:
        self._ops, self._layer, self._size = ops, layer, config.head_size
        self._heads = [config.heads, config.kv_heads, config.kv_heads]
        widths = {f"{name}.{x}_proj": n * self._size for x, n in zip("qkv", self._heads, strict=True)}
        self.qkv = Linear(ops, load, widths, config.hidden_size, config.qkv_bias)
        out = {f"{name}.o_proj": config.hidden_size}
        self.out = Linear(ops, load, out, config.heads * self._size, config.out_bias)
        self.qk_norms = [
            RmsNorm(ops, load, f"{name}.{x}_norm", self._size, config.norm_eps)
            for x in "qk"
            if config.qk_norm
        ]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = self.qkv(x).view(x.shape[0], -1, self._size).split_with_sizes(self._heads, 1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q.contiguous()), self.qk_norms[1](k.contiguous())
        self._ops.rope(q, step.cos, step.sin)
        self._ops.rope(k, step.cos, step.sin)
        return self.out(step.attend(self._layer, q, k, v).flatten(1))


class GatedMlp:
    def __init__(self, ops: Ops, load: Loader, name: str, config: ModelConfig) -> None:
        self._ops = ops
        hidden, inner = config.hidden_size, config.intermediate_size
        widths = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = Linear(ops, load, widths, hidden, config.mlp_bias)
        self.down = Linear(ops, load, {f"{name}.down_proj": hidden}, inner, config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._ops.silu_mul(self.gate_up(x)))
