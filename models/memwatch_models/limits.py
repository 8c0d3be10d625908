"""The settings of a `config.json` that change the arithmetic.

One that is not implemented is refused by name.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from memwatch.errors import MemwatchError
from memwatch_models.config import Rope

#: Settings that we implement only at these values, or when absent or null.
_ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    **dict.fromkeys(("rope_interleaved", "use_bidirectional_attention", "add_cross_attention"), (False,)),
    **dict.fromkeys(("qk_layer_norms", "use_resampler"), (False,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "attention_chunk_size", "per_layer_config"), ()),
    **dict.fromkeys(
        ("attention_multiplier", "query_pre_attn_scalar", "no_rope_layers", "sliding_window"), ()
    ),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
}
#: The scalings that we implement, and what each needs.
_ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


def refusal(name: str, value: object, supported: str = "") -> MemwatchError:
    shown, instead = json.dumps(value, default=str)[:120], supported and f"; it serves {supported}"
    return MemwatchError(f"config.json sets {name} to {shown}, which memwatch does not implement{instead}")


def check_settings(settings: dict[str, Any], changes: Mapping[str, tuple[object, ...] | None]) -> None:
    """`changes` are a family's own limits. None allows any value."""
    for name in ("quantization_config", "compression_config", "quantization"):
        if (how := settings.get(name)) is not None:
            method = how.get("quant_method", how) if isinstance(how, dict) else how
            raise refusal(name, method, "unquantised weights in bfloat16, float16 or float32")
    for name, allowed in {**_ONLY, **changes}.items():
        if allowed is not None and settings.get(name) is not None and settings[name] not in allowed:
            raise refusal(name, settings[name])


def read_windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window is not None and window < 1:
        raise refusal("sliding_window", window)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise refusal("layer_types", sorted(unknown))
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def read_rope(parameters: dict[str, Any], context_length: int) -> Rope:
    settings = {name: value for name, value in parameters.items() if value is not None}
    settings.pop("type", None)  # The old spelling of rope_type.
    kind = settings.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise refusal("rope_type", kind)
    if settings.get("partial_rotary_factor") == 1:
        del settings["partial_rotary_factor"]
    for name in settings.keys() - Rope.__struct_fields__:
        raise refusal(f"rope_parameters.{name}", settings[name])
    if kind == "yarn":
        stretch = context_length / settings["original_max_position_embeddings"]
        settings.setdefault("factor", stretch)
    for name in _ROPE_TYPES[kind]:
        if name not in settings:
            raise MemwatchError(f"config.json: {kind} RoPE scaling needs {name}")
    try:
        return msgspec.convert(settings, Rope, strict=False)
    except msgspec.ValidationError as error:
        raise MemwatchError(f"config.json: rope_parameters: {error}") from error
