"""KV pages that are miscounted, or run out."""

import json

import httpx

from harness.servers import serving
from tests.support.clients import post
from tests.support.programs import memwatch, plant


def test_a_release_path_that_frees_nothing_is_a_kv_miscount(checkpoint, tmp_path):
    fault = """
        from memwatch_runtime.scheduler.kv.pages import PageAllocator
        PageAllocator.release = lambda *_: None
    """
    with serving(checkpoint(), "--device=cpu", env=plant(tmp_path, fault)) as server:
        response = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 2})
        assert (response.status_code, server.process.wait(30)) == (503, 2)
        report = json.loads(memwatch("report", "--format=json", cwd=server.folder).stdout)
        assert "kv_miscount" in [finding["kind"] for finding in report["findings"]]


def test_a_pool_that_runs_out_is_a_finding_and_one_that_only_evicts_is_not(checkpoint):
    def kinds_after(**body):
        assert post(server, "v1/completions", ignore_eos=True, **body).status_code == 200
        return [finding["kind"] for finding in server.memory()["findings"]]

    with serving(checkpoint(), "--device=cpu", "--max-total-tokens=128") as server:
        for token in range(5):
            assert kinds_after(prompt=[token] * 60, max_tokens=40) == []
        assert post(server, "v1/completions", prompt=[1] * 60, max_tokens=80).status_code == 400
        assert kinds_after(prompt=[[1], [2], [3]], max_tokens=100) == ["kv_exhausted"]
