"""Case 5: requests hung with no error, and nobody could tell whether memory was the reason.

The ranks here stay alive, and time passes only when a test moves the clock. test_case_5_wedges.py has ranks
that are stuck.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.servers import HTTP
from memwatch_runtime.cluster import node
from memwatch_runtime.frontend import watchdog
from memwatch_runtime.ipc.link import Link
from memwatch_runtime.ipc.messages import NeedPixels, Submit, Tokens
from memwatch_runtime.scheduler.kv.pool import KvPool
from memwatch_runtime.scheduler.scheduler import Scheduler
from memwatch_runtime.worker import activity
from memwatch_runtime.worker.vision import VisionEncoder
from tests.support.clients import metric, post, stalls, workers
from tests.support.programs import wait_for
from tests.support.threaded_server import serving_in_threads
from tests.support.vision import as_base64, noise

TIMEOUT = 4000
_TIMED_MODULES = (
    *("memwatch_runtime.scheduler.", "memwatch_runtime.worker."),
    *(f"memwatch_runtime.frontend.{name}" for name in ("dispatcher", "request_table", "watchdog")),
)


class Clock:
    """Takes the place of the `time` module, with a monotonic clock that can jump ahead."""

    def __init__(self):
        self.jumped = 0

    def monotonic(self):
        return time.monotonic() + self.jumped

    def __getattr__(self, name):
        return getattr(time, name)


@pytest.fixture
def server(vision_checkpoint, monkeypatch):
    monkeypatch.setattr(watchdog, "_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(node, "_ANSWER_SECONDS", 120)
    options = [f"--watchdog-timeout={TIMEOUT}", "--max-running-requests=1", "--max-total-tokens=1024"]
    with serving_in_threads(vision_checkpoint(), *options) as server:
        # A worker reports the stack of its main thread.
        monkeypatch.setattr(
            activity, "threading", SimpleNamespace(main_thread=lambda: server.worker_threads[0])
        )
        yield server


@pytest.fixture
def clock(server, monkeypatch):
    clock = Clock()
    for name, module in list(sys.modules.items()):
        if name.startswith(_TIMED_MODULES) and vars(module).get("time") is time:
            monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def worker_is_stuck(monkeypatch):
    """Plants faults that a request chooses by its number of tokens.

    Returns an event that is set once a fault has struck and the worker has nothing left to do.
    """
    send, receive, has_room = Link.send, Link.receive, KvPool.has_room
    max_tokens, struck, stuck = {}, threading.Event(), threading.Event()

    def watched_receive(link):
        if struck.is_set() and not link.has_message():
            stuck.set()
        message = receive(link)
        if isinstance(message, Submit):
            max_tokens[message.request_id] = message.sampling.max_tokens
        return message

    def lossy_send(link, message):
        token = message.tokens[0] if isinstance(message, Tokens) else None
        is_lost = token and (max_tokens[token.request_id], token.index) in ((5, 4), (6, 2))
        if is_lost or isinstance(message, NeedPixels):
            struck.set()
        else:
            send(link, message)

    def no_room_for_seven(*arguments):
        if arguments[2] == 7:
            struck.set()
        return arguments[2] != 7 and has_room(*arguments)

    monkeypatch.setattr(Link, "send", lossy_send)
    monkeypatch.setattr(Link, "receive", watched_receive)
    monkeypatch.setattr(KvPool, "has_room", no_room_for_seven)
    return stuck


def ask(server, tokens=3, **body):
    params = {"max_new_tokens": tokens, "ignore_eos": True}
    return post(server, "generate", **(body or {"text": "a"}), sampling_params=params)


def assert_stalled_and_recovered(server, response, waits_for, memory):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (503, "stall")
    assert f"waiting for {waits_for}" in error["message"]
    (finding,) = stalls(server.memory())
    assert (finding["trigger"], finding["rank"]) == (waits_for, 0)
    assert memory in finding["message"]
    assert "in _serve" in str(finding["stack"])
    assert (ask(server).status_code, HTTP.get(f"{server.url}/health").status_code) == (200, 200)
    assert workers(server)[0]["owners"]["kv/active"] == 0


@pytest.mark.parametrize(
    ("body", "tokens_that_arrive", "waits_for", "memory"),
    [
        ({"tokens": 5}, 4, "a lost reply", "Memory is not the reason"),
        ({"text": "<image>", "image_data": as_base64(noise(9, 9))}, 0, "pixels", "Memory is not the reason"),
        ({"input_ids": [9] * 7}, 0, "pages", "Memory is the reason"),
    ],
    ids=["the last token", "pixels", "pages"],
)
def test_a_request_that_stops_gets_an_error_and_the_server_goes_on(
    worker_is_stuck, server, clock, body, tokens_that_arrive, waits_for, memory
):
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(ask, server, **body)
        wait_for(worker_is_stuck.is_set)
        wait_for(lambda: metric(server, "generated_tokens_total") == tokens_that_arrive)
        assert not response.done()
        clock.jumped += TIMEOUT + 1
    assert_stalled_and_recovered(server, response.result(), waits_for, memory)


def test_a_token_that_is_lost_from_the_middle_is_noticed_without_the_timeout(worker_is_stuck, server):
    assert_stalled_and_recovered(server, ask(server, 6), "a lost reply", "Memory is not the reason")


def test_a_slow_encoder_and_a_queue_that_moves_are_no_stall(server, clock, monkeypatch):
    """One tile of the image takes twice the timeout, and the last request waits for longer still."""
    check, encode, commit = watchdog.Watchdog._check, VisionEncoder.encode, Scheduler.commit
    checked = threading.Condition()

    async def announced_check(self):
        message = await check(self)
        with checked:
            checked.notify()
        return message

    def take(seconds):
        """Lets time pass, and then lets the watchdog make one whole check."""
        clock.jumped += seconds
        with checked:
            assert checked.wait(60)
            assert checked.wait(60)

    def slow_encode(vision, work):
        for _ in range(8 * (work.first == 1)):
            take(TIMEOUT / 4)
            encode(vision, work)
        encode(vision, work)

    def slow_commit(*arguments):
        take(TIMEOUT / 20)
        return commit(*arguments)

    monkeypatch.setattr(watchdog.Watchdog, "_check", announced_check)
    monkeypatch.setattr(VisionEncoder, "encode", slow_encode)
    monkeypatch.setattr(Scheduler, "commit", slow_commit)
    bodies = [{"text": "<image>", "image_data": as_base64(noise(64, 64))}] + [{"tokens": 10}] * 4
    with ThreadPoolExecutor(5) as pool:
        responses = list(pool.map(lambda body: ask(server, **body), bodies))
    assert [response.status_code for response in responses] == [200] * 5
    assert clock.jumped > 4 * TIMEOUT
    assert stalls(server.memory()) == []
