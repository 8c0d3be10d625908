"""DeepSeek's mixture of experts. Every rank has a slice of every expert, as it has of a plain MLP.

Each token is copied once for each expert that it chose. The copies go through a workspace of a fixed size,
as many tokens at a time as fit, so neither the batch nor the routing can raise the peak.
"""

import torch
from torch import Tensor

from memwatch_models.config import Experts, ModelConfig
from memwatch_models.layers import GatedMlp, LayerContext
from memwatch_models.sharding import Shard
from memwatch_models.weights import Part


def workspace_values(config: ModelConfig, shard: Shard) -> int:
    """For one token. 0 without experts."""
    if config.experts is None:
        return 0
    return config.experts.chosen * 2 * (config.hidden_size + len(shard.inner(config.experts.width)))


class MixtureOfExperts:
    def __init__(self, kit: LayerContext, name: str, experts: Experts) -> None:
        hidden, width, own = kit.config.hidden_size, experts.width, kit.shard.inner(experts.width)
        self._ops, self._experts, self._hidden, self._inner = kit.ops, experts, hidden, len(own)
        self._workspace = torch.empty(0) if kit.workspace is None else kit.workspace
        self._tokens = len(self._workspace) // workspace_values(kit.config, kit.shard)
        self.router = kit.load(Part(f"{name}.gate.weight", (experts.count, hidden)), dtype=torch.float32)
        self.preference = kit.load(
            Part(f"{name}.gate.e_score_correction_bias", (experts.count,)), dtype=torch.float32
        )
        each = [f"{name}.experts.{index}" for index in range(experts.count)]
        self.gate_up = kit.load(
            *(Part(f"{x}.{half}_proj.weight", (width, hidden), own) for x in each for half in ("gate", "up"))
        )
        self.down = kit.load(*(Part(f"{x}.down_proj.weight", (hidden, width), own, axis=1) for x in each))
        self.shared = GatedMlp(kit, f"{name}.shared_experts", experts.shared_width)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.shared(x)
        for tokens, sums in zip(x.split(self._tokens), out.split(self._tokens), strict=True):
            self._add_routed(tokens, sums)
        return out

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights. A group is as good as its two best."""
        experts, scores = self._experts, torch.sigmoid(x.float() @ self.router.T)
        merit = (scores + self.preference).view(len(x), experts.groups, -1)
        if dropped := experts.groups - experts.chosen_groups:
            worst = merit.topk(2).values.sum(2).topk(dropped, largest=False).indices
            merit.scatter_(1, worst[:, :, None].expand(-1, -1, merit.shape[2]), -torch.inf)
        chosen = merit.flatten(1).topk(experts.chosen).indices
        weights = scores.gather(1, chosen)
        if experts.normalise:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return chosen, weights.mul_(experts.scale).to(x.dtype)

    def _add_routed(self, x: Tensor, sums: Tensor) -> None:
        chosen, weights = self._route(x)
        count, hidden, copies = self._experts.count, self._hidden, chosen.numel()
        in_order, order = chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(in_order, torch.arange(count + 1, device=x.device))
        sizes = [copies * hidden, copies * hidden, copies * 2 * self._inner]
        by_expert, by_token, gate_up = (
            part.view(copies, -1) for part in self._workspace[: sum(sizes)].split_with_sizes(sizes)
        )
        torch.index_select(x, 0, order // self._experts.chosen, out=by_expert)
        self._ops.grouped_linear(by_expert, self.gate_up.view(count, -1, hidden), starts, gate_up)
        self._ops.grouped_linear(
            self._ops.gate(gate_up), self.down.view(count, hidden, -1), starts, by_expert
        )
        # Not index_add_, whose order of additions on a GPU differs from run to run.
        by_token.index_copy_(0, order, by_expert)
        sums[:, None].baddbmm_(weights[:, None], by_token.view(len(x), -1, hidden))
