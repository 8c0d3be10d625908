"""What comes back after a pause, in one process."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load, save

from memwatch_runtime.ipc.messages import ControlResult, Pause, Resume, Update
from tests.support.engines import engine_for, generate, ids, random_prompts

TAGS = ["weights", "kv_cache", "cuda_graph"]
PROMPTS = random_prompts(30, 5)


def order(engine, kind, stages, **options):
    for stage in stages.split():
        engine.handle(kind(0, stage, TAGS, **options))
        assert isinstance(done := engine.sent.pop(), ControlResult)
        assert done.error is None


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_weights_rope_tables_and_graph_buffers_all_come_back(checkpoint, load_format):
    def with_graphs(device):
        device.defaults = replace(device.defaults, graphs=True)

    with engine_for(checkpoint("llama3-rope"), with_graphs, load_format=load_format) as (engine, _):
        before = generate(engine, PROMPTS, 5, logprobs=3)
        order(engine, Pause, "check apply")
        order(engine, Resume, "check apply commit")
        assert generate(engine, PROMPTS, 5, logprobs=3) == before


def test_a_host_backup_needs_no_checkpoint_and_is_not_kept(checkpoint, tmp_path):
    def as_a_gpu(device):
        device.defaults = replace(device.defaults, is_host=False)

    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    with engine_for(folder, as_a_gpu) as (engine, recorder):
        before, weights = generate(engine, PROMPTS, 5, logprobs=3), recorder.ledger("cpu").owners["weights"]
        order(engine, Pause, "check apply", backup=True)
        shutil.rmtree(folder)
        order(engine, Resume, "check apply undo")
        assert recorder.ledger("cpu").owners["backup"] == weights
        order(engine, Resume, "check apply commit")
        assert "backup" not in recorder.ledger("cpu").owners
        assert generate(engine, PROMPTS, 5, logprobs=3) == before


def refusal(engine, control):
    engine.handle(control)
    return engine.sent.pop().error


def rewritten(folder, value=0.5, *, in_place):
    """Changes one weight, in the same file or in a new one that takes its name."""
    file = folder / "model.safetensors"
    weights = load(file.read_bytes())
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] = value
    if not in_place:
        file.unlink()
    file.write_bytes(save(weights, {"format": "pt"}))
    return folder


LOSSES = {
    "deleted": shutil.rmtree,
    "renamed": lambda folder: folder.rename(folder.with_name("elsewhere")),
    "replaced": lambda folder: rewritten(folder, in_place=False),
    "touched": lambda folder: (folder / "model.safetensors").touch(),
}


@pytest.mark.parametrize("updated", [False, True], ids=["loaded", "updated"])
@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("loss", LOSSES)
def test_weights_come_back_after_their_checkpoint_has_gone(checkpoint, tmp_path, loss, when, updated):
    folder = rewritten(shutil.copytree(checkpoint(), tmp_path / "model"), 9, in_place=True)
    with engine_for(checkpoint() if updated else folder) as (engine, _):
        for stage in ("check", "apply", "commit") if updated else ():
            assert refusal(engine, Update(0, stage, str(folder))) is None
        before = generate(engine, PROMPTS, 5, logprobs=3)
        if when == "before":
            LOSSES[loss](folder)
        order(engine, Pause, "check apply")
        if when == "during":
            LOSSES[loss](folder)
        order(engine, Resume, "check apply commit")
        assert generate(engine, PROMPTS, 5, logprobs=3) == before


@pytest.mark.parametrize("damage", ["overwritten", "cut short"])
def test_a_pause_is_refused_while_the_only_copy_is_in_memory(checkpoint, tmp_path, damage):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    with engine_for(folder) as (engine, _):
        before = generate(engine, PROMPTS, 5, logprobs=3)
        if damage == "overwritten":
            rewritten(folder, in_place=True)
        else:
            os.truncate(folder / "model.safetensors", 5000)
        for backup in (False, True):  # The CPU has nowhere else to keep them.
            assert "only copy" in (refusal(engine, Pause(0, "check", TAGS, backup)) or "")
        assert refusal(engine, Pause(0, "check", ["kv_cache"])) is None
        shutil.rmtree(folder)
        shutil.copytree(checkpoint(), folder)
        order(engine, Pause, "check apply")
        order(engine, Resume, "check apply commit")
        assert generate(engine, PROMPTS, 5, logprobs=3) == before


@pytest.mark.parametrize(
    ("value", "dtype", "refused"),
    [(math.nan, "auto", True), (-math.inf, "auto", True), (1e6, "float16", True), (1e6, "auto", False)],
)
def test_an_update_that_is_not_finite_is_refused_before_any_write(
    checkpoint, tmp_path, value, dtype, refused
):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    with engine_for(folder, dtype=dtype) as (engine, _):
        before = generate(engine, PROMPTS, 5, logprobs=3)
        error = refusal(engine, Update(0, "check", str(rewritten(folder, value, in_place=True))))
        assert ("up_proj.weight has values that are not finite" in (error or "")) == refused
        assert list(map(ids, generate(engine, PROMPTS, 5))) == list(map(ids, before))


def test_a_checkpoint_that_changes_after_its_check_is_not_taken(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    with engine_for(checkpoint()) as (engine, _):
        assert refusal(engine, Update(0, "check", str(folder))) is None
        rewritten(folder, math.nan, in_place=True)
        assert "changed during the update" in (refusal(engine, Update(0, "apply", str(folder))) or "")


def test_only_the_files_of_the_weights_in_use_stay_open(checkpoint, tmp_path):
    def held():
        return {Path(x.path).parent.name for x in psutil.Process().open_files() if str(tmp_path) in x.path}

    first, second, third = (shutil.copytree(checkpoint(), tmp_path / name) for name in "abc")
    with engine_for(first) as (engine, _):
        for folder, last in ((second, "commit"), (third, "undo")):
            for stage in ("check", "apply", last):
                assert refusal(engine, Update(0, stage, str(folder))) is None
            assert held() == {"b"}
