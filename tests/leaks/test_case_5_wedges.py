"""Case 5, continued: a rank is stuck, so the server says which one and exits."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from harness.servers import HTTP, serving
from memwatch.agent.channel import ask
from memwatch.probes.identity import start_ticks
from memwatch.recording.runs import open_run
from tests.support.clients import metric, post, stalls, workers
from tests.support.front_end import before_listening, json_report
from tests.support.programs import plant, wait_for

# No healthy step may race the watchdog or an agent's timeout. So the watchdog waits for the file `watch`,
# and an agent has all the time that it needs unless its process is stopped.
FRONT_END = """
    import asyncio, os, threading, psutil
    from memwatch_runtime.cluster import cluster, node
    from memwatch_runtime.frontend.http import listener
    from memwatch_runtime.frontend.watchdog import Watchdog
    until_wedged, report, ask, now = Watchdog.until_wedged, node.Node._report, node.ask, threading.local()
    async def when_told(watchdog):
        while not os.path.exists("watch"):
            await asyncio.sleep(0.02)
        return await until_wedged(watchdog)
    def patient_report(self, rank, started):
        now.seconds = 0.1 if psutil.Process(self._processes[rank].pid).status() == "stopped" else 60
        return report(self, rank, started)
    Watchdog.until_wedged, node.Node._report = when_told, patient_report
    node.ask = lambda agent, command, seconds: ask(agent, command, now.seconds)
    listener._WEDGED_SECONDS, cluster._FAILED_EXIT_SECONDS = {wedged_seconds}, 0.1
"""
HANG_IN_RANK_1 = """
if "--rank=1" in sys.orig_argv:
    import os, time
    from memwatch_models.layers import GatedMlp
    call = GatedMlp.__call__
    def stuck_here(layer, x):
        while os.path.exists("hang"):
            time.sleep(999)
        return call(layer, x)
    GatedMlp.__call__ = stuck_here
"""


@contextmanager
def watched_server(model, folder, *options, wedged_seconds=600, fault=""):
    source = before_listening(FRONT_END.format(wedged_seconds=wedged_seconds)) + fault
    env = plant(folder, source, "everywhere")
    with serving(model, "--device=cpu", "--watchdog-timeout=0.2", *options, env=env) as server:
        yield server


def complete(server):
    return post(server, "generate", text="a", sampling_params={"max_new_tokens": 9, "ignore_eos": True})


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def assert_wedged(server, is_stuck):
    """Sends a request, and returns the finding that the client, `/memory` and the recording must all have."""
    pids = [ledger["pid"] for ledger in workers(server)]
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(complete, server)
        try:
            wait_for(is_stuck)
        finally:
            (server.folder / "watch").touch()
    assert HTTP.get(f"{server.url}/health").status_code == 503
    (finding,) = stalls(server.memory())
    assert response.result().json()["error"]["message"] == finding["message"]
    server.process.terminate()
    assert server.process.wait(30) == 2
    assert not any(map(start_ticks, pids))
    assert stalls(json_report(server.folder / "memwatch-runs")) == [finding]
    assert "Memory is not the reason" in finding["message"]
    return finding


def test_a_stopped_rank_is_named_with_its_last_phase_and_why_there_is_no_stack(checkpoint, tmp_path):
    with watched_server(checkpoint(), tmp_path, "--tp-size=2") as server:
        assert complete(server).status_code == 200
        stop(workers(server)[1]["pid"])
        finding = assert_wedged(server, lambda: metric(server, "open_requests"))
    assert (finding["rank"], finding["trigger"], finding["stack"]) == (1, "a rank in a collective", [])
    for part in ("it is stopped", "last recorded phase was", "Rank 0 waits for it in a collective"):
        assert part in finding["message"]


def test_a_rank_that_hangs_in_a_layer_gives_its_stack(checkpoint, tmp_path):
    with watched_server(checkpoint(), tmp_path, "--tp-size=2", fault=HANG_IN_RANK_1) as server:
        agents = [process.info.agent for process in open_run(server.folder / "memwatch-runs").processes[:2]]

        def leader_waits_for_it():
            leader, tracker = (ask(agent, "activity", 60) for agent in agents)
            return "stuck_here" in tracker["stack"][0] and leader["collectives"] > tracker["collectives"]

        (server.folder / "hang").touch()
        finding = assert_wedged(server, leader_waits_for_it)
    assert (finding["rank"], "in stuck_here" in finding["stack"][0]) == (1, True)


def test_a_wedge_ends_the_server_though_every_client_gives_up_before_the_timeout(checkpoint, tmp_path):
    with watched_server(checkpoint(), tmp_path, wedged_seconds=0.1) as server:
        stop(workers(server)[0]["pid"])
        with pytest.raises(httpx.ReadTimeout):
            HTTP.post(f"{server.url}/generate", json={"text": "a"}, timeout=httpx.Timeout(60, read=0.2))
        wait_for(lambda: metric(server, "open_requests") == 0)
        (server.folder / "watch").touch()
        assert server.process.wait(30) == 2
        findings = stalls(json_report(server.folder / "memwatch-runs"))
    assert [finding["trigger"] for finding in findings] == ["a silent rank"]
