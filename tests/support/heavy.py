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
