"""What comes back after a pause, in one process."""

import shutil
from dataclasses import replace

import pytest

from memwatch_runtime.messages import Done, Pause, Resume
from tests.support.engines import engine_for, generate, random_prompts

TAGS = ["weights", "kv_cache", "cuda_graph"]
PROMPTS = random_prompts(30, 5)


def order(engine, kind, stages, **options):
    for stage in stages.split():
        engine.handle(kind(0, stage, TAGS, **options))
        assert isinstance(done := engine.sent.pop(), Done)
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
