"""Two ranks and images on real GPUs. Run by `make gpu-check`."""

import pytest
import torch

from harness.servers import serving
from tests.support.clients import assert_scores_match, generate, post, workers
from tests.support.programs import plant
from tests.support.vision import as_base64, marker, noise, reference_logprobs

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NOT RUN: it needs two GPUs")
OPTIONS = ("--device=cuda", "--dtype=float32", "--max-total-tokens=4096", "--max-running-requests=4")


@pytest.mark.parametrize("step", [pytest.param(0, id="gloo"), pytest.param(1, id="nccl", marks=two_gpus)])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_two_ranks_match_transformers_and_keep_to_their_devices(vision_checkpoint, family, step):
    folder, text, image = vision_checkpoint(family), f" sun{marker(family)} moon", noise(150, 70)
    with serving(folder, *OPTIONS, "--tp-size=2", f"--gpu-id-step={step}") as server:
        reply = generate(server, text=text, image_data=as_base64(image), logprob_start_len=0)
        prompt, expected = reference_logprobs(folder, text, [image], reply["output_ids"])
        assert_scores_match(reply, expected, prompt, 0, tolerance=2e-3)
        assert post(server, "flush_cache").status_code == 200
        gpus = [ledger for ledger in workers(server) if ledger["device"] != "cpu"]
        assert [ledger["device"] for ledger in gpus] == ["cuda:0", f"cuda:{step}"]
        assert [x["owners"][owner] for x in gpus for owner in ("kv/cached", "vision/cache")] == [0] * 4
        assert server.memory()["findings"] == []


@two_gpus
def test_a_tensor_on_gpu_0_is_wrong_device_with_its_line(checkpoint, tmp_path):
    fault = """
        import torch
        from memwatch_runtime.worker.startup import Startup
        run, held = Startup.run, []
        def run_and_stray(startup):
            torch.cuda.memory._record_memory_history("state", stacks="python")
            held.append(torch.ones(1 << 20, device="cuda:0"))
            return run(startup)
        Startup.run = run_and_stray
    """
    with serving(checkpoint(), *OPTIONS, "--dp-size=2", env=plant(tmp_path, fault, rank=1)) as server:
        (finding,) = server.memory()["findings"]
    assert (finding["kind"], finding["rank"], finding["device"]) == ("wrong_device", 1, "cuda:0")
    assert "sitecustomize.py:" in finding["site"]
