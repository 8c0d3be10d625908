"""Clients that hang up, and a queue that fills."""

import json
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from harness.servers import HTTP
from memwatch_runtime.worker.engine import Leader
from tests.support.clients import post
from tests.support.programs import wait_for
from tests.support.threaded_server import serving_in_threads


@pytest.fixture(scope="module")
def server(checkpoint):
    options = ["--max-running-requests=1", "--max-queued-requests=1", "--chunked-prefill-size=1"]
    with serving_in_threads(checkpoint(), *options) as server:
        yield server


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """The worker takes only `steps.left` more steps, so no request finishes. It still reads its messages."""
    steps, step = SimpleNamespace(left=3), Leader.step

    def counted_step(leader):
        stepped = steps.left > 0 and step(leader)
        steps.left -= stepped
        return stepped

    monkeypatch.setattr(Leader, "step", counted_step)
    return steps


def worker(server):
    """Returns the bytes of KV that the worker's requests hold, and its counters."""
    memory = server.memory()
    return memory["ledgers"][0]["owners"]["kv/active"], memory["processes"][0]["counters"]


def send(server, **body):
    """Sends a long request, and returns the open connection once the worker has the request."""
    before = worker(server)[1].get("requests", 0)
    content = json.dumps({"prompt": "a", "max_tokens": 500, "ignore_eos": True} | body).encode()
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content)
    )
    wait_for(lambda: worker(server)[1].get("requests", 0) > before)
    return connection


def hang_up(server, connection):
    before = worker(server)[1].get("aborted_requests", 0)
    connection.close()
    wait_for(lambda: worker(server)[1].get("aborted_requests", 0) == before + 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body", [{}, {"prompt": " sun" * 500, "max_tokens": 1}], ids=["decoding", "mid-chunk"]
)
def test_a_hang_up_releases_the_request_s_pages(server, steps, stream, body):
    connection = send(server, stream=stream, **body)
    wait_for(lambda: steps.left == 0)
    assert worker(server)[0] > 0
    hang_up(server, connection)
    wait_for(lambda: worker(server)[0] == 0)


def test_a_full_queue_gets_429_until_a_queued_client_hangs_up(server, steps):
    running, queued = send(server), send(server)
    refused = post(server, "v1/completions", prompt="a")
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    hang_up(server, queued)
    hang_up(server, send(server, stream=True))
    hang_up(server, running)
    wait_for(lambda: worker(server)[0] == 0)
    steps.left = 100
    assert post(server, "v1/completions", prompt="a", max_tokens=1).status_code == 200


def test_a_hang_up_in_the_middle_of_a_body_is_harmless(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    assert HTTP.get(f"{server.url}/health").status_code == 200  # The fixture checks that nothing was logged.
