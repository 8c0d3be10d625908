"""How the server starts, stops and dies."""

import os
import re
import signal
import socket
import subprocess

import psutil
import pytest

from harness.servers import COMMAND, HTTP, serving
from memwatch import MemwatchError
from memwatch.analysis.findings import analyse
from memwatch.probes.identity import start_ticks
from memwatch.recording.runs import open_run
from memwatch_runtime.ipc.port import open_port, reserve_port
from tests.support.clients import phase_count
from tests.support.front_end import ENDLESS, before_listening
from tests.support.programs import memwatch, plant, wait_for
from tests.support.threaded_server import parse_serve, serving_in_threads

SHORT_GRACE = """
    from memwatch_runtime.frontend.http import listener
    listener._GRACE_SECONDS = 0.2
"""


def statuses(server):
    return [process.status for process in open_run(server.folder / "memwatch-runs").processes]


def last_events(lines):
    return [line.removeprefix("data: ") for line in lines if line][-2:]


def test_sigterm_to_every_process_stops_it_cleanly(checkpoint, tmp_path):
    env = plant(tmp_path, before_listening(SHORT_GRACE), "frontend")
    with serving(checkpoint(), "--device=cpu", "--max-running-requests=1", env=env) as server:
        worker = server.memory()["ledgers"][0]["pid"]
        with HTTP.stream("POST", f"{server.url}/v1/completions", json=ENDLESS) as response:
            os.kill(worker, signal.SIGTERM)
            server.process.send_signal(signal.SIGTERM)
            error, done = last_events(response.iter_lines())
        assert ("shutting down" in error, done) == (True, "[DONE]")
        assert server.process.wait(30) == 0
        assert start_ticks(worker) is None
        assert statuses(server) == ["finished", "finished"]
        last = open_run(server.folder / "memwatch-runs").processes[0].last("cpu").ledger
        assert last.owners.keys() >= {"weights", "kv/active", "kv/cached", "kv/free"}
        assert "Traceback" not in server.log


def test_a_signal_while_loading_stops_it_cleanly(checkpoint, tmp_path):
    process = subprocess.Popen(
        [*COMMAND, "serve", checkpoint(), "--port=0"], cwd=tmp_path, stderr=subprocess.PIPE
    )
    wait_for(lambda: len(list(tmp_path.rglob("*.sqlite"))) == 2)
    (worker,) = psutil.Process(process.pid).children()
    process.terminate()
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, start_ticks(worker.pid)) == (0, None)


def test_a_worker_killed_for_memory_fails_open_requests_and_is_reported_from_its_last_records(
    checkpoint, tmp_path
):
    counter = """
        import os
        from memwatch.probes.machine import Machine
        Machine.oom_kills = lambda machine: int(os.path.exists("killed"))
    """
    with serving(
        checkpoint(), "--device=cpu", "--max-running-requests=1", env=plant(tmp_path, counter, "frontend")
    ) as server:
        worker = server.memory()["ledgers"][0]["pid"]
        with HTTP.stream("POST", f"{server.url}/v1/completions", json=ENDLESS) as response:
            wait_for(lambda: phase_count(server, "decode"))
            (server.folder / "killed").touch()
            os.kill(worker, signal.SIGKILL)
            assert "SIGKILL" in last_events(response.iter_lines())[0]
        assert server.process.wait(30) == 2
        assert f"worker rank 0 (pid {worker}) was ended by SIGKILL" in server.log
        assert statuses(server) == ["killed", "failed"]
        first = analyse(open_run(server.folder / "memwatch-runs"))[0]
    assert (first.kind, first.pid) == ("host_oom", worker)
    assert re.search(
        "with a budget of .* last recorded phase was (decode|prefill). It held most in ", first.message
    )


def test_watch_off_records_nothing_but_memory_still_answers_and_ctrl_c_stops_it(checkpoint):
    with serving(checkpoint(), "--device=cpu", "--watch=off") as server:
        worker = server.memory()["ledgers"][0]
        assert worker["owners"]["weights"] > 0
        assert [path.name for path in server.folder.iterdir()] == ["log"]
        os.kill(worker["pid"], signal.SIGSTOP)
        wait_for(lambda: psutil.Process(worker["pid"]).status() == psutil.STATUS_STOPPED)
        silent = server.memory()["ledgers"][0]
        os.kill(worker["pid"], signal.SIGCONT)
        assert silent["total_bytes"] is None
        assert "did not answer" in silent["unknown"]["total_bytes"]

        os.kill(worker["pid"], signal.SIGINT)
        wait_for(lambda: server.memory()["ledgers"][0]["total_bytes"])  # It leaves stopping to the front end.
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(30), start_ticks(worker["pid"])) == (0, None)
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--dtype=int4"], "--dtype"),
        (["--max-total-tokens=0"], "--max-total-tokens"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--memory-budget=lots"], "2GiB"),
        (["--mem-fraction-static=nan"], "at most 1"),
        (["--memory-budget=1GiB", "--mem-fraction-static=0.5"], "give one"),
        (["--api-key="], "--api-key"),
        (["--tp-size=3", "--nnodes=2"], "--nnodes"),
        (["--tp-size=2", "--nnodes=2"], "--dist-init-addr"),
        (["--tp-size=2", "--nnodes=2", "--dist-init-addr=0.0.0.0:29500"], "--dist-init-addr"),
        (["--node-rank=1"], "--node-rank"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(options, named):
    result, settings = parse_serve("model", *options)
    assert (result.exit_code, named in result.stderr, settings) == (2, True, None), result.stderr


@pytest.mark.parametrize(
    ("option", "named"), [("--context-length=513", "512"), ("--attention-backend=flashinfer", "needs a GPU")]
)
def test_an_option_that_does_not_suit_the_model_or_the_device_is_refused(checkpoint, option, named):
    with pytest.raises(MemwatchError, match=named), serving_in_threads(checkpoint(), option):
        pass


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["nobody/no-such-model"], "nobody/no-such-model"),
        (["./no/such/folder"], "neither a folder nor a hub name"),
        (["MODEL", "--max-total-tokens=2000000000"], "room for"),
    ],
)
def test_a_failure_to_start_gets_a_short_message_and_status_2(checkpoint, tmp_path, arguments, named):
    arguments = [checkpoint() if argument == "MODEL" else argument for argument in arguments]
    done = memwatch("serve", "--port=0", *arguments, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert (done.returncode, named in done.stderr) == (2, True), done.stderr
    assert "Traceback" not in done.stderr


def test_of_two_servers_that_load_on_one_port_the_second_gets_a_message():
    with reserve_port("127.0.0.1", 0) as first, reserve_port(*first.getsockname()) as second:
        open_port(first)
        with pytest.raises(MemwatchError, match="already in use"):
            open_port(second)


def test_a_busy_port_is_reported_before_anything_is_loaded(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = memwatch("serve", f"--port={taken.getsockname()[1]}", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "already in use" in done.stderr
    assert not any(tmp_path.iterdir())
