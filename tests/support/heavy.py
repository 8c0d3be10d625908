"""A model that is quick to run, but has memory worth budgeting. Its weights are dummies."""

import json
import shutil

VOCABULARY = 40_000


def heavy_vision_model(tiny, folder):
    """A token has 32 KiB of KV and 156 KiB of logits, and a tile's encoding takes some 50 MiB."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    config["text_config"] |= heads | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 64}
    config["text_config"] |= {"vocab_size": VOCABULARY}
    config["vision_config"] |= {"intermediate_size": 100_000, "hidden_size": 16, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def heavy_kimi(tiny, folder):
    """A token has 34 KiB of KV, the experts have over 20 MiB, and an image takes up to some 50 MiB."""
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
