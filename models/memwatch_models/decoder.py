"""The decoder of the Llama, Mistral, Qwen2 and Qwen3 families, and of the vision models built on them."""

import torch
from torch import Tensor

from memwatch_models.layers import Attend, GatedMlp, Kit, RmsNorm, SelfAttention, Step
from memwatch_models.rope import Rotary
from memwatch_models.sharding import Exchange, vocab_widths
from memwatch_models.weights import Part


class Block:
    def __init__(self, kit: Kit, layer: int) -> None:
        name, hidden = f"model.layers.{layer}", kit.config.hidden_size
        self.attention_norm = RmsNorm(kit, f"{name}.input_layernorm", hidden)
        self.attention = SelfAttention(kit, f"{name}.self_attn", layer)
        self.mlp_norm = RmsNorm(kit, f"{name}.post_attention_layernorm", hidden)
        self.mlp = GatedMlp(kit, f"{name}.mlp")

    def __call__(self, residual: Tensor, update: Tensor | None, step: Step) -> Tensor:
        """Returns what must still be added to `residual`. The next norm does that as it reads."""
        update = self.attention(self.attention_norm(residual, update), step)
        return self.mlp(self.mlp_norm(residual, update))


class Decoder:
    """With several ranks, each must make the same calls in the same order."""

    def __init__(self, kit: Kit, compute_dtype: torch.dtype) -> None:
        config, load = kit.config, kit.load
        self._ops, self._shard, self._dtype = kit.ops, kit.shard, compute_dtype
        self._widths = vocab_widths(config, kit.shard.size)
        table = Part("model.embed_tokens.weight", (config.vocab_size, config.hidden_size), kit.shard.vocab)
        head = table._replace(name="lm_head.weight")
        self.embedding = load(table)
        self.blocks = [Block(kit, layer) for layer in range(len(config.windows))]
        self.norm = RmsNorm(kit, "model.norm", config.hidden_size)
        # Some fine-tunes train the head and leave the config tied. transformers then uses the head too.
        self.head = self.embedding if config.tied_embeddings and load.ties(head, table) else load(head)
        self.rotary = Rotary(config.rope, config.head_size, load.constant)

    def embed(self, tokens: Tensor) -> Tensor:
        if self._shard.size == 1:
            return self.embedding.index_select(0, tokens).to(self._dtype)
        rows = tokens - self._shard.vocab.start
        ours = rows.clamp(0, len(self.embedding) - 1)
        found = self.embedding.index_select(0, ours).to(self._dtype)
        return self._shard.all_reduce(found.masked_fill_((rows != ours)[:, None], 0))

    def __call__(
        self, embeddings: Tensor, positions: Tensor, attend: Attend, depth: int | None = None
    ) -> Tensor:
        """The final hidden state of each token, or that after `depth` blocks. Overwrites `embeddings`."""
        step, update = Step(*self.rotary(positions), attend), None
        for block in self.blocks[:depth]:
            update = block(embeddings, update, step)
        return self.norm(embeddings, update)

    def exchanges(self, tokens: int, logit_rows: list[int]) -> list[Exchange]:
        """The collectives of `embed`, a call, and then `logits` for each number of rows, in order."""
        adding = Exchange("all_reduce", tokens * self.embedding.shape[1], self._dtype)
        gathering = [Exchange("all_gather", rows * self._widths[0], self._dtype) for rows in logit_rows]
        return [adding] * (1 + 2 * len(self.blocks)) + gathering

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        if self._shard.size == 1:
            return self._ops.linear(hidden, self.head, out=out)
        ours = self._ops.linear(hidden, self.head)
        padded = torch.nn.functional.pad(ours, (0, self._widths[0] - ours.shape[1]))
        for columns, theirs in zip(out.split(self._widths, 1), self._shard.all_gather(padded), strict=True):
            columns.copy_(theirs[:, : columns.shape[1]])
        return out
