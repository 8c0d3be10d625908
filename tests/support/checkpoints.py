"""Tiny random checkpoints of each family, and what transformers computes from them."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.offline_model import write_offline_model

VOCAB = 520
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SHORT = {"rope_theta": 10000.0, "original_max_position_embeddings": 64}

VARIANTS = {
    "llama": {"family": "llama", "tie_word_embeddings": True},
    "llama-biases": {"family": "llama", "attention_bias": True, "mlp_bias": True, "stored": torch.float32},
    "llama3-rope": {"family": "llama", "rope_parameters": {"rope_type": "llama3", **_LLAMA3, **_SHORT}},
    "linear-rope": {
        "family": "llama",
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
    },
    "mistral-window": {"family": "mistral", "sliding_window": 21, "stored": torch.float16},
    "qwen2-yarn": {"family": "qwen2", "rope_parameters": {"rope_type": "yarn", "factor": 8.0, **_SHORT}},
    "qwen2-two-groups": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2},
}


def write_checkpoint(folder, family, stored=torch.bfloat16, shard="1GB", **settings):
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 512}
    config = AutoConfig.for_model(family, **sizes | {"vocab_size": VOCAB} | settings)
    write_offline_model(folder, config)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    # Large weights and biases, and norms far from 1, so that a mistake in any of them moves the logits.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1, 0.3) if "norm" in name else parameter.normal_(0, 0.1)
    model.to(stored).save_pretrained(folder, max_shard_size=shard)
    return folder


@functools.lru_cache(maxsize=2)
def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.inference_mode()
def reference_logits(folder, tokens):
    return reference_model(folder)(torch.tensor([tokens])).logits[0]


@torch.inference_mode()
def reference_greedy(folder, prompt, count):
    """Exactly `count` tokens: the end-of-text token neither stops it nor is suppressed."""
    out = reference_model(folder).generate(
        torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=[-1], pad_token_id=0
    )
    return out[0, len(prompt) :].tolist()
