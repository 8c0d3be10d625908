"""Faults to plant in a front end's process, and checks of a server that several test files make."""

import json
import textwrap

import pytest
from typer.testing import CliRunner

from memwatch_cli.main import app
from tests.support.clients import post
from tests.support.vision import as_base64, marker, noise, reference_logprobs

SECRET = "my-secret-passphrase"
#: A streamed completion that takes some 60,000 steps on a server that runs one request at a time.
ENDLESS = {"prompt": SECRET, "max_tokens": 480, "n": 128, "ignore_eos": True, "stream": True}


def before_listening(source):
    """Returns source for `plant` that runs `source` in the front end just before it opens `port`.

    Its modules are loaded by then. Importing them any earlier would bring torch into the front end.
    """
    return (
        "from memwatch_runtime.ipc import port as port_module\n"
        "def open_after_planting(port, open_port=port_module.open_port):\n"
        f"{textwrap.indent(textwrap.dedent(source), '    ')}\n"
        "    open_port(port)\n"
        "port_module.open_port = open_after_planting\n"
    )


def json_report(*runs):
    """Returns what `memwatch report --format=json` says of some folders."""
    return json.loads(CliRunner().invoke(app, ["report", *map(str, runs), "--format=json"]).stdout)


def assert_select_works(server, folder, family, count_encodes):
    """Replays the calls with which SGLang's client chooses among answers that follow an image."""
    image, text = noise(90, 50), marker(family) + " sun" * 200 + " moon"
    shared = {"image_data": as_base64(image), "sampling_params": {"max_new_tokens": 0}}
    first = post(server, "generate", text=text, **shared).json()
    length, encodes = first["meta_info"]["prompt_tokens"], count_encodes()
    assert (first["text"], first["meta_info"]["completion_tokens"]) == ("", 0)
    scoring = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": length - 2}
    choices = [text + " river", text + " sea star"]
    replies = post(server, "generate", text=choices, **shared, **scoring).json()
    assert count_encodes() == encodes > 0
    for reply, choice in zip(replies, choices, strict=True):
        meta, (prompt, expected) = reply["meta_info"], reference_logprobs(folder, choice, [image], [])
        scores, _, words = zip(*meta["input_token_logprobs"], strict=True)
        assert ("".join(words), meta["output_token_logprobs"]) == (choice[len(text) - 5 :], [])
        truth = [float(expected[at - 1, prompt[at]]) for at in range(length - 1, len(prompt))]
        assert scores == pytest.approx(truth, abs=2e-4)
        assert meta["normalized_prompt_logprob"] == pytest.approx(sum(scores) / len(scores))
        assert length - 18 < meta["cached_tokens"] <= length - 2
