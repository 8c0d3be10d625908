"""How to make a tiny checkpoint of each vision family."""

import json
from importlib import import_module
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from harness.offline_model import write_offline_model
from tests.support.checkpoints import DEEPSEEK, GEMMA3, VOCAB, randomised


class Recipe(NamedTuple):
    #: Tokens 2 and up, of which the first is the image's; and what stands for an image in a prompt.
    special: list
    marker: str
    text: dict
    vision: dict
    whole: dict
    #: The image processor's class, less its ending, and its settings.
    processor: str | None
    pixels: dict


_TEXT = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": VOCAB + 3}
_TEXT |= {
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "pad_token_id": 1,
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}\n{% endfor %}assistant:"
)
_VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT |= {"image_size": 32, "patch_size": 8}
_LLAMA, _SQUARE = {"model_type": "llama"}, {"height": 32, "width": 32}
_CLIP = _VIT | {"model_type": "clip_vision_model", "num_hidden_layers": 3}
_SIGLIP = _VIT | {"model_type": "siglip_vision_model"}
_CROP = {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}
_CANVASES = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]}
_IDEFICS = Recipe(
    ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
    *("<image>", _LLAMA, _VIT | {"image_size": 64}, {"scale_factor": 2, "pad_token_id": 1}, "Idefics3"),
    {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}, "image_mean": [0.4, 0.5, 0.6]},
)
_QWEN = Recipe(
    ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [8, 12, 12]}},
    {"depth": 2, "num_heads": 2, "embed_dim": 64, "hidden_size": 192},
    {"vision_start_token_id": 3, "vision_end_token_id": 4, "video_token_id": 5, "tie_word_embeddings": True},
    *("Qwen2VL", {"max_pixels": 28 * 28 * 40}),
)
_JANUS_TOKENS = ["<image_placeholder>", "<begin_of_image>", "<end_of_image>"]
RECIPES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS._replace(processor="SmolVLM"),
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN._replace(
        vision={
            "depth": 2,
            "num_heads": 2,
            "hidden_size": 64,
            "out_hidden_size": 192,
            "intermediate_size": 100,
        }
        | {"window_size": 56, "fullatt_block_indexes": [1]}
    ),
    "llava": Recipe(["<image>"], "<image>", _LLAMA, _CLIP, {}, "Llava", _CROP),
    "llava_next": Recipe(
        *(["<image>"], "<image>", {"model_type": "mistral", "sliding_window": 40}, _CLIP),
        *(_CANVASES | {"vision_feature_layer": [1, -1]}, "LlavaNext", _CROP | _CANVASES),
    ),
    "janus": Recipe(
        *(_JANUS_TOKENS, _JANUS_TOKENS[0], _LLAMA),
        {name: x for name, x in _VIT.items() if name != "intermediate_size"} | {"projection_dim": 192},
        {
            "vq_config": {
                "num_embeddings": 8,
                "base_channels": 32,
                "channel_multiplier": [1],
                "latent_channels": 32,
            }
            | {"num_res_blocks": 1, "projection_dim": 192, "image_token_embed_dim": 192}
        },
        *("Janus", {"size": _SQUARE, "min_size": 4}),
    ),
    "deepseek_vl": Recipe(
        _JANUS_TOKENS, _JANUS_TOKENS[0], _LLAMA, _SIGLIP, {}, "DeepseekVL", {"size": _SQUARE, "min_size": 4}
    ),
    # An image is longer than the window.
    "gemma3": Recipe(
        *(["<image_soft_token>", "<start_of_image>", "<end_of_image>"], "<start_of_image>", GEMMA3),
        _SIGLIP | {"patch_size": 4, "vision_use_head": False},
        *(
            {"mm_tokens_per_image": 16, "boi_token_index": 3, "eoi_token_index": 4},
            "Gemma3",
            {"size": _SQUARE},
        ),
    ),
    "mllama": Recipe(
        *(["<|image|>"], "<|image|>"),
        {
            "num_hidden_layers": 4,
            "cross_attention_layers": [1, 3],
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        | {"hidden_size": 256},
        {name.removeprefix("num_") if "heads" in name else name: x for name, x in _VIT.items()}
        | {"num_hidden_layers": 3, "num_global_layers": 1, "intermediate_layers_indices": [0, 1]}
        | {"vision_output_dim": 192},
        *({}, "Mllama", {"size": _SQUARE}),
    ),
    "kimi_k25": Recipe(
        *(
            ["<|media_pad|>"],
            "<|media_pad|>",
            DEEPSEEK | {"n_group": 1, "topk_group": 1},
        ),
        {name: x for name, x in _VIT.items() if name != "image_size"}
        | {"patch_size": 14, "pos_emb_height": 6, "pos_emb_width": 6},
        *({"projection_hidden_size": 64, "tie_word_embeddings": False}, None, {"max_patches": 80}),
    ),
}


def processor_class(family):
    module = family.replace("2_5", "2")
    module = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    return getattr(module, f"{RECIPES[family].processor}ImageProcessorPil")


def write_vision_checkpoint(folder, family):
    recipe = RECIPES[family]
    parts = {"text_config": _TEXT | recipe.text, "vision_config": dict(recipe.vision), "image_token_id": 2}
    if family == "mllama":  # As published, its image token is the first after the vocabulary.
        parts["image_token_id"] = parts["text_config"]["vocab_size"] = 512
    config = AutoConfig.for_model(family, **parts, **recipe.whole)
    write_offline_model(folder, config, ["<|unused|>"] if family == "mllama" else recipe.special)
    if family == "mllama":
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(
            [f"<|{n}|>" for n in range(len(tokenizer), 512)] + recipe.special, special_tokens=True
        )
        tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    template = _TEMPLATE.replace("MARKER", recipe.marker)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    if recipe.processor is None:
        (folder / "preprocessor_config.json").write_text(json.dumps(recipe.pixels))
    else:
        processor_class(family)(**recipe.pixels).save_pretrained(folder)
    torch.manual_seed(0)
    randomised(AutoModelForImageTextToText.from_config(config)).to(torch.bfloat16).save_pretrained(folder)
    return folder
