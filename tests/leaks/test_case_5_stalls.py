"""Case 5: requests hung with no error, and nobody could tell whether memory was the reason."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.servers import serving
from memwatch.probes.identity import start_ticks
from tests.support.clients import post, workers
from tests.support.programs import memwatch, plant, wait_for
from tests.support.vision import as_base64, noise

WATCHED = ("--device=cpu", "--watchdog-timeout=2")
# A request's number of tokens chooses its fault.
LOSSES = """
    from memwatch_runtime.ipc.link import Link
    from memwatch_runtime.scheduler.kv.pool import KvPool
    from memwatch_runtime.ipc.messages import NeedPixels, Submit, Tokens
    send, receive, has_room, asked = Link.send, Link.receive, KvPool.has_room, {}
    def lossy_receive(link):
        message = receive(link)
        if isinstance(message, Submit):
            asked[message.request_id] = message.sampling.max_tokens
        return message
    def lossy_send(link, message):
        token = message.tokens[0] if isinstance(message, Tokens) else None
        dropped = token and (asked[token.request_id], token.index) in ((5, 4), (6, 2))
        if not dropped and not isinstance(message, NeedPixels):
            send(link, message)
    Link.send, Link.receive = lossy_send, lossy_receive
    KvPool.has_room = lambda *arguments: arguments[2] != 7 and has_room(*arguments)
"""


def ask(server, tokens=3, **body):
    params = {"max_new_tokens": tokens, "ignore_eos": True}
    return post(server, "generate", **(body or {"text": "a"}), sampling_params=params)


def stalls(memory):
    return [finding for finding in memory["findings"] if finding["kind"] == "stall"]


@pytest.fixture(scope="module")
def lossy(vision_checkpoint, tmp_path_factory):
    with serving(
        vision_checkpoint(), *WATCHED, env=plant(tmp_path_factory.mktemp("plant"), LOSSES)
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("request_body", "waits_for", "memory"),
    [
        ({"tokens": 5}, "a lost reply", "Memory is not the reason"),
        ({"tokens": 6}, "a lost reply", "Memory is not the reason"),
        ({"text": "<image>", "image_data": as_base64(noise(9, 9))}, "pixels", "Memory is not the reason"),
        ({"input_ids": [9] * 7}, "pages", "Memory is the reason"),
    ],
    ids=["the last token", "a token in the middle", "pixels", "pages"],
)
def test_a_request_that_stops_gets_an_error_and_the_server_goes_on(lossy, request_body, waits_for, memory):
    response = ask(lossy, **request_body)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (503, "stall")
    assert f"waiting for {waits_for}" in error["message"]
    (finding,) = [finding for finding in stalls(lossy.memory()) if finding["trigger"] == waits_for]
    assert (finding["rank"], memory in finding["message"], "in _serve" in str(finding["stack"])) == (
        0,
        True,
        True,
    )
    assert (ask(lossy).status_code, httpx.get(f"{lossy.url}/health").status_code) == (200, 200)
    assert workers(lossy)[0]["owners"]["kv/active"] == 0


def assert_wedged(server):
    """Returns the finding, which the client, `/memory` and the recording must all have."""
    pids, error = [ledger["pid"] for ledger in workers(server)], ask(server, 9).json()["error"]
    assert httpx.get(f"{server.url}/health").status_code == 503
    (finding,) = stalls(server.memory())
    assert (error["message"], server.process.wait(30)) == (finding["message"], 2)
    assert not any(map(start_ticks, pids))
    assert stalls(json.loads(memwatch("report", "--format=json", cwd=server.folder).stdout)) == [finding]
    assert "Memory is not the reason" in finding["message"]
    return finding


def test_a_stopped_rank_is_named_with_its_last_phase_and_why_there_is_no_stack(checkpoint):
    with serving(checkpoint(), *WATCHED, "--tp-size=2") as server:
        assert ask(server).status_code == 200
        os.kill(workers(server)[1]["pid"], signal.SIGSTOP)
        finding = assert_wedged(server)
    assert (finding["rank"], finding["trigger"], finding["stack"]) == (1, "a rank in a collective", [])
    for part in ("it is stopped", "last recorded phase was", "Rank 0 waits for it in a collective"):
        assert part in finding["message"]


def test_a_rank_that_hangs_in_a_layer_gives_its_stack(checkpoint, tmp_path):
    fault = """
        import os, time
        from memwatch_models.layers import GatedMlp
        call = GatedMlp.__call__
        def stuck_here(layer, x):
            time.sleep(999 * os.path.exists("hang"))
            return call(layer, x)
        GatedMlp.__call__ = stuck_here
    """
    with serving(checkpoint(), *WATCHED, "--tp-size=2", env=plant(tmp_path, fault, rank=1)) as server:
        (server.folder / "hang").touch()
        finding = assert_wedged(server)
    assert (finding["rank"], "in stuck_here" in finding["stack"][0]) == (1, True)


def test_a_wedge_is_found_though_every_client_gives_up_before_the_timeout(checkpoint):
    with serving(checkpoint(), *WATCHED) as server:
        os.kill(workers(server)[0]["pid"], signal.SIGSTOP)
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{server.url}/generate", json={"text": "a"}, timeout=httpx.Timeout(9, read=0.2))
        wait_for(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        assert [finding["trigger"] for finding in stalls(server.memory())] == ["a silent rank"]


def test_a_slow_encoder_and_a_queue_that_moves_are_no_stall(vision_checkpoint, tmp_path):
    # One piece of the image takes twice the timeout, and the last request waits for longer still.
    slow = """
        import time
        from memwatch_runtime.worker.vision import Vision
        from memwatch_runtime.scheduler.scheduler import Scheduler
        encode, commit = Vision.encode, Scheduler.commit
        def slow_encode(vision, work):
            for _ in range(8 * (work.first == 1)):
                time.sleep(0.5)
                encode(vision, work)
            encode(vision, work)
        Vision.encode = slow_encode
        Scheduler.commit = lambda *arguments: (time.sleep(0.1), commit(*arguments))[1]
    """
    with serving(
        vision_checkpoint(), *WATCHED, "--max-running-requests=1", env=plant(tmp_path, slow)
    ) as server:
        bodies = [{"text": "<image>", "image_data": as_base64(noise(64, 64))}] + [{"tokens": 10}] * 4
        with ThreadPoolExecutor(5) as pool:
            assert [
                response.status_code for response in pool.map(lambda body: ask(server, **body), bodies)
            ] == [200] * 5
        assert server.memory()["findings"] == []
