"""The layers that decoders share. Weights are plain tensors; activations are [tokens, features]."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from memwatch_kernels.attention.base import Attention
from memwatch_kernels.ops import Ops
from memwatch_models.config import ModelConfig
from memwatch_models.loader import Loader
from memwatch_models.sharding import Shard, scaled
from memwatch_models.weights import Part

#: From a layer to its attention back end, planned for this step, and its pages.
Paged = Callable[[int], tuple[Attention, Tensor]]


class LayerContext(NamedTuple):
    """What every layer is built from."""

    config: ModelConfig
    shard: Shard
    ops: Ops
    load: Loader
    #: Values that every mixture of experts uses in turn.
    workspace: Tensor | None = None


class ForwardBatch(NamedTuple):
    """What every layer needs to know of the batch."""

    #: RoPE's cos and sin: for full attention, and for the layers that have a window.
    angles: tuple[Tensor, Tensor]
    window_angles: tuple[Tensor, Tensor]
    paged: Paged
    #: For cross-attention, bool [tokens, 1]: whether an image has come by then.
    after_image: Tensor

    def attend(self, layer: int, q: Tensor, new: tuple[Tensor, ...]) -> Tensor:
        attention, cache = self.paged(layer)
        return attention(q, new, cache)


class ColumnParallelLinear:
    """Projections of one input, fused. Each rank computes its own outputs."""

    def __init__(
        self,
        kit: LayerContext,
        outputs: Mapping[str, tuple[int, range]],
        bias: bool,
        inputs: int | None = None,
    ) -> None:
        """`outputs` gives each one's name, whole width, and this rank's part.

        The input is the hidden state.
        """
        self._ops, size, named = kit.ops, inputs or kit.config.hidden_size, outputs.items()
        self.weight = kit.load(*(Part(f"{name}.weight", (rows, size), own) for name, (rows, own) in named))
        self.bias = (
            kit.load(*(Part(f"{name}.bias", (rows,), own) for name, (rows, own) in named)) if bias else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self.weight, self.bias)


class RowParallelLinear:
    """A projection back to the hidden state. Each rank has some inputs, so its result is part of a sum."""

    def __init__(self, kit: LayerContext, name: str, inputs: int, own: range, bias: bool) -> None:
        self._ops, hidden = kit.ops, kit.config.hidden_size
        self.weight = kit.load(Part(f"{name}.weight", (hidden, inputs), own, axis=1))
        loaded = kit.load(Part(f"{name}.bias", (hidden,))) if bias else None
        self.bias = loaded if kit.shard.rank == 0 else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self.weight, self.bias)


class RmsNorm:
    def __init__(self, kit: LayerContext, name: str, size: int, eps: float | None = None) -> None:
        self._ops, self._eps, self._offset = kit.ops, eps or kit.config.norm_eps, float(kit.config.gemma)
        self.weight = kit.load(Part(f"{name}.weight", (size,)))

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """`add` is first added to `x`, in place."""
        return self._ops.rms_norm(x, self.weight, self._eps, add, self._offset)


def head_widths(kit: LayerContext) -> tuple[tuple[int, range], tuple[int, range]]:
    """Of the queries, and of the keys or values: the whole, and this rank's part."""
    config, shard, size = kit.config, kit.shard, kit.config.head_size
    return (config.heads * size, scaled(shard.heads, size)), (
        config.kv_heads * size,
        scaled(shard.kv_heads, size),
    )


class SelfAttention:
    def __init__(self, kit: LayerContext, name: str, layer: int) -> None:
        config, shard, size = kit.config, kit.shard, kit.config.head_size
        self._ops, self._layer, self._size, self._window = kit.ops, layer, size, config.windows[layer]
        self._heads = [len(shard.heads), len(shard.kv_heads), len(shard.kv_heads)]
        queries, keys = head_widths(kit)
        outputs = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = ColumnParallelLinear(kit, outputs, config.qkv_bias)
        self.out = RowParallelLinear(kit, f"{name}.o_proj", *queries, config.out_bias)
        self.qk_norms = [RmsNorm(kit, f"{name}.{x}_norm", size) for x in "qk" if config.qk_norm]

    def __call__(self, x: Tensor, step: ForwardBatch) -> Tensor:
        heads = self.qkv(x).view(x.shape[0], -1, self._size)
        q, k, v = heads.split_with_sizes(self._heads, 1)
        if self.qk_norms:
            q, k = self.qk_norms[0](q.contiguous()), self.qk_norms[1](k.contiguous())
        for turning in (q, k) if self.qk_norms else (heads[:, : -self._heads[2]],):
            self._ops.rope(turning, *(step.window_angles if self._window else step.angles))
        return self.out(step.attend(self._layer, q, (k, v)).flatten(1))


class GatedMlp:
    def __init__(self, kit: LayerContext, name: str, width: int) -> None:
        self._ops, self._gelu, inner = kit.ops, kit.config.gemma, (width, kit.shard.inner(width))
        self.gate_up = ColumnParallelLinear(
            kit, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, kit.config.mlp_bias
        )
        self.down = RowParallelLinear(kit, f"{name}.down_proj", *inner, kit.config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._ops.gate(self.gate_up(x), self._gelu))
