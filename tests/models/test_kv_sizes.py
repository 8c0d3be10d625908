"""What each kind of KV holds, by the ledger."""

import pytest

from harness.servers import serving
from memwatch_runtime.budget import shapes
from memwatch_runtime.ipc.messages import Prompt, SamplingParams, Submit
from tests.support.checkpoints import reference_logits
from tests.support.clients import (
    assert_accounted_and_pausable,
    assert_plan_matches,
    assert_scores_match,
    generate,
    post,
    workers,
)
from tests.support.engines import engine_for, random_prompts, worst_logprob_error
from tests.support.vision import as_base64, noise


def active_bytes_at_500_tokens(folder):
    with engine_for(folder, chunked_prefill_size=64) as (engine, recorder):
        engine.handle(Submit(0, Prompt(random_prompts(500)[0]), SamplingParams(5)))
        while not engine.sent:
            engine.step()
        return recorder.ledgers()[0].owners["kv/active"]


def test_gemma_holds_only_a_window_in_its_sliding_layers(checkpoint):
    page = 16 * 2 * 64 * 4  # Of one layer. With full attention its three layers would hold 96.
    assert active_bytes_at_500_tokens(checkpoint("gemma3-text")) == pytest.approx(
        (32 + 2 * 2) * page, rel=0.03
    )


def test_latent_attention_holds_only_the_compressed_vector(checkpoint):
    assert active_bytes_at_500_tokens(checkpoint("deepseek-v3")) == pytest.approx(
        500 * 3 * (96 + 32) * 4, rel=0.03
    )


def test_a_window_s_pool_is_only_as_large_as_a_batch_can_use(checkpoint):
    folder, prompts = checkpoint("gemma3-text"), random_prompts(400, 130, 300, shared=50)
    with engine_for(folder, max_running_requests=2, chunked_prefill_size=32) as (engine, _):
        assert [group.pages for group in engine.scheduler.pool.groups] == [10, 64]
        assert worst_logprob_error(engine, folder, prompts, 20) < 1e-4


def test_experts_take_a_long_step_through_a_small_workspace(checkpoint, monkeypatch):
    folder, limit = checkpoint("deepseek-v3"), 40_000
    monkeypatch.setattr(shapes, "_MOST_EXPERT_BYTES", limit)
    with engine_for(folder) as (engine, _):
        assert worst_logprob_error(engine, folder, random_prompts(100, 3), 3) < 1e-4
        assert limit / 2 < sum(x.nbytes for x in engine.executor._device.tensors("workspace")) <= limit


@pytest.mark.parametrize("variant", ["gemma3-text", "deepseek-v3"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_text_family_over_http(checkpoint, variant, ranks):
    folder, (prompt,) = checkpoint(variant), random_prompts(90)

    def check(after=87):
        reply = generate(server, input_ids=prompt, logprob_start_len=after)
        expected = reference_logits(folder, prompt + reply["output_ids"]).log_softmax(1)
        assert_scores_match(reply, expected, prompt, after)
        return reply["meta_info"]["cached_tokens"]

    options = "--device=cpu", "--chunked-prefill-size=13", f"--tp-size={ranks}", "--max-total-tokens=999"
    with serving(folder, *options) as server:
        assert (check(0), check()) == (0, 80)
        assert_plan_matches(server, folder, *options)
        assert_accounted_and_pausable(server, check)


def test_cross_attention_kv_is_an_owner_that_is_cached_evicted_and_limited(vision_checkpoint):
    folder, image_bytes = vision_checkpoint("mllama"), 5 * 16 * 2 * 2 * 2 * 64 * 4
    with serving(
        folder, *(options := ("--device=cpu", "--vision-cache-mib=1", "--max-total-tokens=999"))
    ) as server:
        assert_plan_matches(server, folder, *options)
        images = [as_base64(noise(70, 70, seed)) for seed in range(8)]
        for count, image in enumerate(images, 1):
            generate(server, text=" sun<|image|>", image_data=image)
            owners = workers(server)[0]["owners"]
            # Its 68 keys do not touch all of five pages, and the ledger counts what is resident.
            assert 68 / 80 <= owners["kv/cross/cached"] / min(6, count) / image_bytes <= 1
            assert owners["kv/cross/active"] == owners["vision/cache"] == 0
        refusal = post(server, "generate", text="<|image|>" * 7, image_data=images[:7])
        assert (refusal.status_code, "--vision-cache-mib" in refusal.text) == (400, True)
        # Each fits alone, and no two together.
        params = {"max_new_tokens": 5, "repetition_penalty": 1.2}
        batch = {
            "text": ["<|image|>" * 4] * 2,
            "image_data": [images[:4], images[4:]],
            "sampling_params": params,
        }
        assert post(server, "generate", **batch).status_code == 200
