import json

import pytest

from memwatch.units import GIB
from tests.support.commands import invoke

# Qwen2-72B's published sizes. It has 72,706,203,648 parameters.
QWEN2_72B = {"model_type": "qwen2", "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80}
QWEN2_72B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 152064}
QWEN2_72B |= {"max_position_embeddings": 32768, "torch_dtype": "bfloat16", "tie_word_embeddings": False}


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN2_72B))
    return lambda *options: invoke("plan", tmp_path, *options)


def test_a_72b_model_on_eight_gpus_is_planned_from_its_config_alone(plan):
    options = (
        "--device-memory=39.56GiB",
        "--tp-size=8",
        "--mem-fraction-static=0.8",
        "--context-length=8192",
    )
    said = json.loads(plan(*options, "--format=json").stdout)
    ledger, frontend = said["ledgers"]
    assert (frontend["role"], frontend["device"]) == ("frontend", "cpu")
    assert frontend["total_bytes"] + frontend["headroom_bytes"] == frontend["budget_bytes"]
    assert frontend["owners"]["replies/output"] == 128 << 20
    on_every_rank = 161 * 8192  # The norms.
    rope_tables = 64 * (4 + 8)
    assert (
        ledger["owners"]["weights"]
        == 2 * ((72_706_203_648 - on_every_rank) // 8 + on_every_rank) + rope_tables
    )
    assert said["kv_bytes_per_token"] == 80 * 2 * 128 * 2
    assert said["concurrent_requests"] == said["kv_tokens"] // 8192 > 0
    assert ledger["total_bytes"] + ledger["headroom_bytes"] == pytest.approx(0.8 * 39.56 * GIB, rel=1e-4)
    assert ledger["estimated"].keys() == {"baseline", "workspace", "graphs", "communication", "activations"}
    text = plan(*options).stdout
    assert ("16.93 GiB" in text, "~16.93" in text, "~ marks an estimate" in text) == (True, False, True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--device-memory=80GiB"], "more ranks in --tp-size"),
        (["--device-memory=80GiB", "--memory-budget=90GiB"], "more than --device-memory"),
        (["--device-memory=80GiB", "--tp-size=65"], "64 attention heads"),
    ],
)
def test_what_cannot_fit_is_explained(plan, options, named):
    done = plan(*options)
    assert (done.exit_code, named in done.stderr) == (2, True)
