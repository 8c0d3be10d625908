"""Clients that leave, a queue that fills, and a worker that falls silent."""

import json
import os
import signal
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from harness.servers import serving
from memwatch.recording.runs import open_run
from tests.support.programs import plant, wait_for

# Steps so slow that no request here would finish by itself within the tests' patience.
SLOW_STEPS = """
    import time
    from memwatch_runtime.scheduler.scheduler import Scheduler
    commit = Scheduler.commit
    Scheduler.commit = lambda *arguments: (time.sleep(0.2), commit(*arguments))[1]
"""


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    options = [
        "--device=cpu",
        "--max-running-requests=1",
        "--max-queued-requests=1",
        "--chunked-prefill-size=1",
    ]
    with serving(checkpoint(), *options, env=plant(tmp_path_factory.mktemp("plant"), SLOW_STEPS)) as server:
        yield server
        assert "Traceback" not in server.log


def worker(server):
    memory = server.memory()
    return memory["ledgers"][0]["owners"]["kv/active"], memory["processes"][0]["counters"]


def send(server, **body):
    """Returns the open connection, once the worker has the request."""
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
def test_a_hang_up_releases_the_request_s_pages(server, stream, body):
    connection = send(server, stream=stream, **body)
    wait_for(lambda: worker(server)[0] > 0)
    hang_up(server, connection)
    assert worker(server)[0] == 0


def test_a_full_queue_gets_429_until_a_queued_client_hangs_up(server):
    running, queued = send(server), send(server)
    refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"})
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    hang_up(server, queued)
    hang_up(server, send(server, stream=True))
    hang_up(server, running)
    assert worker(server)[0] == 0
    assert (
        httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 1}).status_code == 200
    )


def test_a_hang_up_in_the_middle_of_a_body_is_harmless(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert "Traceback" not in server.log


def test_memory_gives_a_silent_worker_s_last_record_and_its_age(server):
    fresh = server.memory()["ledgers"][0]
    wait_for(lambda: open_run(server.folder / "memwatch-runs").processes[0].last_time > fresh["time"])
    with ExitStack() as stack:
        os.kill(fresh["pid"], signal.SIGSTOP)
        stack.callback(os.kill, fresh["pid"], signal.SIGCONT)
        silent, front_end = server.memory()["ledgers"]
    assert silent["owners"]["weights"] == fresh["owners"]["weights"]
    assert silent["age_seconds"] > 0.9 > front_end["age_seconds"]
    assert server.memory()["ledgers"][0]["time"] > front_end["time"]
