"""The supported families, and the reading of their `config.json`.

Llama, Mistral, Qwen2 and Qwen3 are one decoder with a few switches. A setting that would change
the arithmetic and is not implemented is refused by name.
"""

import json
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from memwatch.errors import MemwatchError
from memwatch_models.config import ModelConfig, Rope, VisionConfig


class Family(NamedTuple):
    architecture: str
    #: `ModelConfig`'s switches, from transformers' config.
    switches: Callable[[Any], dict[str, bool]]
    sliding: bool = True


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        lambda c: {"qkv_bias": c.attention_bias, "out_bias": c.attention_bias, "mlp_bias": c.mlp_bias},
        sliding=False,
    ),
    "mistral": Family("MistralForCausalLM", lambda c: {}),
    "qwen2": Family("Qwen2ForCausalLM", lambda c: {"qkv_bias": True}),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        lambda c: {"qkv_bias": c.attention_bias, "out_bias": c.attention_bias, "qk_norm": True},
    ),
}


class VisionModel(NamedTuple):
    architecture: str
    #: Its decoder's family, unless `text_config` names one.
    decoder: str
    mrope: bool = False


VISION_MODELS = {
    "idefics3": VisionModel("Idefics3ForConditionalGeneration", "llama"),
    "smolvlm": VisionModel("SmolVLMForConditionalGeneration", "llama"),
    "qwen2_vl": VisionModel("Qwen2VLForConditionalGeneration", "qwen2", mrope=True),
    "qwen2_5_vl": VisionModel("Qwen2_5_VLForConditionalGeneration", "qwen2", mrope=True),
}

#: Settings that we implement only at these values, or when absent or null.
_ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    **dict.fromkeys(("rope_interleaved", "use_bidirectional_attention", "add_cross_attention"), (False,)),
    **dict.fromkeys(("qk_layer_norms", "use_resampler"), (False,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), ()),
    **dict.fromkeys(("quantization_config", "compression_config", "quantization"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "attention_chunk_size", "per_layer_config"), ()),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "no_rope_layers"), ()),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
}
#: The scalings that we implement, and what each needs.
_ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise MemwatchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise MemwatchError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(data, dict):
        raise MemwatchError(f"{path} must hold a JSON object")
    return data


def check_supported(raw: dict[str, Any]) -> Family:
    """Returns the decoder's family."""
    kind, text = str(raw.get("model_type")), raw.get("text_config") or {}
    if kind not in FAMILIES and kind not in VISION_MODELS:
        served = ", ".join([*FAMILIES, *VISION_MODELS])
        raise MemwatchError(
            f"model_type {raw.get('model_type')!r} is not supported; memwatch serves {served}"
        )
    vision = VISION_MODELS.get(kind)
    decoder = (
        kind if vision is None else vision.decoder if vision.mrope else text.get("model_type", vision.decoder)
    )
    if decoder not in FAMILIES:
        raise _refusal("text_config.model_type", decoder)
    family = FAMILIES[decoder]
    if raw.get("architectures") not in (None, [], [(vision or family).architecture]):
        raise _refusal("architectures", raw["architectures"])
    for settings in (raw, text):
        for name, allowed in {**_ONLY, **({} if family.sliding else {"sliding_window": ()})}.items():
            if settings.get(name) is not None and settings[name] not in allowed:
                raise _refusal(name, settings[name])
    return family


def read_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    family, vision = check_supported(raw), VISION_MODELS.get(raw["model_type"])
    from transformers import CONFIG_MAPPING  # Slow, and needed only for its defaults and old spellings.

    try:
        whole = CONFIG_MAPPING[raw["model_type"]].from_dict(deepcopy(raw))
    except Exception as error:  # Its validators raise errors of many kinds.
        raise MemwatchError(f"{folder / 'config.json'} is not valid: {error}") from error
    config = whole if vision is None else whole.text_config
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(heads, kv_heads, config.num_hidden_layers) < 1 or heads % kv_heads:
        raise MemwatchError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
    rope, head_size = _rope(config), getattr(config, "head_dim", None) or config.hidden_size // heads
    if sum(rope.mrope_section or ()) != (head_size // 2 if vision and vision.mrope else 0):
        raise _refusal("rope_parameters.mrope_section", rope.mrope_section)
    stretched = (rope.original_max_position_embeddings or 0) * (rope.factor or 0) * (rope.rope_type == "yarn")
    return ModelConfig(
        family=whole.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        rope=rope,
        context_length=max(config.max_position_embeddings, int(stretched)),
        tied_embeddings=whole.tie_word_embeddings,
        dtype=str(whole.dtype or config.dtype or "float32").removeprefix("torch."),
        vision=vision and VisionConfig(whole.model_type, whole.image_token_id, raw),
        **family.switches(config),
    )


def _refusal(name: str, value: object) -> MemwatchError:
    shown = json.dumps(value, default=str)[:120]
    return MemwatchError(f"config.json sets {name} to {shown}, which memwatch does not implement")


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window is not None and window < 1:
        raise _refusal("sliding_window", window)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise _refusal("layer_types", sorted(unknown))
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _rope(config: Any) -> Rope:
    settings = {name: value for name, value in config.rope_parameters.items() if value is not None}
    settings.pop("type", None)  # The old spelling of rope_type.
    kind = settings.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise _refusal("rope_type", kind)
    if settings.get("partial_rotary_factor") == 1:
        del settings["partial_rotary_factor"]
    for name in settings.keys() - Rope.__struct_fields__:
        raise _refusal(f"rope_parameters.{name}", settings[name])
    if kind == "yarn":
        stretch = config.max_position_embeddings / settings["original_max_position_embeddings"]
        settings.setdefault("factor", stretch)
    for name in _ROPE_TYPES[kind]:
        if name not in settings:
            raise MemwatchError(f"config.json: {kind} RoPE scaling needs {name}")
    try:
        return msgspec.convert(settings, Rope, strict=False)
    except msgspec.ValidationError as error:
        raise MemwatchError(f"config.json: rope_parameters: {error}") from error
