"""The one decoder that every family is an arrangement of."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from memwatch_models.blocks import Block, CrossBlock
from memwatch_models.layers import ForwardBatch, LayerContext, Paged, RmsNorm
from memwatch_models.rope import Rotary
from memwatch_models.sharding import Exchange, vocab_widths
from memwatch_models.weights import Part


class Decoder:
    """With several ranks, each must make the same calls in the same order."""

    def __init__(self, kit: LayerContext, compute_dtype: torch.dtype) -> None:
        config, shard, load = kit.config, kit.shard, kit.load
        self._ops, self._shard, self._dtype = kit.ops, shard, compute_dtype
        self._widths = vocab_widths(config, shard.size)
        table, head = (
            Part(f"{name}.weight", (rows, config.hidden_size), shard.vocab(rows))
            for name, rows in (
                ("model.embed_tokens", config.vocab_size + config.input_only_tokens),
                ("lm_head", config.vocab_size),
            )
        )
        self.embedding, self._first_token = load(table), shard.vocab(table.shape[0]).start
        self._gain = torch.tensor(config.hidden_size**0.5).to(compute_dtype).item() if config.gemma else None
        self.blocks = [
            (CrossBlock if layer in config.cross_layers else Block)(kit, layer, compute_dtype)
            for layer in range(len(config.windows))
        ]
        self.norm = RmsNorm(kit, "model.norm", config.hidden_size)
        # Some fine-tunes train the head and leave the config tied. transformers then uses the head too.
        self.head = self.embedding if config.tied_embeddings and load.ties(head, table) else load(head)
        size = config.latent.rope_size if config.latent else config.head_size
        self.rotaries = [Rotary(x, size, load.constant) for x in (config.rope, config.window_rope) if x]
        # Blocks of a kind have the same temporaries, and the second also has what the first left for it.
        kinds = defaultdict(list)
        for block, window in zip(self.blocks, config.windows, strict=True):
            kinds[type(block), type(block.mlp), window].append(block)
        self._sample = [block for blocks in kinds.values() for block in blocks[:2]]

    def embed(self, tokens: Tensor) -> Tensor:
        if self._shard.size == 1:
            found = self.embedding.index_select(0, tokens).to(self._dtype)
        else:
            rows = tokens - self._first_token
            ours = rows.clamp(0, len(self.embedding) - 1)
            found = self.embedding.index_select(0, ours).to(self._dtype)
            found = self._shard.all_reduce(found.masked_fill_((rows != ours)[:, None], 0))
        return found.mul_(self._gain) if self._gain else found

    def __call__(
        self, embeddings: Tensor, positions: Tensor, after_image: Tensor, paged: Paged, trial: bool = False
    ) -> Tensor:
        """Each token's final hidden state.

        Overwrites `embeddings`. A `trial` runs two blocks of each kind.
        """
        angles = [rotary(positions) for rotary in self.rotaries]
        step, update = ForwardBatch(angles[0], angles[-1], paged, after_image), None
        for block in self._sample if trial else self.blocks:
            update = block(embeddings, update, step)
        return self.norm(embeddings, update)

    def cross_keys_and_values(self, image: Tensor) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
        """By layer. This takes no collective."""
        for layer, block in enumerate(self.blocks):
            if isinstance(block, CrossBlock):
                yield layer, block.keys_and_values(image)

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
