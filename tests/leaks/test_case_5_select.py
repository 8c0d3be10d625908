"""Case 5: the calls that SGLang's client makes to choose among answers after an image never came back."""

import pytest

from harness.servers import serving
from tests.support.clients import phase_count, post
from tests.support.vision import as_base64, marker, noise, reference_logprobs


@pytest.mark.parametrize("family", ["mllama", "llava"])
def test_select_over_a_cached_image_prefix(vision_checkpoint, family):
    folder, image, text = vision_checkpoint(family), noise(90, 50), marker(family) + " sun" * 200 + " moon"
    shared = {"image_data": as_base64(image), "sampling_params": {"max_new_tokens": 0}}
    with serving(folder, "--device=cpu", "--tp-size=2") as server:
        first = post(server, "generate", text=text, **shared).json()
        length, encodes = first["meta_info"]["prompt_tokens"], phase_count(server, "encode")
        assert (first["text"], first["meta_info"]["completion_tokens"]) == ("", 0)
        scoring = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": length - 2}
        choices = [text + " river", text + " sea star"]
        replies = post(server, "generate", text=choices, **shared, **scoring).json()
        assert (phase_count(server, "encode"), server.memory()["findings"]) == (encodes, [])
    for reply, choice in zip(replies, choices, strict=True):
        meta, (prompt, expected) = reply["meta_info"], reference_logprobs(folder, choice, [image], [])
        scores, _, words = zip(*meta["input_token_logprobs"], strict=True)
        assert ("".join(words), meta["output_token_logprobs"]) == (choice[len(text) - 5 :], [])
        truth = [float(expected[at - 1, prompt[at]]) for at in range(length - 1, len(prompt))]
        assert scores == pytest.approx(truth, abs=2e-4)
        assert meta["normalized_prompt_logprob"] == pytest.approx(sum(scores) / len(scores))
        assert length - 18 < meta["cached_tokens"] <= length - 2
