"""SmolLM2-135M-Instruct, the default model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from transformers import AutoTokenizer

from harness.servers import serving
from harness.workloads import Workload, tokens_per_second
from memwatch.units import MIB
from memwatch_models.hub import locate
from memwatch_runtime.settings import DEFAULT_MODEL
from tests.support.checkpoints import reference_greedy
from tests.support.clients import assert_plan_matches, post
from tests.support.programs import PLANTING_SEED, memwatch, unowned_tensor_on_request, wait_for

STORY = (
    "The lighthouse keeper had lived on the island for thirty years. Every evening he climbed the two "
    "hundred steps, trimmed the wick, wound the clockwork, and wrote the weather in a book that nobody "
    "had ever asked to read. One winter morning a boat came in with no one aboard, and"
)
ENDINGS = (" he", " the gulls", " in the bottom of it lay a small wooden box, which", " by noon 🙂 the café")
OPTIONS = ("--device=cpu", "--dtype=float32", "--max-total-tokens=192", "--chunked-prefill-size=24")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(*OPTIONS, env=unowned_tensor_on_request(tmp_path_factory.mktemp("plant"), "cpu")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_the_openai_client_chats_and_report_shows_the_run(server, client):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    choice = client.chat.completions.create(model=DEFAULT_MODEL, messages=question, temperature=0).choices[0]
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    shown = (
        DEFAULT_MODEL,
        "worker rank 0",
        "front end",
        "256.6 MiB",
        "imports",
        "context",
        "prefill",
        "decode",
    )
    wait_for(lambda: all(text in memwatch("report", cwd=server.folder).stdout for text in shown))


def test_greedy_output_equals_transformers_when_concurrent_chunked_cached_and_preempted(server, client):
    folder, prompts = locate(DEFAULT_MODEL), [STORY + ending for ending in ENDINGS]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = [reference_greedy(folder, tokenizer.encode(prompt), 48) for prompt in prompts]

    def complete(prompt):
        options = {"max_tokens": 48, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return client.completions.create(model=DEFAULT_MODEL, prompt=prompt, **options)

    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(complete, prompts))
    assert [r.choices[0].text for r in replies] == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert sum(reply.usage.prompt_tokens_details.cached_tokens >= 48 for reply in replies) == 3
    memory = server.memory()
    assert {event["kind"] for event in memory["processes"][0]["events"]} == {"preemption", "eviction"}
    assert [finding["kind"] for finding in memory["findings"]] == ["kv_exhausted"]


def test_plan_foresees_it(server):
    assert_plan_matches(server, DEFAULT_MODEL, *OPTIONS)


def test_the_ledgers_add_up_and_an_unowned_tensor_is_unattributed(server):
    tokens_per_second(server.url, Workload(4, 8, 32, 40, 8), "ledger")
    worker, _ = ledgers = server.memory()["ledgers"]
    for ledger in ledgers:
        # From the page tables, not from the counter that the ledger reads.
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
