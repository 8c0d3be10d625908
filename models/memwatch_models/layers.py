"""The layers that decoders share. Weights are plain tensors; activations are [tokens, features]."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from memwatch_kernels.ops import Ops
from memwatch_models.config import ModelConfig
from memwatch_models.loader import Loader
from memwatch_models.sharding import Shard, scaled
from memwatch_models.weights import Part

#: (layer, q, k, v): stores k and v in that layer's pages, and attends.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Kit(NamedTuple):
    """What every layer is built from."""

    config: ModelConfig
    shard: Shard
    ops: Ops
    load: Loader


class Step(NamedTuple):
    """What every layer needs to know of the batch."""

    cos: Tensor
    sin: Tensor
    attend: Attend


class FanOut:
    """Projections of the hidden state, fused into one. Each rank computes its own outputs."""

    def __init__(self, kit: Kit, outputs: Mapping[str, tuple[int, range]], bias: bool) -> None:
        """`outputs` gives each projection's name, whole width, and this rank's part of it."""
        self._ops, hidden, named = kit.ops, kit.config.hidden_size, outputs.items()
        self.weight = kit.load(*(Part(f"{name}.weight", (rows, hidden), own) for name, (rows, own) in named))
        self.bias = (
            kit.load(*(Part(f"{name}.bias", (rows,), own) for name, (rows, own) in named)) if bias else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self.weight, self.bias)


class FanIn:
    """A projection back to the hidden state. Each rank has some of the inputs, and the results are added."""

    def __init__(self, kit: Kit, name: str, inputs: int, own: range, bias: bool) -> None:
        self._ops, self._all_reduce, hidden = kit.ops, kit.shard.all_reduce, kit.config.hidden_size
        self.weight = kit.load(Part(f"{name}.weight", (hidden, inputs), own, axis=1))
        loaded = kit.load(Part(f"{name}.bias", (hidden,))) if bias else None
        self.bias = loaded if kit.shard.rank == 0 else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._all_reduce(self._ops.linear(x, self.weight, self.bias))


class RmsNorm:
    def __init__(self, kit: Kit, name: str, size: int) -> None:
        self._ops, self._eps = kit.ops, kit.config.norm_eps
        self.weight = kit.load(Part(f"{name}.weight", (size,)))

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """`add` is first added to `x`, in place."""
        return self._ops.rms_norm(x, self.weight, self._eps, add)


class SelfAttention:
    def __init__(self, kit: Kit, name: str, layer: int) -> None:
        config, shard, size = kit.config, kit.shard, kit.config.head_size
        self._ops, self._layer, self._size = kit.ops, layer, size
        self._heads = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        queries = config.heads * size, scaled(shard.heads, size)
        keys = config.kv_heads * size, scaled(shard.kv_heads, size)
        outputs = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = FanOut(kit, outputs, config.qkv_bias)
        self.out = FanIn(kit, f"{name}.o_proj", *queries, config.out_bias)
        self.qk_norms = [RmsNorm(kit, f"{name}.{x}_norm", size) for x in "qk" if config.qk_norm]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = self.qkv(x).view(x.shape[0], -1, self._size).split_with_sizes(self._heads, 1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q.contiguous()), self.qk_norms[1](k.contiguous())
        self._ops.rope(q, step.cos, step.sin)
        self._ops.rope(k, step.cos, step.sin)
        return self.out(step.attend(self._layer, q, k, v).flatten(1))


class GatedMlp:
    def __init__(self, kit: Kit, name: str) -> None:
        self._ops, inner = kit.ops, (kit.config.intermediate_size, kit.shard.inner)
        self.gate_up = FanOut(
            kit, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, kit.config.mlp_bias
        )
        self.down = FanIn(kit, f"{name}.down_proj", *inner, kit.config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._ops.silu_mul(self.gate_up(x)))
