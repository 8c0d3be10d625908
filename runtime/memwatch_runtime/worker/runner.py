"""Runs the model over the KV pool's tensors."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from memwatch_kernels.attention.base import Attention
from memwatch_models.config import LayerGroup
from memwatch_models.decoder import Decoder
from memwatch_runtime.messages import StepPlan
from memwatch_runtime.worker.batches import Inputs, host_inputs


class Runner:
    def __init__(
        self,
        model: Decoder,
        groups: Sequence[LayerGroup],
        backends: Sequence[Attention],
        pools: Sequence[Tensor],
        logits: Tensor,
    ) -> None:
        """A pool is [pages, layers, keys or values, ...]. `logits` has a row for each running request."""
        self.backends, self.logits = backends, logits
        self._model = model
        self._layers = {
            layer: (backend, pool[:, place])
            for group, backend, pool in zip(groups, backends, pools, strict=True)
            for place, layer in enumerate(group.layers)
        }

    def run(self, plan: StepPlan) -> Tensor:
        """The logits of the pieces that sample, in order. They last until the next step."""
        host = host_inputs(plan.pieces)
        resident = host.to(self.logits.device)
        self.prepare(host, resident)
        ends = accumulate(len(piece.tokens) for piece in plan.pieces)
        rows = [end - 1 for end, piece in zip(ends, plan.pieces, strict=True) if piece.samples]
        chosen = None if plan.is_decode else torch.tensor(rows, dtype=torch.int64).to(self.logits.device)
        return self.forward(resident, chosen)

    def prepare(self, host: Inputs, resident: Inputs, *, graph: bool = False) -> None:
        for backend, *batch in zip(self.backends, host.batches, resident.batches, strict=True):
            backend.plan(*batch, graph=graph)

    def forward(self, inputs: Inputs, rows: Tensor | None = None) -> Tensor:
        """Device work only, so that it can be captured. `rows` picks the tokens that need logits."""
        hidden = self._model(inputs.tokens, inputs.positions, self._attend)
        hidden = hidden if rows is None else hidden.index_select(0, rows)
        out = self.logits[: len(hidden)]
        return self._model.logits(hidden, out) if len(hidden) else out

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        backend, cache = self._layers[layer]
        return backend(q, k, v, cache)
