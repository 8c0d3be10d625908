"""Serves the real weights of SmolLM2-135M-Instruct, the default model."""

import openai
import psutil
import pytest
from transformers import AutoTokenizer

from harness.servers import serving
from harness.workloads import Workload, tokens_per_second
from memwatch.units import MIB
from memwatch_models.hub import locate
from memwatch_runtime.settings import DEFAULT_MODEL
from tests.support.checkpoints import reference_logits
from tests.support.clients import assert_plan_matches, post
from tests.support.programs import PLANTING_SEED, memwatch, unowned_tensor_on_request, wait_for

STORY = (
    "The lighthouse keeper had lived on the island for thirty years. Every evening he climbed the two "
    "hundred steps, trimmed the wick, wound the clockwork, and wrote the weather in a book that nobody "
    "had ever asked to read. One winter morning a boat came in with no one aboard, and"
)
ENDINGS = (" he", " the gulls", " in the bottom of it lay a small wooden box, which", " by noon 🙂 the café")
OPTIONS = ("--device=cpu", "--dtype=float32", "--max-total-tokens=128", "--chunked-prefill-size=24")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(*OPTIONS, env=unowned_tensor_on_request(tmp_path_factory.mktemp("plant"), "cpu")) as server:
        yield server


def test_the_openai_client_chats_and_report_shows_the_run(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    choice = client.chat.completions.create(model=DEFAULT_MODEL, messages=question, temperature=0).choices[0]
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    processes = DEFAULT_MODEL, "worker rank 0", "front end"
    owners_and_phases = "256.6 MiB", "imports", "context", "prefill", "decode"

    def report_shows_everything():
        report = memwatch("report", cwd=server.folder).stdout
        return all(text in report for text in (*processes, *owners_and_phases))

    wait_for(report_shows_everything)


def test_greedy_output_equals_transformers_when_batched_chunked_cached_and_preempted(server):
    folder, texts = locate(DEFAULT_MODEL), [STORY + ending for ending in ENDINGS]
    params = {"max_new_tokens": 16, "temperature": 0, "ignore_eos": True}
    replies = post(server, "generate", text=texts, sampling_params=params).raise_for_status().json()
    prompts = AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    for prompt, reply in zip(prompts, replies, strict=True):
        # If each token is transformers' choice after those before it, the whole is its greedy output.
        logits = reference_logits(folder, prompt + reply["output_ids"])[len(prompt) - 1 : -1]
        assert (reply["output_ids"], len(logits)) == (logits.argmax(1).tolist(), 16)
    assert sum(reply["meta_info"]["cached_tokens"] >= 48 for reply in replies) == 3
    memory = server.memory()
    assert {event["kind"] for event in memory["processes"][0]["events"]} == {"preemption", "eviction"}
    assert [finding["kind"] for finding in memory["findings"]] == ["kv_exhausted"]


def test_plan_matches_the_server(server):
    assert_plan_matches(server, DEFAULT_MODEL, *OPTIONS)


def test_the_ledgers_add_up_and_an_unowned_tensor_is_unattributed(server):
    tokens_per_second(
        server.url, Workload(streams=4, requests=4, shared_tokens=16, own_tokens=8, output_tokens=4), "ledger"
    )
    worker, _ = ledgers = server.memory()["ledgers"]
    for ledger in ledgers:
        # This comes from the page tables, and not from the counter that the ledger reads.
        resident = sum(mapping.rss for mapping in psutil.Process(ledger["pid"]).memory_maps())
        assert ledger["total_bytes"] == pytest.approx(resident, rel=0.01)
        assert abs(ledger["unattributed_bytes"]) <= 0.02 * resident
        assert ledger["unknown"] == {}
    assert worker["owners"]["kv/active"] == 0 < worker["owners"]["kv/cached"]
    post(server, "v1/completions", prompt="a", max_tokens=1, seed=PLANTING_SEED).raise_for_status()
    memory = server.memory()
    moved = memory["ledgers"][0]["unattributed_bytes"] - worker["unattributed_bytes"]
    assert moved == pytest.approx(96 * MIB, abs=5 * MIB)
    assert (memory["findings"][0]["kind"], memory["findings"][0]["rank"]) == ("unattributed", 0)
