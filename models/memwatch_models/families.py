"""The supported families, each a few switches on one decoder, and the reading of their `config.json`."""

import json
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from memwatch.errors import MemwatchError
from memwatch_models.config import Experts, Latent, ModelConfig, VisionConfig
from memwatch_models.limits import check_settings, read_rope, read_windows, refusal
from memwatch_models.published import for_transformers


class Family(NamedTuple):
    architecture: str
    #: `ModelConfig`'s switches, from transformers' config.
    switches: Callable[[Any], dict[str, Any]]
    #: Where it differs from the usual limits.
    allows: Mapping[str, tuple[object, ...] | None] = {}


def _biases(c: Any) -> dict[str, Any]:
    return {"qkv_bias": c.attention_bias, "out_bias": c.attention_bias}


def _gemma3(c: Any) -> dict[str, Any]:
    full, window = (
        read_rope(c.rope_parameters[f"{kind}_attention"], c.max_position_embeddings)
        for kind in ("full", "sliding")
    )
    switches = {"gemma": True, "qk_norm": True, "scaling": c.query_pre_attn_scalar**-0.5}
    return _biases(c) | switches | {"rope": full, "window_rope": window}


def _mllama(c: Any) -> dict[str, Any]:
    layers = tuple(layer for layer in range(c.num_hidden_layers) if layer in c.cross_attention_layers)
    if not 0 < len(layers) < c.num_hidden_layers:
        raise refusal("cross_attention_layers", c.cross_attention_layers)
    return {"cross_layers": layers, "input_only_tokens": 8}


def _deepseek_v3(c: Any) -> dict[str, Any]:
    sizes = c.qk_nope_head_dim, c.qk_rope_head_dim, c.v_head_dim
    rope = read_rope(c.rope_parameters, c.max_position_embeddings)
    gain = 1 + 0.1 * (rope.mscale_all_dim or 0) * math.log(max(1, rope.factor or 1))
    switches = {
        "kv_heads": 1,
        "head_size": c.kv_lora_rank + sizes[1],
        "scaling": gain**2 / math.sqrt(sum(sizes[:2])),
    }
    switches["latent"] = Latent(c.kv_lora_rank, c.q_lora_rank, *sizes, bool(c.rope_interleave))
    if c.first_k_dense_replace < c.num_hidden_layers:
        count, chosen, groups, width = (
            c.n_routed_experts,
            c.num_experts_per_tok,
            c.n_group,
            c.moe_intermediate_size,
        )
        if count % groups or not (
            1 <= c.topk_group <= groups and 1 <= chosen <= count // groups * c.topk_group
        ):
            raise MemwatchError(
                f"config.json: {chosen} of {count} experts cannot come from {c.topk_group} of {groups} groups"
            )
        if not c.n_shared_experts:
            raise refusal("n_shared_experts", c.n_shared_experts)
        switches["experts"] = Experts(
            *(count, chosen, groups, c.topk_group, width, width * c.n_shared_experts),
            *(bool(c.norm_topk_prob), float(c.routed_scaling_factor), c.first_k_dense_replace),
        )
    return _biases(c) | switches


_SLIDING = {"sliding_window": None}
_GEMMA = {"query_pre_attn_scalar": None} | dict.fromkeys(
    ("hidden_act", "hidden_activation"), ("gelu_pytorch_tanh",)
)
FAMILIES = {
    "llama": Family("LlamaForCausalLM", lambda c: _biases(c) | {"mlp_bias": c.mlp_bias}),
    "mistral": Family("MistralForCausalLM", lambda c: {}, _SLIDING),
    "qwen2": Family("Qwen2ForCausalLM", lambda c: {"qkv_bias": True}, _SLIDING),
    "qwen3": Family("Qwen3ForCausalLM", lambda c: _biases(c) | {"qk_norm": True}, _SLIDING),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3, {**_SLIDING, **_GEMMA}),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), Family("DeepseekV3ForCausalLM", _deepseek_v3)),
}


class VisionModel(NamedTuple):
    #: Less the `ForConditionalGeneration` with which each ends.
    architectures: tuple[str, ...]
    #: Its decoder. None for whichever `text_config` names, or else Llama.
    decoder: Family | None = None
    mrope: bool = False


VISION_MODELS = {
    "idefics3": VisionModel(("Idefics3",)),
    "smolvlm": VisionModel(("SmolVLM",)),
    "qwen2_vl": VisionModel(("Qwen2VL",), FAMILIES["qwen2"], mrope=True),
    "qwen2_5_vl": VisionModel(("Qwen2_5_VL",), FAMILIES["qwen2"], mrope=True),
    "llava": VisionModel(("Llava",)),
    "llava_next": VisionModel(("LlavaNext",)),
    "janus": VisionModel(("Janus",)),
    "deepseek_vl": VisionModel(("DeepseekVL",)),
    "gemma3": VisionModel(("Gemma3",), FAMILIES["gemma3_text"]),
    "mllama": VisionModel(("Mllama",), Family("MllamaForCausalLM", _mllama)),
    "kimi_k25": VisionModel(("Kimi_K25", "KimiK25"), FAMILIES["deepseek_v3"]),
    "kimi_vl": VisionModel(("KimiVL",), FAMILIES["deepseek_v3"]),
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
    served = ", ".join([*FAMILIES, *VISION_MODELS])
    if kind not in FAMILIES and kind not in VISION_MODELS:
        raise MemwatchError(
            f"model_type {raw.get('model_type')!r} is not supported; memwatch serves {served}"
        )
    if not isinstance(text, dict):
        raise refusal("text_config", text)
    vision = VISION_MODELS.get(kind)
    decoder = str(text.get("model_type", "llama")) if vision else kind
    if (family := (vision and vision.decoder) or FAMILIES.get(decoder)) is None:
        raise refusal("text_config.model_type", decoder, ", ".join(FAMILIES))
    names = (
        [f"{x}ForConditionalGeneration" for x in vision.architectures] if vision else [family.architecture]
    )
    if raw.get("architectures") not in (None, [], *([name] for name in names)):
        raise refusal("architectures", raw["architectures"], f"{names[0]}, and these types: {served}")
    for settings in (raw, text):
        check_settings(settings, family.allows)
    return family


def read_config(folder: Path) -> ModelConfig:
    stored = read_json(folder / "config.json")
    family, kind, raw = check_supported(stored), stored["model_type"], for_transformers(stored)
    vision = VISION_MODELS.get(kind)
    from transformers import CONFIG_MAPPING  # Slow, and needed only for its defaults and old spellings.

    try:
        whole = CONFIG_MAPPING[raw["model_type"]].from_dict(deepcopy(raw))
        config = whole if vision is None else whole.text_config
        switches = family.switches(config)
    except MemwatchError:
        raise
    except Exception as error:  # Its validators raise errors of many kinds.
        raise MemwatchError(f"{folder / 'config.json'} is not valid: {error}") from error
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(heads, kv_heads, config.num_hidden_layers) < 1 or heads % kv_heads:
        raise MemwatchError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
    rope = switches.pop("rope", None) or read_rope(config.rope_parameters, config.max_position_embeddings)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if sum(rope.mrope_section or ()) != (head_size // 2 if vision and vision.mrope else 0):
        raise refusal("rope_parameters.mrope_section", rope.mrope_section)
    stretched = (rope.original_max_position_embeddings or 0) * (rope.factor or 0) * (rope.rope_type == "yarn")
    return ModelConfig(
        family=kind,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        windows=read_windows(config),
        norm_eps=config.rms_norm_eps,
        rope=rope,
        context_length=max(config.max_position_embeddings, int(stretched)),
        tied_embeddings=getattr(whole, "tie_word_embeddings", False) and "input_only_tokens" not in switches,
        dtype=str(whole.dtype or config.dtype or "float32").removeprefix("torch."),
        vision=vision and _vision(kind, whole, raw),
        **{"kv_heads": kv_heads, "head_size": head_size} | switches,
    )


def _vision(kind: str, whole: Any, raw: dict[str, Any]) -> VisionConfig:
    if kind == "gemma3":
        return VisionConfig(kind, whole.image_token_id, whole.boi_token_id, raw, whole.mm_tokens_per_image)
    return VisionConfig(kind, whole.image_token_id, whole.image_token_id, raw)
