"""Each vision family against transformers, through a real server on one rank and on two."""

import pytest

from benchmarks.servers import serving
from memwatch_models.families import read_config
from memwatch_models.vision import vision_family
from tests.support.clients import assert_scores_match, generate, phase_count
from tests.support.vision import FAMILIES, as_base64, marker, noise, reference_logprobs

IMAGES = [noise(150, 70), noise(90, 200, seed=1)]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_images_match_transformers_cached_and_not(vision_checkpoint, family, ranks):
    folder, text = vision_checkpoint(family), f" sun{marker(family)} moon river{marker(family)}" + " sea" * 20

    def check(text, images, after):
        length = len(reference_logprobs(folder, text, images, [])[0])
        reply = generate(
            server, text=text, image_data=list(map(as_base64, images)), logprob_start_len=after % length
        )
        prompt, expected = reference_logprobs(folder, text, images, reply["output_ids"])
        assert_scores_match(reply, expected, prompt, after % length)
        return reply["meta_info"]["cached_tokens"] / length

    # Chunks of 13 tokens cut through every image.
    with serving(
        folder, "--device=cpu", "--dtype=float32", "--chunked-prefill-size=13", f"--tp-size={ranks}"
    ) as server:
        assert check(text, IMAGES, 0) == 0
        encodes = phase_count(server, "encode")
        assert check(text, IMAGES, -3) > 0.8
        assert 0 < check(text, IMAGES, 20) < 0.5  # The cached prefix ends inside the first image.
        assert check(" star" + text, IMAGES[::-1], -3) == 0
        assert phase_count(server, "encode") == encodes > 0
        assert check(text, [noise(150, 70, seed=2), IMAGES[1]], -3) == 0


def test_a_qwen_image_is_scaled_down_to_what_the_encoder_takes_at_once(vision_checkpoint):
    folder = vision_checkpoint("qwen2_vl")
    families = (vision_family(folder, read_config(folder).vision, tokens) for tokens in (4096, 9))
    assert [family.process(noise(300, 300))[0].grid for family in families] == [(6, 6), (3, 3)]
