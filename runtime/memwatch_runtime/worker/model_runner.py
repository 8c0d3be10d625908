"""Runs the decoder over the KV pool's tensors."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from memwatch_kernels.attention.base import Attention, store
from memwatch_kernels.pages import PAGE_TOKENS
from memwatch_kernels.transfers import upload
from memwatch_models.config import ModelConfig
from memwatch_models.decoder import Decoder
from memwatch_models.sharding import Exchange
from memwatch_runtime.ipc.messages import ScheduledRequest
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.batches import Inputs, host_inputs


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        config: ModelConfig,
        backends: Sequence[Attention],
        logits: Tensor,
        activity: Activity,
    ) -> None:
        """`logits` has a row for each running request."""
        self.backends, self.logits = backends, logits
        self._model, self._moved, self.cross = model, activity.moved, bool(config.cross_layers)
        self._groups = [group.layers for group in config.groups] + [config.cross_layers] * self.cross
        self._layers: dict[int, tuple[Attention, Tensor]] = {}

    def attach(self, pools: Sequence[Tensor]) -> None:
        """One for each layer group, and then any cross-attention's: [pages, layers, keys or values, ...]."""
        self._layers = {
            layer: (backend, pool[:, place])
            for group, backend, pool in zip(self._groups, self.backends, pools, strict=True)
            for place, layer in enumerate(group)
        }

    def run(
        self, pieces: list[ScheduledRequest], images: Mapping[bytes, Tensor], trial: bool = False
    ) -> Iterator[Tensor]:
        """The logits that score prompts, a buffer's worth at a time; then those of the pieces that sample.

        Each lasts until the next is asked for.
        """
        host = host_inputs(pieces, self.cross)
        inputs = host.to(self.logits.device)
        self.prepare(host, inputs)
        placed = list(
            zip(accumulate((len(piece.tokens) for piece in pieces), initial=0), pieces, strict=False)
        )
        embeddings = self._model.embed(inputs.tokens)
        for start, piece in placed:
            for part in piece.embeddings:
                rows = images[part.key][part.first : part.first + len(part.offsets)]
                embeddings[[start + offset for offset in part.offsets]] = rows
        hidden = self._model(embeddings, inputs.positions, inputs.after_image, self._paged, trial)
        scored = [start + offset for start, piece in placed for offset in range(*piece.scored)]
        for at in range(0, len(scored), len(self.logits)):
            yield self._logits(hidden, scored[at : at + len(self.logits)])
        if sampled := [start + len(piece.tokens) - 1 for start, piece in placed if piece.samples]:
            yield self._logits(hidden, sampled)

    def store_image(self, embeddings: Tensor, pages: list[int]) -> None:
        """As the keys and values of each cross-attention layer."""
        index = torch.arange(len(embeddings), device=embeddings.device)
        place = index.new_tensor(pages)[index // PAGE_TOKENS], index % PAGE_TOKENS
        for layer, new in self._model.cross_keys_and_values(embeddings):
            store(new, *place, self._layers[layer][1])

    def exchanges(self, pieces: list[ScheduledRequest]) -> list[Exchange]:
        """The collectives of `run`, in order."""
        full, rest = divmod(sum(piece.scored[1] - piece.scored[0] for piece in pieces), len(self.logits))
        rows = [len(self.logits)] * full + [rest, sum(piece.samples for piece in pieces)]
        return self._model.exchanges(sum(len(piece.tokens) for piece in pieces), list(filter(None, rows)))

    def prepare(self, host: Inputs, resident: Inputs, *, graph: bool = False) -> None:
        for backend, *batch in zip(self.backends, host.batches, resident.batches, strict=True):
            backend.plan(*batch, graph=graph)

    def decode(self, inputs: Inputs) -> None:
        """Fills `logits` for one token of each sequence. Device work only, so that it can be captured."""
        hidden = self._model(
            self._model.embed(inputs.tokens), inputs.positions, inputs.after_image, self._paged
        )
        self._model.logits(hidden, self.logits[: len(hidden)])

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        self._moved()
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, upload(rows, hidden.device))
        return self._model.logits(hidden, self.logits[: len(rows)])

    def _paged(self, layer: int) -> tuple[Attention, Tensor]:
        self._moved()
        return self._layers[layer]
