"""A decoder's blocks.

Each returns what must still be added to `residual`: the next norm does that as it reads.
"""

import torch
from torch import Tensor

from memwatch_kernels.ops import Fused, PlainBlock
from memwatch_models.experts import MixtureOfExperts
from memwatch_models.latent import LatentAttention
from memwatch_models.layers import (
    ColumnParallelLinear,
    ForwardBatch,
    GatedMlp,
    LayerContext,
    RmsNorm,
    RowParallelLinear,
    SelfAttention,
    head_widths,
)
from memwatch_models.weights import Part


class Block:
    def __init__(self, kit: LayerContext, layer: int, dtype: torch.dtype) -> None:
        name, config = f"model.layers.{layer}", kit.config
        self._add_up, experts = kit.shard.all_reduce, config.experts
        self.attention = (
            LatentAttention(kit, f"{name}.self_attn", layer, config.latent, dtype)
            if config.latent
            else SelfAttention(kit, f"{name}.self_attn", layer)
        )
        self.mlp = (
            MixtureOfExperts(kit, f"{name}.mlp", experts)
            if experts and layer >= experts.first_layer
            else GatedMlp(kit, f"{name}.mlp", config.intermediate_size)
        )
        before = ("input", "pre_feedforward" if config.gemma else "post_attention")
        after = ("post_attention", "post_feedforward") if config.gemma else ()
        self.before, self.after = (
            [RmsNorm(kit, f"{name}.{x}_layernorm", config.hidden_size) for x in names]
            for names in (before, after)
        )
        self._layer, self._fused = layer, self._fuse(kit)

    def _fuse(self, kit: LayerContext) -> Fused | None:
        attention, mlp = self.attention, self.mlp
        if (
            kit.shard.size > 1
            or self.after
            or not (isinstance(attention, SelfAttention) and isinstance(mlp, GatedMlp))
        ):
            return None
        head_norms: list[Tensor | None] = [norm.weight for norm in attention.qk_norms]
        linears = [(x.weight, x.bias) for x in (attention.qkv, attention.out, mlp.gate_up, mlp.down)]
        norms, config = [norm.weight for norm in self.before], kit.config
        return kit.ops.fuse(
            PlainBlock(norms, head_norms or [None, None], linears, config.head_size, config.norm_eps)
        )

    def __call__(self, residual: Tensor, update: Tensor | None, step: ForwardBatch) -> Tensor:
        if (
            self._fused
            and (out := self._fused(residual, update, step.angles, *step.paged(self._layer))) is not None
        ):
            return out
        update = self._add_up(self.attention(self.before[0](residual, update), step))
        update = self.after[0](update) if self.after else update
        update = self._add_up(self.mlp(self.before[1](residual, update)))
        return self.after[1](update) if self.after else update


class CrossBlock:
    """Llama 3.2 Vision's: tokens attend to images. For a prompt with no image it adds exactly zero."""

    def __init__(self, kit: LayerContext, layer: int, dtype: torch.dtype) -> None:
        name, config = f"model.layers.{layer}", kit.config
        self._add_up, self._layer, self._size = kit.shard.all_reduce, layer, config.head_size
        (queries, keys), attention = head_widths(kit), f"{name}.cross_attn"
        self.query = ColumnParallelLinear(kit, {f"{attention}.q_proj": queries}, False)
        self.key_value = ColumnParallelLinear(
            kit, {f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}, False
        )
        self.query_norm, self.key_norm = (RmsNorm(kit, f"{attention}.{x}_norm", self._size) for x in "qk")
        self.out = RowParallelLinear(kit, f"{attention}.o_proj", *queries, False)
        self.mlp = GatedMlp(kit, f"{name}.mlp", config.intermediate_size)
        self.before = [
            RmsNorm(kit, f"{name}.{x}_layernorm", config.hidden_size) for x in ("input", "post_attention")
        ]
        self.gates = kit.load(*(Part(f"{attention}_{x}_gate", (1,)) for x in ("attn", "mlp")), dtype=dtype)

    def keys_and_values(self, image: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.key_value(image).view(len(image), -1, self._size).chunk(2, 1)
        return self.key_norm(k.contiguous()), v

    def __call__(self, residual: Tensor, update: Tensor | None, step: ForwardBatch) -> Tensor:
        gates = self.gates.tanh()
        q = self.query_norm(self.query(self.before[0](residual, update)).view(len(residual), -1, self._size))
        update = self._add_up(self.out(step.attend(self._layer, q, ()).flatten(1))).mul_(gates[0])
        update = self._add_up(self.mlp(self.before[1](residual, update))).mul_(gates[1])
        return update.masked_fill_(~step.after_image, 0)
