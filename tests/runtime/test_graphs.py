"""The bucket, padding and static-buffer logic of decode graphs. Only capture and replay need a GPU."""

from dataclasses import replace

import pytest

from tests.support.engines import engine_for, random_prompts, worst_error_with_images, worst_logprob_error


@pytest.mark.parametrize("backend", ["auto", "triton", "flashinfer"])
def test_padded_decodes_over_fixed_buffers_match_transformers(request, checkpoint, backend):
    folder, captured, replayed = checkpoint("qwen2-two-groups"), [], set()

    def with_graphs(device):
        def capture(step):
            size = len(step.args[0].tokens)
            captured.append(size)
            return lambda: (replayed.add(size), step())

        device.defaults, device.capture = replace(device.defaults, graphs=True), capture
        if backend != "auto":
            make = request.getfixturevalue(
                "interpreted_triton" if backend == "triton" else "flashinfer_standin"
            )
            device.attention = lambda asked, shapes, *_: (backend, [make(shape) for shape in shapes])

    with engine_for(folder, with_graphs, max_running_requests=6) as (engine, recorder):
        # The longest finishes first, so its row of the page table is left stale for shorter ones.
        assert worst_logprob_error(engine, folder, random_prompts(90, 15, 30, 2, 47), [2, 3, 4, 5, 6]) < 1e-4
        assert recorder.ledgers()[0].owners["graphs"] > 0
    assert captured == [6, 4, 2, 1] * 2  # First to measure them, and then over the real pool.
    assert replayed == {6, 4, 2, 1}


@pytest.mark.parametrize("family", ["gemma3", "mllama", "kimi_k25"])
def test_all_that_a_gpu_would_run_matches_transformers(vision_checkpoint, interpreted_triton, family):
    from memwatch_kernels.triton_ops import TritonOps

    def like_a_gpu(device):
        device.defaults, device.ops = replace(device.defaults, graphs=True), TritonOps()

    options = {"attention_backend": "triton", "max_running_requests": 4, "chunked_prefill_size": 20}
    with engine_for(vision_checkpoint(family), like_a_gpu, **options) as (engine, _):
        assert worst_error_with_images(engine, vision_checkpoint(family)) < 2e-4


def test_disable_cuda_graph(checkpoint):
    def with_graphs(device):
        device.defaults = replace(device.defaults, graphs=True)

    with engine_for(checkpoint(), with_graphs, disable_cuda_graph=True) as (engine, _):
        assert engine.executor.graphs is None
