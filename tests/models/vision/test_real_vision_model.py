"""Serves the real weights of SmolVLM-256M-Instruct on two ranks, which divide its 3 KV heads unevenly."""

import json
import os
import shutil

import openai
from PIL import Image

from harness.memory_loads import cycle
from harness.servers import serving
from memwatch_models.hub import locate
from tests.support.clients import assert_plan_matches, workers
from tests.support.vision import image_part


def test_it_names_a_red_and_then_a_blue_image_under_the_same_prompt(tmp_path):
    # Each image becomes one tile instead of 17, because a tile takes seconds to encode on a CPU.
    folder = tmp_path / "model"
    shutil.copytree(locate("HuggingFaceTB/SmolVLM-256M-Instruct"), folder, copy_function=os.symlink)
    settings = folder / "preprocessor_config.json"
    changed = json.loads(settings.read_text()) | {"do_image_splitting": False}
    settings.unlink()
    settings.write_text(json.dumps(changed))
    options = ("--device=cpu", "--tp-size=2", "--max-total-tokens=256", "--vision-cache-mib=1")
    options += ("--chunked-prefill-size=64", "--max-running-requests=2")
    with serving(folder, *options, "--served-model-name=m") as server:
        assert_plan_matches(server, folder, *options)
        cycle(server, 1)  # The answers below then come from a tower that has been paused and resumed.
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        for colour, other in (("red", "blue"), ("blue", "red")):
            question = {"type": "text", "text": "What color is this image? Answer in one word."}
            messages = [
                {"role": "user", "content": [image_part(Image.new("RGB", (64, 64), colour)), question]}
            ]
            answer = client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=8)
            said = answer.choices[0].message.content.lower()
            assert (colour in said, other in said) == (True, False)
        assert all(abs(x["unattributed_bytes"]) <= 0.02 * x["total_bytes"] for x in workers(server))
        assert server.memory()["findings"] == []
