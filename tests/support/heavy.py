"""Configs of models that are quick to run but take enough memory to test a budget, with dummy weights."""

import json
import shutil

VOCABULARY = 40_000


def heavy_vision_model(tiny, folder):
    """Writes an Idefics3 with 32 KiB of KV and 156 KiB of logits a token, and about 50 MiB for an encode."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    config["text_config"] |= heads | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 64}
    config["text_config"] |= {"vocab_size": VOCABULARY}
    config["vision_config"] |= {"intermediate_size": 100_000, "hidden_size": 16, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def heavy_kimi(tiny, folder):
    """Writes a Kimi with 34 KiB of KV a token, over 20 MiB for experts, and up to 50 MiB for an encode."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    text = {"hidden_size": 32, "num_hidden_layers": 16, "first_k_dense_replace": 15, "vocab_size": VOCABULARY}
    text |= {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "kv_lora_rank": 512,
        "moe_intermediate_size": 2048,
    }
    config["text_config"] |= text
    config["vision_config"] |= {"intermediate_size": 16_000, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"max_patches": 256, "size": {"max_height": 32}})
    )
    return folder
