"""What a decoder computes, as plain data that one process can send to another."""

from copy import deepcopy
from typing import Any

from msgspec import Struct


class Rope(Struct, frozen=True, forbid_unknown_fields=True):
    """Rotary embedding settings, under transformers' names."""

    rope_theta: float
    rope_type: str = "default"
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    # Llama 3
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    # YaRN
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    #: M-RoPE: how many of the frequencies follow each of time, height and width.
    mrope_section: tuple[int, int, int] | None = None


class LayerGroup(Struct, frozen=True):
    """Layers whose KV is kept by the same rule, and so shares pages."""

    layers: tuple[int, ...]
    window: int | None


class VisionConfig(Struct, frozen=True):
    family: str
    image_token_id: int
    #: The whole of config.json, from which transformers builds the tower.
    raw: dict[str, Any]

    def for_transformers(self) -> Any:
        from transformers import CONFIG_MAPPING

        return CONFIG_MAPPING[self.family].from_dict(deepcopy(self.raw))


class ModelConfig(Struct, frozen=True):
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    #: For each layer, how many tokens it looks back over; None for all.
    windows: tuple[int | None, ...]
    norm_eps: float
    rope: Rope
    context_length: int
    tied_embeddings: bool
    #: The type that the checkpoint says it is stored in.
    dtype: str
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    vision: VisionConfig | None = None

    @property
    def groups(self) -> list[LayerGroup]:
        return [
            LayerGroup(tuple(i for i, other in enumerate(self.windows) if other == window), window)
            for window in dict.fromkeys(self.windows)
        ]
