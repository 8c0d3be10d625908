"""Several ranks, on one machine and on two."""

import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest
from safetensors.torch import load_file, save_file

from harness.servers import COMMAND, serving
from memwatch.probes.identity import start_ticks
from memwatch.recording.runs import open_run
from tests.support.checkpoints import reference_logits
from tests.support.clients import assert_scores_match, generate, post, workers
from tests.support.engines import random_prompts
from tests.support.programs import memwatch, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 500, "n": 64, "ignore_eos": True, "stream": True}


def assert_answers_match(server, folder, prompts):
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(
            pool.map(lambda prompt: generate(server, 24, input_ids=prompt, logprob_start_len=0), prompts)
        )
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_scores_match(
            reply, reference_logits(folder, prompt + reply["output_ids"]).log_softmax(1), prompt, 0
        )


def test_tensor_and_data_parallel_together_privately_and_nothing_outlives_kill_9(checkpoint):
    folder, segments = checkpoint("qwen2-two-groups"), set(os.listdir("/dev/shm"))
    with serving(folder, "--device=cpu", "--tp-size=2", "--dp-size=2", "--max-total-tokens=256") as server:
        assert_answers_match(server, folder, random_prompts(30, 50, 70, 90, 110, 130))
        memory = server.memory()
        assert [row["rank"] for row in memory["devices"][0]["processes"]] == [0, 1, 2, 3, None]
        assert [p["counters"].get("requests", 0) > 0 for p in memory["processes"][:4]] == [True, False] * 2
        assert all(ledger["owners"]["kv/cached"] > 0 for ledger in memory["ledgers"][:4])
        (prompt,) = random_prompts(100, seed=1)
        assert [generate(server, input_ids=prompt)["meta_info"]["cached_tokens"] for _ in range(3)] == [
            0,
            96,
            96,
        ]
        assert httpx.get(f"{server.url}/health_generate").status_code == 200
        assert httpx.post(f"{server.url}/flush_cache").status_code == 200
        assert [x["owners"]["kv/cached"] + x["owners"]["kv/active"] for x in workers(server)] == [0] * 4

        family = psutil.Process(server.process.pid).children(recursive=True)
        addresses = {c.laddr.ip for process in family for c in process.net_connections("inet")}
        assert (len(family), addresses) == (4, {"127.0.0.1"})
        server.process.kill()
        wait_for(lambda: not any(start_ticks(process.pid) for process in family))
        assert set(os.listdir("/dev/shm")) <= segments


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_requests_and_the_server_names_it(checkpoint, victim):
    with serving(checkpoint(), "--device=cpu", "--tp-size=2", "--max-running-requests=1") as server:
        pids = [ledger["pid"] for ledger in workers(server)]
        with httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS) as response:
            os.kill(pids[victim], signal.SIGKILL)
            error = [line for line in response.iter_lines() if line][-2]
        told = f"worker rank {victim} (pid {pids[victim]}) was ended by SIGKILL"
        assert (server.process.wait(30), told in error, told in server.log) == (2, True, True)
        assert "Traceback" not in server.log
        assert not any(map(start_ticks, pids))
        findings = json.loads(memwatch("report", "--format=json", cwd=server.folder).stdout)["findings"]
        assert victim in [finding["rank"] for finding in findings if finding["kind"] == "crash"]
        assert "host_oom" not in [finding["kind"] for finding in findings]


@contextmanager
def two_nodes(model, folder, second_model=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--dist-init-addr=127.0.0.1:{probe.getsockname()[1]}"
    common = ["--device=cpu", "--tp-size=2", "--nnodes=2", address]
    second = subprocess.Popen(
        [*COMMAND, "serve", second_model or model, *common, "--node-rank=1"],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        with serving(model, *common) as server:
            yield server, second
    finally:
        second.kill()


def test_two_launches_serve_stop_cleanly_and_report_as_one_run(checkpoint, tmp_path):
    with two_nodes(checkpoint(), tmp_path) as (server, second):
        assert_answers_match(server, checkpoint(), random_prompts(20, 300))
        assert [(ledger["rank"], ledger["owners"]["kv/cached"] > 0) for ledger in workers(server)] == [
            (0, True),
            (1, True),
        ]
        assert post(server, "flush_cache").status_code == 200
        second.terminate()
        server.process.terminate()
        assert (server.process.wait(30), second.wait(30)) == (0, 0)
        runs = [
            shutil.copytree(server.folder / "memwatch-runs", tmp_path / "first"),
            tmp_path / "memwatch-runs",
        ]
    report = json.loads(memwatch("report", *runs, "--format=json").stdout)
    assert [(p["rank"], p["status"]) for p in report["processes"]] == [
        (0, "finished"),
        (1, "finished"),
        (None, "finished"),
    ]
    assert [p.info.rank for p in open_run(runs[1]).processes] == [1]


def test_a_rank_killed_on_another_node_is_named_on_both(checkpoint, tmp_path):
    with two_nodes(checkpoint(), tmp_path) as (server, second):
        os.kill(pid := workers(server)[1]["pid"], signal.SIGKILL)
        told = f"worker rank 1 (pid {pid}) was ended by SIGKILL"
        assert (server.process.wait(30), told in server.log) == (2, True)
        assert (told in second.communicate(timeout=30)[1], second.returncode) == (True, 2)


def test_a_node_with_other_weights_of_the_same_shape_is_refused(checkpoint, tmp_path):
    tuned = shutil.copytree(checkpoint(), tmp_path / "tuned")
    weights = load_file(checkpoint() / "model.safetensors")
    save_file({name: tensor * 1.01 for name, tensor in weights.items()}, tuned / "model.safetensors")
    with (
        pytest.raises(RuntimeError, match="node 1 has model"),
        two_nodes(checkpoint(), tmp_path, second_model=tuned),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--tp-size=3", "--nnodes=2"], "--nnodes"),
        (["--tp-size=2", "--nnodes=2"], "--dist-init-addr"),
        (["--tp-size=2", "--nnodes=2", "--dist-init-addr=0.0.0.0:29500"], "--dist-init-addr"),
        (["--node-rank=1"], "--node-rank"),
    ],
)
def test_a_topology_that_cannot_be_is_refused(tmp_path, options, named):
    done = memwatch("serve", *options, cwd=tmp_path)
    assert (done.returncode, named in done.stderr) == (2, True)
