"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families."""

from collections.abc import Callable

import torch
from torch import Tensor

from memwatch_kernels.ops import Ops
from memwatch_models.config import ModelConfig
from memwatch_models.layers import GatedMlp, RmsNorm, SelfAttention, Step
from memwatch_models.rope import Rotary
from memwatch_models.weights import Loader

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Block:
    def __init__(self, ops: Ops, load: Loader, config: ModelConfig, layer: int) -> None:
        name, norm = f"model.layers.{layer}", (config.hidden_size, config.norm_eps)
        self.attention_norm = RmsNorm(ops, load, f"{name}.input_layernorm", *norm)
        self.attention = SelfAttention(ops, load, f"{name}.self_attn", config, layer)
        self.mlp_norm = RmsNorm(ops, load, f"{name}.post_attention_layernorm", *norm)
        self.mlp = GatedMlp(ops, load, f"{name}.mlp", config)

    def __call__(self, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        """Returns what must still be added to `residual`. The next norm does that as it reads."""
        update = self.attention(self.attention_norm(residual, update), step)
        return self.mlp(self.mlp_norm(residual, update))


class Decoder:
    def __init__(self, ops: Ops, load: Loader, config: ModelConfig, compute_dtype: torch.dtype) -> None:
        self._ops, self._dtype = ops, compute_dtype
        self.embedding = load.tensor(_EMBEDDING, config.vocab_size, config.hidden_size)
        self.blocks = [Block(ops, load, config, layer) for layer in range(len(config.windows))]
        self.norm = RmsNorm(ops, load, "model.norm", config.hidden_size, config.norm_eps)
        # Some fine-tunes train the head and leave the config tied. transformers then uses the head too.
        tied = config.tied_embeddings and not load.source.differs(_HEAD, _EMBEDDING)
        self.head = self.embedding if tied else load.tensor(_HEAD, config.vocab_size, config.hidden_size)
        load.source.check_all_used()
        self.rotary = Rotary(config.rope, config.head_size, load.allocate)

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """The final hidden state of each token."""
        step = Step(*self.rotary(positions), attend)
        residual, update = self.embedding.index_select(0, tokens).to(self._dtype), None
        for block in self.blocks:
            update = block(residual, update, step)
        return self.norm(residual, update)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        return self._ops.linear(hidden, self.head, out=out)
