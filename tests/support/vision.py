"""Tiny vision-language checkpoints, images for them, and what transformers computes from both."""

import base64
import functools
import io
import json

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from benchmarks.offline_model import write_offline_model
from tests.support.checkpoints import VOCAB

FAMILIES = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl")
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


def marker(family):
    return "<|vision_start|><|image_pad|><|vision_end|>" if "qwen" in family else "<image>"


def _processor_class(family):
    return {"idefics3": Idefics3ImageProcessorPil, "smolvlm": SmolVLMImageProcessorPil}.get(
        family, Qwen2VLImageProcessorPil
    )


def write_vision_checkpoint(folder, family):
    if "qwen" in family:
        special = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
        text = _TEXT | {
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [8, 12, 12]}
        }
        vision = {"depth": 2, "num_heads": 2, "embed_dim": 64, "hidden_size": 192}
        if family == "qwen2_5_vl":
            vision = {
                "depth": 2,
                "num_heads": 2,
                "hidden_size": 64,
                "out_hidden_size": 192,
                "intermediate_size": 100,
            }
            vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
        extra = {
            "vision_start_token_id": 3,
            "vision_end_token_id": 4,
            "video_token_id": 5,
            "tie_word_embeddings": True,
        }
        pixels = {"max_pixels": 28 * 28 * 40}
    else:
        special = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
        text, extra = _TEXT | {"model_type": "llama"}, {"scale_factor": 2, "pad_token_id": 1}
        vision = {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        vision |= {"image_size": 64, "patch_size": 8}
        pixels = {
            "size": {"longest_edge": 128},
            "max_image_size": {"longest_edge": 64},
            "image_mean": [0.4, 0.5, 0.6],
        }
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, image_token_id=2, **extra)
    write_offline_model(folder, config, special)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": _TEMPLATE.replace("MARKER", marker(family))})
    )
    _processor_class(family)(**pixels).save_pretrained(folder)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1, 0.3) if "norm" in name and "bias" not in name else parameter.normal_(0, 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_base64(image):
    return base64.b64encode(saved(image)).decode()


def image_part(image):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{as_base64(image)}"}}


@functools.lru_cache(maxsize=1)
def _reference(folder):
    return AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.inference_mode()
def reference_logprobs(folder, text, images, output):
    """The prompt's tokens, and the log-probabilities after each of them and of `output`."""
    model, tokenizer = _reference(folder), AutoTokenizer.from_pretrained(folder)
    family = model.config.model_type
    processor = _processor_class(family).from_pretrained(folder)
    if "qwen" in family:
        inputs = dict(processor(images=images, return_tensors="pt"))
        first, *rest = text.split("<|image_pad|>")
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        prompt = tokenizer.encode(
            first + "".join("<|image_pad|>" * n + part for n, part in zip(counts, rest, strict=True))
        )
        inputs["mm_token_type_ids"] = (torch.tensor([prompt + [0] * len(output)]) == 2).int()
    else:
        inputs = dict(
            Idefics3Processor(processor, tokenizer, image_seq_len=16)(
                text=text, images=[images], return_tensors="pt"
            )
        )
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]
    return prompt, model(input_ids=torch.tensor([prompt + output]), **inputs).logits[0].log_softmax(1)
