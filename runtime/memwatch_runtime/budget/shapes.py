"""The sizes that follow from a model, the options and a kind of device."""

import math
from dataclasses import dataclass

from memwatch_kernels.attention.base import AttentionShape
from memwatch_kernels.pages import PAGE_TOKENS, pages_for
from memwatch_models.config import ModelConfig
from memwatch_models.sharding import Shard, vocab_widths
from memwatch_runtime.devices.base import Defaults, Dtypes
from memwatch_runtime.settings import EngineSettings


@dataclass(frozen=True)
class Shapes:
    config: ModelConfig
    settings: EngineSettings
    shard: Shard
    defaults: Defaults
    dtypes: Dtypes

    @property
    def max_running(self) -> int:
        return self.settings.max_running_requests or self.defaults.max_running_requests

    @property
    def chunk(self) -> int:
        return self.settings.chunked_prefill_size or self.defaults.chunked_prefill_size

    @property
    def context(self) -> int:
        return self.settings.context_length or self.config.context_length

    @property
    def step_tokens(self) -> int:
        """The most in one step: a chunk of prompts, and a token for every other request."""
        most = min(self.chunk + self.max_running - 1, self.max_running * self.context)
        return min(most, max(self.max_running, self.most_kv_tokens))

    @property
    def most_kv_tokens(self) -> int:
        """Whatever the budget."""
        asked = self.settings.max_total_tokens
        return PAGE_TOKENS * (pages_for(asked) if asked else self.max_running * pages_for(self.context))

    @property
    def graphs(self) -> bool:
        return self.defaults.graphs and not self.settings.disable_cuda_graph

    @property
    def attention(self) -> list[AttentionShape]:
        """For each layer group."""
        heads = len(self.shard.heads), len(self.shard.kv_heads), self.config.head_size
        return [AttentionShape(*heads, group.window) for group in self.config.groups]

    @property
    def pages(self) -> list[tuple[int, ...]]:
        """For each layer group. A page's layers lie together, so that it is one range of memory."""
        pairs = zip(self.config.groups, self.attention, strict=True)
        return [(len(group.layers), *shape.page_shape()) for group, shape in pairs]

    @property
    def page_bytes(self) -> int:
        """One page of every layer group together."""
        return sum(map(math.prod, self.pages)) * self.dtypes.kv.itemsize

    @property
    def embedding_bytes(self) -> int:
        return self.config.hidden_size * self.dtypes.compute.itemsize

    @property
    def spare_bytes(self) -> int:
        """Enough for the largest collective, in which a rank must take part even when it has no memory."""
        if (size := self.shard.size) == 1:
            return 0
        gathered = (size + 1) * self.max_running * vocab_widths(self.config, size)[0]
        return max(self.step_tokens * self.embedding_bytes, gathered * self.dtypes.compute.itemsize)
