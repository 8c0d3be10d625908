"""The description of a model's architecture, as plain data that one process can send to another."""

from copy import deepcopy
from typing import Any

from msgspec import Struct


class RopeConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of the rotary position embedding, under transformers' names."""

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
    #: For M-RoPE, the number of frequencies that follow each of time, height and width.
    mrope_section: tuple[int, int, int] | None = None


class LayerGroup(Struct, frozen=True):
    """Layers that have the same sliding window, or none, and so can share KV pages."""

    layers: tuple[int, ...]
    window: int | None


class LatentConfig(Struct, frozen=True):
    """The sizes of multi-head latent attention (MLA), which derives all heads' KV from one short vector."""

    #: The length of that vector.
    rank: int
    #: The length to which queries are compressed, or None if they are projected directly.
    query_rank: int | None
    #: The sizes, for one head, of the part of the key without RoPE, the part with RoPE, and the value.
    nope_size: int
    rope_size: int
    value_size: int
    #: Whether RoPE pairs each element with its neighbour, rather than with one in the other half.
    interleaved: bool


class ExpertsConfig(Struct, frozen=True):
    """The sizes and the routing rule of a mixture of experts."""

    #: The number of routed experts in a layer.
    count: int
    #: A token goes to `per_token` experts, chosen from the best `groups_per_token` of the `groups`.
    per_token: int
    groups: int
    groups_per_token: int
    #: The intermediate size of one routed expert.
    width: int
    #: The total intermediate size of the shared experts, which every token uses.
    shared_width: int
    #: Whether a token's routing weights are divided by their sum before they are multiplied by `scale`.
    normalise: bool
    scale: float
    #: The first layer that has experts. Earlier layers have a dense MLP.
    first_layer: int


class VisionConfig(Struct, frozen=True):
    """What a vision-language model adds to its decoder's config."""

    family: str
    #: The token that each of an image's embeddings replaces.
    image_token_id: int
    #: The token that stands for a whole image in a prompt.
    placeholder_id: int
    #: All of config.json, in transformers' spelling. The vision tower is built from it.
    raw: dict[str, Any]
    #: The number of tokens in an image, if they all attend to one another. Otherwise it is 0.
    block_tokens: int = 0

    def for_transformers(self) -> Any:
        """Returns `raw` as an instance of transformers' config class for the model."""
        from transformers import CONFIG_MAPPING

        return CONFIG_MAPPING[self.raw["model_type"]].from_dict(deepcopy(self.raw))


class ModelConfig(Struct, frozen=True):
    """The sizes and switches that turn the one `Decoder` into a particular model."""

    #: The `model_type` of config.json.
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    #: Each layer's sliding window in tokens, or None for a layer with full attention.
    windows: tuple[int | None, ...]
    norm_eps: float
    rope: RopeConfig
    context_length: int
    tied_embeddings: bool
    #: The type that the checkpoint says it is stored in.
    dtype: str
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    #: The factor for attention scores. None means 1 / sqrt(head_size).
    scaling: float | None = None
    #: The RoPE settings of the sliding-window layers, if those have their own.
    window_rope: RopeConfig | None = None
    #: Whether the model follows Gemma: it scales embeddings, uses GELU, stores norm weights minus 1,
    #: and has a norm after each sublayer as well as before it.
    gemma: bool = False
    latent: LatentConfig | None = None
    experts: ExpertsConfig | None = None
    #: The layers that attend to images instead of tokens.
    cross_layers: tuple[int, ...] = ()
    #: The number of tokens beyond the vocabulary, which can be in a prompt but are never generated.
    input_only_tokens: int = 0
    vision: VisionConfig | None = None

    @property
    def groups(self) -> list[LayerGroup]:
        """Returns the self-attention layers, grouped by their window."""
        windows = {i: window for i, window in enumerate(self.windows) if i not in self.cross_layers}
        return [
            LayerGroup(tuple(i for i in windows if windows[i] == window), window)
            for window in dict.fromkeys(windows.values())
        ]
