"""DeepSeek's latent attention, over the compressed vectors themselves.

A head's key and value are linear in the token's latent vector. So the key's projection can be applied to
the query, and the value's to the result, and no token's keys or values are ever expanded.
"""

import torch
from torch import Tensor

from memwatch_models.config import Latent
from memwatch_models.layers import (
    ColumnParallelLinear,
    ForwardBatch,
    LayerContext,
    RmsNorm,
    RowParallelLinear,
)
from memwatch_models.sharding import scaled
from memwatch_models.weights import Part

_NORM_EPS = 1e-6  # Whatever the config says of the other norms.


class LatentAttention:
    def __init__(self, kit: LayerContext, name: str, layer: int, sizes: Latent, dtype: torch.dtype) -> None:
        config, heads = kit.config, kit.shard.heads
        self._ops, self._layer, self._sizes, self._heads = kit.ops, layer, sizes, len(heads)

        def per_head(size: int) -> tuple[int, range]:
            return config.heads * size, scaled(heads, size)

        def compression(projection: str, size: int) -> ColumnParallelLinear:
            return ColumnParallelLinear(kit, {f"{name}.{projection}": (size, range(size))}, config.qkv_bias)

        self.compress = compression("kv_a_proj_with_mqa", config.head_size)
        self.norm = RmsNorm(kit, f"{name}.kv_a_layernorm", sizes.rank, _NORM_EPS)
        queries, rank = per_head(sizes.plain_size + sizes.rope_size), sizes.query_rank
        self.query_steps: list[ColumnParallelLinear | RmsNorm] = (
            [ColumnParallelLinear(kit, {f"{name}.q_proj": queries}, False)]
            if rank is None
            else [
                compression("q_a_proj", rank),
                RmsNorm(kit, f"{name}.q_a_layernorm", rank, _NORM_EPS),
                ColumnParallelLinear(kit, {f"{name}.q_b_proj": queries}, False, rank),
            ]
        )
        rows, own = per_head(sizes.plain_size + sizes.value_size)
        self.expansion = kit.load(Part(f"{name}.kv_b_proj.weight", (rows, sizes.rank), own), dtype=dtype)
        self.out = RowParallelLinear(kit, f"{name}.o_proj", *per_head(sizes.value_size), config.out_bias)

    def __call__(self, x: Tensor, step: ForwardBatch) -> Tensor:
        sizes, q = self._sizes, x
        for project in self.query_steps:
            q = project(q)
        q, q_turning = q.view(len(x), self._heads, -1).split_with_sizes(
            [sizes.plain_size, sizes.rope_size], 2
        )
        latent, k_turning = self.compress(x)[:, None].split_with_sizes([sizes.rank, sizes.rope_size], 2)
        to_key, to_value = self.expansion.view(self._heads, -1, sizes.rank).tensor_split(
            [sizes.plain_size], 1
        )
        q = torch.cat([(q.transpose(0, 1) @ to_key).transpose(0, 1), self._turn(q_turning, step)], 2)
        k = torch.cat([self.norm(latent.contiguous()), self._turn(k_turning, step)], 2)
        attended = step.attend(self._layer, q, (k,))
        return self.out((attended.transpose(0, 1) @ to_value.mT).transpose(0, 1).flatten(1).contiguous())

    def _turn(self, x: Tensor, step: ForwardBatch) -> Tensor:
        """Queries and keys are reordered alike, which leaves their products as they were."""
        x = torch.cat([x[..., ::2], x[..., 1::2]], 2) if self._sizes.interleaved else x.contiguous()
        self._ops.rope(x, *step.angles)
        return x
