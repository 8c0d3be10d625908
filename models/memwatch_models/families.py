"""The supported families, and the reading of their `config.json`.

Llama, Mistral, Qwen2 and Qwen3 are one decoder with a few switches. A setting that would change
the arithmetic and is not implemented is refused by name.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from memwatch.errors import MemwatchError
from memwatch_models.config import ModelConfig, Rope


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

#: Settings that we implement only at these values, or when absent or null.
_ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    **dict.fromkeys(("rope_interleaved", "use_bidirectional_attention", "add_cross_attention"), (False,)),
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
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise MemwatchError(
            f"model_type {raw.get('model_type')!r} is not supported; memwatch serves {', '.join(FAMILIES)}"
        )
    for name, allowed in {**_ONLY, "architectures": ([family.architecture], [])}.items():
        if raw.get(name) is not None and raw[name] not in allowed:
            raise _refusal(name, raw[name])
    if not family.sliding and raw.get("sliding_window") is not None:
        raise _refusal("sliding_window", raw["sliding_window"])
    return family


def read_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    family = check_supported(raw)
    from transformers import CONFIG_MAPPING  # Slow, and needed only for its defaults and old spellings.

    try:
        config = CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
    except Exception as error:  # Its validators raise errors of many kinds.
        raise MemwatchError(f"{folder / 'config.json'} is not valid: {error}") from error
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(heads, kv_heads, config.num_hidden_layers) < 1 or heads % kv_heads:
        raise MemwatchError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
    rope = _rope(config)
    stretched = (rope.original_max_position_embeddings or 0) * (rope.factor or 0) * (rope.rope_type == "yarn")
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        rope=rope,
        context_length=max(config.max_position_embeddings, int(stretched)),
        tied_embeddings=config.tie_word_embeddings,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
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
