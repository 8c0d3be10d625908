"""Checks how much memory sliding-window KV, latent KV and the experts' workspace take."""

import pytest

from memwatch_runtime.budget import shapes
from memwatch_runtime.ipc.messages import Prompt, SamplingParams, Submit
from tests.support.engines import engine_for, random_prompts, worst_logprob_error


def active_bytes_at_500_tokens(folder):
    with engine_for(folder, chunked_prefill_size=64) as (engine, recorder):
        engine.handle(Submit(0, Prompt(random_prompts(500)[0]), SamplingParams(5)))
        while not engine.sent:
            engine.step()
        return recorder.ledgers()[0].owners["kv/active"]


def test_gemma_holds_only_a_window_in_its_sliding_layers(checkpoint):
    page_bytes = 16 * 2 * 64 * 4  # This is one layer's page.
    # The full layer holds 32 pages and each sliding layer 2, where three full layers would hold 96.
    expected = (32 + 2 * 2) * page_bytes
    assert active_bytes_at_500_tokens(checkpoint("gemma3-text")) == pytest.approx(expected, rel=0.03)


def test_latent_attention_holds_only_the_compressed_vector(checkpoint):
    expected = 500 * 3 * (96 + 32) * 4  # Each of 3 layers keeps the latent vector and the key's RoPE part.
    assert active_bytes_at_500_tokens(checkpoint("deepseek-v3")) == pytest.approx(expected, rel=0.03)


def test_the_pool_for_sliding_layers_is_only_as_large_as_a_batch_can_use(checkpoint):
    folder, prompts = checkpoint("gemma3-text"), random_prompts(400, 130, 300, shared=50)
    with engine_for(folder, max_running_requests=2, chunked_prefill_size=32) as (engine, _):
        assert [group.pages for group in engine.scheduler.pool.groups] == [10, 64]
        assert worst_logprob_error(engine, folder, prompts, 20) < 1e-4


def test_experts_take_a_long_step_through_a_small_workspace(checkpoint, monkeypatch):
    folder, limit, devices = checkpoint("deepseek-v3"), 40_000, []
    monkeypatch.setattr(shapes, "_MOST_EXPERT_BYTES", limit)
    with engine_for(folder, devices.append) as (engine, _):
        assert worst_logprob_error(engine, folder, random_prompts(100, 3), 3) < 1e-4
        assert limit / 2 < sum(x.nbytes for x in devices[0].tensors("workspace")) <= limit
