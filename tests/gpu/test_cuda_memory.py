"""The budget, failed allocations and pauses on a real GPU. Run by `make gpu-check`."""

import pytest
import torch
from transformers import AutoConfig

from harness.memory_loads import call, cycle, fill_the_pool, generate, highest, images_beside_scored_prompts
from harness.offline_model import write_offline_model
from harness.servers import serving
from memwatch.probes.nvml import NvmlProbe
from memwatch.units import GIB, MIB
from tests.support.clients import workers
from tests.support.faults import FAILING, SITES, assert_survives
from tests.support.heavy import VOCABULARY, heavy_vision_model
from tests.support.programs import plant

pytestmark = pytest.mark.gpu
GPUS = min(2, torch.cuda.device_count())
# With one GPU two ranks share it, over gloo and without graphs.
PLACEMENT = ("--device=cuda", "--attention-backend=triton", f"--gpu-id-step={GPUS - 1}")


def used():
    """Returns a function that reads, through NVML, what all processes hold on the GPUs in use.

    The tests' servers must be the only processes there.
    """
    probes = [NvmlProbe(f"GPU-{torch.cuda.get_device_properties(index).uuid}") for index in range(GPUS)]
    return lambda: sum(probe.used_bytes() for probe in probes)


def on_gpus(server):
    return [ledger for ledger in workers(server) if ledger["device"] != "cpu"]


def test_the_budget_holds_under_images_and_scored_prompts_and_is_not_wasted(vision_checkpoint, tmp_path):
    model, level, budget = heavy_vision_model(vision_checkpoint(), tmp_path / "model"), used(), 6 * GIB
    options = ["--load-format=dummy", "--dtype=float32", f"--memory-budget={budget}"]
    idle = level()
    with highest(level) as peak, serving(model, *PLACEMENT, *options) as server:
        fill_the_pool(server, 1000, VOCABULARY)
        assert images_beside_scored_prompts(server, 1000, VOCABULARY, rounds=3) == 48
        assert server.memory()["findings"] == []
    assert 0.85 * budget <= peak[0] - idle <= budget


def test_a_failed_allocation_on_one_rank_of_two_changes_no_answer(vision_checkpoint, tmp_path):
    options = ["--tp-size=2", "--dtype=float32", "--max-running-requests=8", "--disable-cuda-graph"]
    with serving(vision_checkpoint(), *PLACEMENT, *options, env=plant(tmp_path, FAILING)) as server:
        for site in SITES:
            assert_survives(server, vision_checkpoint(), *site, tolerance=2e-3)


@pytest.mark.parametrize("ranks", ["--tp-size=1", "--dp-size=2", "--tp-size=2"])
def test_every_rank_frees_its_weights_and_kv_and_its_graphs_still_work(tmp_path, ranks):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
    }
    write_offline_model(tmp_path, AutoConfig.for_model("llama", **sizes, dtype="bfloat16"))
    level, prompt = used(), list(range(10, 300))
    with serving(tmp_path, *PLACEMENT, "--load-format=dummy", "--memory-budget=12GiB", ranks) as server:
        answer = generate(server, input_ids=prompt)["output_ids"]
        held = [sum(x["plan"][item] for item in ("weights", "kv")) for x in on_gpus(server)]
        awake = level()
        reports = call(server, "sleep?level=1")["ranks"]
        assert awake - level() >= 0.98 * sum(held)
        assert all(report["freed_bytes"] >= 0.98 * size for report, size in zip(reports, held, strict=True))
        assert all(abs(x["unattributed_bytes"]) <= 64 * MIB for x in on_gpus(server))
        call(server, "wake_up")
        assert not any("backup" in ledger["owners"] for ledger in workers(server))
        assert generate(server, input_ids=prompt)["output_ids"] == answer
        cycle(server, 1)
        before = level()
        seconds = cycle(server, 50)
        assert level() - before < 8 * MIB
        assert (generate(server, input_ids=prompt)["output_ids"], server.memory()["findings"]) == (answer, [])
        print(f"{ranks}: a resume took {min(seconds):.2f} to {max(seconds):.2f} s")
