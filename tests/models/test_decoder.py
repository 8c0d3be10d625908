"""Compares each text family with transformers through the scheduler: batched, chunked and prefix-cached."""

import pytest

from memwatch_kernels.ops import TorchOps
from tests.support.checkpoints import VARIANTS
from tests.support.engines import engine_for, random_prompts, worst_logprob_error

PROMPTS = random_prompts(3, 70, 18, shared=35)


@pytest.mark.parametrize(("ranks", "new_tokens"), [(1, 30), (2, 4)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(checkpoint, variant, ranks, new_tokens):
    folder = checkpoint(variant)
    with engine_for(folder, ranks=ranks, chunked_prefill_size=40) as (engine, _):
        assert worst_logprob_error(engine, folder, PROMPTS, new_tokens) < 1e-4


@pytest.mark.usefixtures("interpreted_triton")
def test_the_triton_back_end_gives_the_same(checkpoint):
    """One model with full and sliding layers is enough: tests/kernels has each variant of the kernel."""
    folder, prompts = checkpoint("qwen2-two-groups"), random_prompts(1, 10, shared=17)
    options = {"attention_backend": "triton", "chunked_prefill_size": 20, "max_running_requests": 2}
    with engine_for(folder, **options) as (engine, _):
        assert worst_logprob_error(engine, folder, prompts, 2) < 1e-4


@pytest.mark.parametrize("variant", ["qwen2-two-groups", "qwen3"])
def test_a_processor_without_our_kernels_gives_the_same(checkpoint, variant):
    def without_kernels(device):
        device.ops = TorchOps()

    with engine_for(checkpoint(variant), without_kernels, attention_backend="torch") as (engine, _):
        assert worst_logprob_error(engine, checkpoint(variant), PROMPTS, 8) < 1e-4


@pytest.mark.parametrize("variant", ["llama", "mistral-window", "qwen2-two-groups"])
def test_preemption_and_eviction_change_nothing(checkpoint, variant):
    folder, prompts = checkpoint(variant), random_prompts(9, 20, 5, 14, shared=17)
    with engine_for(folder, max_total_tokens=128, chunked_prefill_size=24) as (engine, recorder):
        for _ in range(2):
            assert worst_logprob_error(engine, folder, prompts, 70) < 1e-4
        assert {event["kind"] for event in recorder.reading()["events"]} == {"preemption", "eviction"}


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float16", 0.03)])
def test_a_16_bit_dtype_rounds_weights_and_kv(checkpoint, dtype, tolerance):
    with engine_for(checkpoint("llama-biases"), dtype=dtype) as (engine, _):
        assert 1e-4 < worst_logprob_error(engine, checkpoint("llama-biases"), PROMPTS, 4) < tolerance
