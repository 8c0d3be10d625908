"""Calls to a running server, and checks of its replies, that several tests make."""

import json

import pytest
from typer.testing import CliRunner

from harness.servers import HTTP
from memwatch.recording.runs import open_run
from memwatch_cli.main import app
from tests.support.programs import wait_for


def post(server, route, **body):
    return HTTP.post(f"{server.url}/{route}", json=body)


def generate(server, new_tokens=4, **body):
    """Calls `/generate` greedily and with log-probabilities, and returns the reply."""
    params = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True, "logit_bias": {"2": -100}}
    response = post(
        server, "generate", sampling_params=params, return_logprob=True, top_logprobs_num=20, **body
    )
    assert response.status_code == 200, response.text
    return response.json()


def assert_scores_match(reply, expected, prompt, after, tolerance=2e-4):
    """Checks a reply's log-probabilities. `expected` has a row after each token of the prompt and output."""
    meta = reply["meta_info"]
    chosen = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert [token for _, token, _ in chosen] == prompt[after + 1 :] + reply["output_ids"]
    tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
    for row, one, top in zip(expected[after:-1], chosen, tops, strict=True):
        row = [*row.tolist(), -9999]  # An image's token may be the first beyond the vocabulary.
        assert [x[0] for x in (one, *top)] == pytest.approx([row[x[1]] for x in (one, *top)], abs=tolerance)
        assert top[0][0] == pytest.approx(max(row), abs=tolerance)


def metric(server, name):
    """Returns the value of a Prometheus series that has no labels."""
    lines = HTTP.get(f"{server.url}/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"memwatch_{name} "))


def stalls(memory):
    return [finding for finding in memory["findings"] if finding["kind"] == "stall"]


def workers(server):
    """Returns a fresh ledger of each worker."""
    return [ledger for ledger in server.memory()["ledgers"] if ledger["role"] == "worker"]


def phase_count(server, name):
    """Returns how many times rank 0 has run a phase, once its recording has caught up."""
    now = workers(server)[0]["time"]

    def caught_up():
        process = open_run(server.folder / "memwatch-runs").processes[0]
        return process.last_time > now and process

    return sum(
        phase.count for phase in wait_for(caught_up).phases if phase.name == name and phase.device == "cpu"
    )


def assert_plan_matches(server, model, *options):
    """Checks `memwatch plan` against the first rank of a server that was started with the same options."""
    done = CliRunner().invoke(app, ["plan", str(model), *options, "--format=json"])
    (said, frontend), seen = json.loads(done.stdout)["ledgers"], workers(server)[0]
    planned = server.memory()["ledgers"][-1]["plan"]
    for item in frontend["owners"].keys() - frontend["estimated"].keys():
        assert frontend["owners"][item] == planned[item]
    for owner in ("weights", "vision/weights"):
        assert said["owners"].get(owner) == seen["owners"].get(owner)
    assert said["owners"]["kv"] == seen["plan"]["kv"]
    assert said["total_bytes"] == pytest.approx(
        sum(seen["plan"].values()) - seen["plan"]["headroom"], rel=0.1
    ), (said["owners"], seen["plan"])


def assert_accounted_and_pausable(server, check):
    """Checks that the workers' ledgers add up, and that the server answers rightly after a pause.

    `check` compares an answer with the truth, and returns the share of its prompt that was cached.
    """
    for ledger in workers(server):
        assert abs(ledger["unattributed_bytes"]) <= 0.02 * ledger["total_bytes"]
        assert ledger["peak_bytes"] <= sum(ledger["plan"].values()) <= ledger["budget_bytes"]
        assert not any(size for owner, size in ledger["owners"].items() if owner.endswith("/active"))
    assert post(server, "release_memory_occupation").status_code == 200
    for ledger in workers(server):
        assert not any(n for x, n in ledger["owners"].items() if x.startswith("kv/") or x.endswith("weights"))
    assert post(server, "resume_memory_occupation").status_code == 200
    assert check() == 0
    assert server.memory()["findings"] == []
