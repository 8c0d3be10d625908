"""`generation_config.json` decides how to sample where a request does not say."""

import json
import shutil

import pytest

from harness.servers import HTTP
from memwatch import MemwatchError
from tests.support.clients import post
from tests.support.threaded_server import serving_in_threads

STORED = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.3}
OPENAI = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


def with_defaults(folder, target, **stored):
    (shutil.copytree(folder, target) / "generation_config.json").write_text(json.dumps(stored))
    return target


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return with_defaults(checkpoint(), tmp_path_factory.mktemp("models") / "model", do_sample=True, **STORED)


def answers(server, **options):
    options |= {"seed": 3, "ignore_eos": True}
    chat = post(
        server, "v1/chat/completions", messages=[{"role": "user", "content": "a"}], max_tokens=30, **options
    )
    return [
        chat.json()["choices"][0]["message"]["content"],
        post(server, "v1/completions", prompt="a", max_tokens=30, **options).json()["choices"][0]["text"],
        post(server, "generate", text="a", sampling_params={"max_new_tokens": 30, **options}).json()["text"],
    ]


def test_they_apply_on_every_route_unless_the_request_or_the_operator_says_otherwise(model):
    with serving_in_threads(model) as server:
        silent, plain = answers(server), answers(server, **OPENAI)
        assert silent == answers(server, **STORED) == answers(server, temperature=None)
        assert all(ours != theirs for ours, theirs in zip(silent, plain, strict=True))
        assert answers(server, temperature=1) == answers(server, **STORED | {"temperature": 1}) != silent
        assert HTTP.get(f"{server.url}/server_info").json()["sampling_defaults"] == STORED
    with serving_in_threads(model, "--sampling-defaults=openai") as server:
        assert answers(server) == plain


def test_a_value_that_a_request_could_not_have_is_refused_at_start(checkpoint, tmp_path):
    model = with_defaults(checkpoint(), tmp_path / "model", top_p=7)
    with pytest.raises(MemwatchError, match=r"generation_config\.json.*top_p"), serving_in_threads(model):
        pass
