"""Checkpoints as they are published, which is often not as transformers would save them today.

published.json has the settings that matter from four models' configs, and their published counts of
parameters. Kimi-VL's count has 64 more for each layer, taken to be the RoPE table that it stores.
"""

import base64
import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from harness.servers import serving
from memwatch import MemwatchError
from memwatch_cli.main import app
from memwatch_kernels.ops import TorchOps
from memwatch_models.decoder import Decoder
from memwatch_models.families import read_config
from memwatch_models.layers import LayerContext
from memwatch_models.loader import SizeCounter
from memwatch_models.sharding import shard_of
from memwatch_models.vision import vision_family
from memwatch_models.vision.tower import load_tower
from memwatch_models.weights import RandomWeights
from memwatch_runtime.frontend.text.tokenizer import Tokenizer
from tests.support.clients import assert_scores_match, generate
from tests.support.engines import engine_for
from tests.support.vision import as_base64, noise, reference_logprobs

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text())


class Listing(RandomWeights):
    def __init__(self):
        super().__init__(torch.bfloat16)
        self.shapes = {}

    def dtype(self, part):
        self.shapes[part.name] = part.shape
        return super().dtype(part)


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_parameter_is_asked_for_and_plan_knows_the_kv(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]["config"]))
    config, tally = read_config(tmp_path), SizeCounter(listing := Listing(), None)
    Decoder(LayerContext(config, shard_of(config), TorchOps(), tally), torch.float32)
    load_tower(vision_family(None, config.vision, 4096).build_tower, TorchOps(), tally, torch.float32)
    assert (
        sum(map(math.prod, listing.shapes.values())) + PUBLISHED[name].get("unread", 0)
        == PUBLISHED[name]["parameters"]
    )
    done = CliRunner().invoke(app, ["plan", str(tmp_path), "--device-memory=80GiB", "--format=json"])
    assert json.loads(done.stdout)["kv_bytes_per_token"] == PUBLISHED[name]["kv_bytes_per_token"]


def renamed(original, folder, *renames, extra=()):
    shutil.copytree(original, folder)
    weights = load_file(original / "model.safetensors")
    for pattern, name in renames:
        assert any(re.search(pattern, key) for key in weights), pattern
        weights = {re.sub(pattern, name, key): tensor for key, tensor in weights.items()}
    save_file(weights | {key: torch.zeros(1) for key in extra}, folder / "model.safetensors")
    return folder


def checksums(folder):
    with engine_for(folder) as (engine, _):
        return engine._rank.control_handler._weights._checksums


@pytest.mark.parametrize("family", ["llava", "llava_next", "gemma3", "deepseek_vl"])
def test_a_tower_that_is_wrapped_as_before_transformers_5_loads_the_same(vision_checkpoint, tmp_path, family):
    wrap = r"(vision_tower|vision_model)\.(vision_model\.)?", r"\1.vision_model."
    extra = ["vision_tower.vision_model.embeddings.position_ids"]
    old = renamed(vision_checkpoint(family), tmp_path / "old", wrap, extra=extra)
    assert checksums(old) == checksums(vision_checkpoint(family))


def test_deepseek_s_draft_layer_is_passed_over_but_another_model_s_extra_layer_is_not(checkpoint, tmp_path):
    extra = ["model.layers.3.eh_proj.weight"]
    assert checksums(renamed(checkpoint("deepseek-v3"), tmp_path / "a", extra=extra))
    with pytest.raises(MemwatchError, match="eh_proj"):
        checksums(renamed(checkpoint(), tmp_path / "b", extra=extra))


def write_tiktoken(folder, added):
    words = [b" s", b"un", b" sun", b"AB", b"Bc", "漢".encode()[:2], "漢".encode(), "a漢".encode()]
    tokens = [bytes([byte]) for byte in range(256)] + words
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["moonshot.Tokenizer", None]},
    }
    settings["added_tokens_decoder"] = {
        index: {"content": text, "special": True} for index, text in added.items()
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "[EOS]"}))


def test_kimi_s_tokenizer_is_read_without_its_code(tmp_path):
    write_tiktoken(tmp_path, {265: "[EOS]", 270: "<|media_pad|>"})
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode("a漢 sunAB<|media_pad|>", special_tokens=True)
    assert (ids, tokenizer.stop_ids) == ([97, 262, 258, 259, 270], {265})


@pytest.mark.parametrize("kind", ["kimi_vl", "kimi_k25"])
def test_moonshot_s_own_layouts_answer_as_transformers_does_and_run_no_code(
    vision_checkpoint, tmp_path, kind
):
    original = vision_checkpoint("kimi_k25")
    renames = [(r"^model\.|(?<=tower\.)encoder\.(?=patch)", ""), (r"model\.(blocks|layers)", "model.layers")]
    config = json.loads((original / "config.json").read_text())
    tower = {name.replace("pos_emb", "init_pos_emb"): x for name, x in config.pop("vision_config").items()}
    del (
        tower["rope_parameters"],
        tower["hidden_act"],
        config["image_token_id"],
        config["projection_hidden_size"],
    )
    if kind == "kimi_vl":
        renames += [
            ("mm_projector", "multi_modal_projector"),
            (r"proj\.0", "linear_1"),
            (r"proj\.2", "linear_2"),
        ]
        config["architectures"], pixels = (
            ["KimiVLForConditionalGeneration"],
            {"in_token_limit": 80, "pad_input": True},
        )
    else:
        tower = {
            f"vt_{name}" if "hidden" in name or "heads" in name else name: x for name, x in tower.items()
        }
        config["architectures"], pixels = (
            ["KimiK25ForConditionalGeneration"],
            {"media_proc_cfg": {"in_patch_limit": 80}},
        )
    folder = renamed(original, tmp_path / "model", *renames)
    config |= {
        "model_type": kind,
        "vision_config": tower | {"model_type": "moonvit"},
        "media_placeholder_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "moonshot.Config"}}))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "moonshot.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    text, image = " sun<|media_pad|> sea", noise(300, 170)
    with serving(folder, "--device=cpu", "--trust-remote-code") as server:
        reply = generate(server, text=text, image_data=as_base64(image), logprob_start_len=0)
        assert ("is not needed" in server.log, (tmp_path / "ran").exists()) == (True, False)
    prompt, expected = reference_logprobs(original, text, [image], reply["output_ids"])
    assert_scores_match(reply, expected, prompt, 0)


def test_cross_attention_leaves_room_for_the_context_that_was_asked_for(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(PUBLISHED["meta-llama/Llama-3.2-11B-Vision-Instruct"]["config"])
    )
    done = CliRunner().invoke(
        app, ["plan", str(tmp_path), "--device-memory=48GiB", "--context-length=131072"]
    )
    assert (done.exit_code, "200.5 MiB an image" in " ".join(done.stdout.split())) == (0, True)
