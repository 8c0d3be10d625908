"""What the routes say while the server is paused. tests/runtime/worker/ checks the memory."""

import pytest

from harness.servers import HTTP
from tests.support.clients import post
from tests.support.threaded_server import serving_in_threads


@pytest.fixture(scope="module")
def server(checkpoint):
    with serving_in_threads(checkpoint(), "--max-total-tokens=256") as server:
        yield server


def get(server, route):
    return HTTP.get(f"{server.url}/{route}")


def complete(server):
    return post(server, "v1/completions", prompt="a", max_tokens=1)


@pytest.mark.parametrize(
    ("pause", "resume", "refusal"),
    [
        ("sleep?level=0", "wake_up?tags=scheduling", "the server is paused"),
        (
            "release_memory_occupation?tags=kv_cache",
            "wake_up",
            "the server is paused, with kv_cache released",
        ),
    ],
)
def test_a_paused_server_refuses_requests_and_is_healthy(server, pause, resume, refusal):
    assert post(server, pause).json()["is_sleeping"]
    error = complete(server).json()["error"]
    assert (error["code"], error["message"]) == ("paused", refusal)
    assert get(server, "is_sleeping").json() == {"is_sleeping": True}
    assert get(server, "health").json() == get(server, "health_generate").json() == {"status": "paused"}
    assert post(server, resume).json() == {"is_sleeping": False, "paused": []}
    assert (complete(server).status_code, get(server, "health").json()) == (200, {"status": "ok"})


def test_an_unknown_tag_or_a_missing_checkpoint_changes_nothing(server, tmp_path):
    assert "there is no tag 'all'" in post(server, "release_memory_occupation", tags=["all"]).text
    update = post(server, "update_weights_from_disk", model_path=str(tmp_path))
    assert (update.status_code, update.json()["success"]) == (400, False)
    assert complete(server).status_code == 200
