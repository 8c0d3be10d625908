"""The health routes say whether requests can succeed."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from harness.servers import HTTP
from tests.support.clients import post
from tests.support.threaded_server import serving_in_threads

POISONED = 300


def changed(folder, target, change):
    weights = load_file(shutil.copytree(folder, target) / "model.safetensors")
    change(weights)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def statuses(server, *routes):
    return [HTTP.get(f"{server.url}/{route}").status_code for route in routes]


def completion(server, token=5):
    return post(server, "v1/completions", prompt=[token], max_tokens=2).status_code


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    def poison(weights):  # Only a prompt that has this token fails.
        weights["model.embed_tokens.weight"][POISONED] = float("nan")

    folder = changed(checkpoint("qwen3"), tmp_path_factory.mktemp("models") / "poisoned", poison)
    with serving_in_threads(folder, "--dp-size=2", "--max-total-tokens=256") as server:
        yield server


def test_one_request_that_fails_leaves_the_server_healthy(server):
    assert (completion(server, POISONED), statuses(server, "health", "health_generate")) == (500, [200, 200])


def test_finite_weights_that_overflow_are_unhealthy_until_they_are_replaced(server, checkpoint, tmp_path):
    broken = changed(checkpoint("qwen3"), tmp_path / "broken", lambda w: w["model.norm.weight"].fill_(3e38))
    assert post(server, "update_weights_from_disk", model_path=str(broken)).status_code == 200
    assert (statuses(server, "health", "health_generate"), completion(server)) == ([503, 503], 500)
    assert "not finite" in HTTP.get(f"{server.url}/health_generate").json()["error"]["message"]
    assert post(server, "update_weights_from_disk", model_path=str(checkpoint("qwen3"))).status_code == 200
    assert (statuses(server, "health", "health_generate"), completion(server)) == ([200, 200], 200)
