"""Each vision family against transformers, through a real server on one rank and on two."""

import json

import pytest

from harness.servers import serving
from memwatch_models.families import read_config
from memwatch_models.vision import vision_family
from tests.support.clients import assert_accounted_and_pausable, assert_scores_match, generate, phase_count
from tests.support.vision import FAMILIES, as_base64, marker, noise, reference_logprobs

IMAGES = [noise(150, 70), noise(90, 200, seed=1)]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_images_match_transformers_cached_and_not(vision_checkpoint, family, ranks):
    folder, image = vision_checkpoint(family), marker(family)
    text = f" sun{image} moon river{image}" + " sea" * 60

    def check(text, images, after):
        length = len(reference_logprobs(folder, text, images, [])[0])
        reply = generate(
            server, text=text, image_data=list(map(as_base64, images)), logprob_start_len=after % length
        )
        prompt, expected = reference_logprobs(folder, text, images, reply["output_ids"])
        assert_scores_match(reply, expected, prompt, after % length)
        return reply["meta_info"]["cached_tokens"] / length

    # Chunks of 13 tokens cut through every image.
    options = "--device=cpu", "--dtype=float32", "--chunked-prefill-size=13", f"--tp-size={ranks}"
    with serving(folder, *options) as server:
        assert check(text, IMAGES, 0) == 0
        encodes = phase_count(server, "encode")
        assert check(text, IMAGES, -3) > 0.7
        assert 0 < check(text, IMAGES, 20) < 0.5  # The cached prefix ends inside the first image.
        assert check(" star" + text, IMAGES[::-1], -3) == 0
        assert check(f"{image}{image} sun", IMAGES, 0) == check(" sea" * 20, [], 0) == 0
        assert phase_count(server, "encode") == encodes > 0
        assert check(text, [noise(150, 70, seed=2), IMAGES[1]], -3) == 0
        assert_accounted_and_pausable(server, lambda: check(text, IMAGES, -3))


def test_a_qwen_image_is_scaled_down_to_what_the_encoder_takes_at_once(vision_checkpoint):
    folder = vision_checkpoint("qwen2_vl")
    families = (vision_family(folder, read_config(folder).vision, tokens) for tokens in (4096, 9))
    assert [family.process(noise(300, 300))[0].grid for family in families] == [(6, 6), (3, 3)]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_shape_of_image_passes_the_bounds_that_are_planned_for(vision_checkpoint, family):
    ours = vision_family(folder := vision_checkpoint(family), read_config(folder).vision, 4096)
    bounds = ours.bounds()
    for size in [(1, 1), (27, 900), (1400, 29), (139, 139), (69, 330), (700, 500)]:
        layout, pixels = ours.process(noise(*size))
        assert 0 < (layout.keys[1] if layout.keys else layout.slots) <= bounds.tiles * bounds.tokens
        assert len(pixels) <= bounds.tiles * bounds.shape[0]


@pytest.mark.parametrize(
    ("size", "limit", "grid"),
    [((30, 57), 80, (6, 4)), ((1000, 500), 80, (8, 14)), ((9000, 20), 4096, (2, 512))],
)
def test_kimi_scales_to_its_limits_and_pads_with_black(vision_checkpoint, size, limit, grid):
    ours = vision_family(None, read_config(vision_checkpoint("kimi_k25")).vision, limit // 4)
    layout, patches = ours.process(noise(*size).point(lambda _: 200))
    assert (layout.grid, patches[0].min(), patches[-1, :, -1, -1].max()) == (grid, 200, 0)


def test_llava_takes_siglip_s_processor_and_refuses_an_image_that_it_would_stretch_enormously(
    vision_checkpoint, tmp_path
):
    config = read_config(folder := vision_checkpoint("llava")).vision
    with pytest.raises(ValueError, match="50,000,000 pixels"):
        vision_family(folder, config, 4096).process(noise(1, 60_000))
    settings = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert vision_family(tmp_path, config, 4096).process(noise(50, 90))[1].shape == (1, 3, 32, 32)
