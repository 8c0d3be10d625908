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


class Latent(Struct, frozen=True):
    """Latent attention: a token's keys and values for all heads come from one short vector."""

    rank: int
    #: None if queries are projected in one step.
    query_rank: int | None
    #: Of each head: the part of its key that is not rotated, the part that is, and its value.
    plain_size: int
    rope_size: int
    value_size: int
    #: Whether RoPE pairs neighbours, not halves.
    interleaved: bool


class Experts(Struct, frozen=True):
    count: int
    #: How many each token uses, from the best `chosen_groups` of `groups`.
    chosen: int
    groups: int
    chosen_groups: int
    #: Of one expert, and of those that every token uses, together.
    width: int
    shared_width: int
    normalise: bool
    scale: float
    #: Earlier layers have a plain MLP.
    first_layer: int


class VisionConfig(Struct, frozen=True):
    family: str
    image_token_id: int
    #: The token that stands for a whole image in a prompt.
    placeholder_id: int
    #: The whole of config.json as transformers spells it, from which the tower is built.
    raw: dict[str, Any]
    #: If an image's tokens all see one another, how many it has.
    block_tokens: int = 0

    def for_transformers(self) -> Any:
        from transformers import CONFIG_MAPPING

        return CONFIG_MAPPING[self.raw["model_type"]].from_dict(deepcopy(self.raw))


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
    #: Of attention's scores. None for the inverse root of the head size.
    scaling: float | None = None
    #: For the layers that have a window, if theirs differs.
    window_rope: Rope | None = None
    #: Gemma's: scaled embeddings, GELU, norm weights stored less 1, and a norm after each sublayer too.
    gemma: bool = False
    latent: Latent | None = None
    experts: Experts | None = None
    #: These layers attend to images instead of tokens.
    cross_layers: tuple[int, ...] = ()
    #: Tokens after the vocabulary, which can be read but never generated.
    input_only_tokens: int = 0
    vision: VisionConfig | None = None

    @property
    def groups(self) -> list[LayerGroup]:
        """Of the self-attention layers."""
        own = {i: window for i, window in enumerate(self.windows) if i not in self.cross_layers}
        return [
            LayerGroup(tuple(i for i in own if own[i] == window), window)
            for window in dict.fromkeys(own.values())
        ]
