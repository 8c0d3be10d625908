"""Each model family on a real GPU, with graphs. Run by `make gpu-check-families`."""

import pytest
import torch

from tests.support.attention import BATCHES, UNUSUAL_SHAPES, attention_error
from tests.support.engines import engine_for, random_prompts, worst_error_with_images, worst_logprob_error
from tests.support.ops import assert_triton_ops_match
from tests.support.vision import FAMILIES

pytestmark = pytest.mark.gpu
OPTIONS = {"device": "cuda", "max_running_requests": 4, "chunked_prefill_size": 20}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_operations(dtype, tolerance):
    assert_triton_ops_match(dtype, "cuda:0", tolerance)


@pytest.mark.parametrize("shape", UNUSUAL_SHAPES.values(), ids=UNUSUAL_SHAPES)
@pytest.mark.parametrize("batch", BATCHES)
def test_attention_in_bfloat16(shape, batch):
    from memwatch_kernels.attention.triton import TritonAttention

    assert (
        attention_error(TritonAttention(shape), shape, BATCHES[batch], torch.bfloat16, device="cuda:0") < 0.05
    )


@pytest.mark.parametrize("variant", ["gemma3-text", "deepseek-v3"])
def test_a_text_family_matches_transformers(checkpoint, variant):
    with engine_for(checkpoint(variant), **OPTIONS) as (engine, _):
        assert (
            worst_logprob_error(engine, checkpoint(variant), random_prompts(3, 70, 18), [10, 20, 30]) < 1e-3
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_vision_family_matches_transformers(vision_checkpoint, family):
    with engine_for(vision_checkpoint(family), **OPTIONS) as (engine, _):
        assert worst_error_with_images(engine, vision_checkpoint(family)) < 2e-3
