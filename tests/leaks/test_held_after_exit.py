"""After `kill -9` no worker outlives its parent, and the recording has lost less than a second."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from harness.servers import HTTP, serving
from memwatch.agent import recorder as recorder_module
from memwatch.probes.identity import start_ticks
from memwatch.recording.runs import open_run
from tests.support.front_end import ENDLESS, SECRET, json_report
from tests.support.programs import wait_for


def test_after_kill_9_nothing_is_held_and_the_run_keeps_its_last_samples_but_no_prompt(checkpoint):
    with serving(checkpoint(), "--device=cpu", "--max-running-requests=4") as server:
        worker, run = server.memory()["ledgers"][0]["pid"], server.folder / "memwatch-runs"
        for pid in (worker, server.process.pid):
            assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()
        with HTTP.stream("POST", f"{server.url}/v1/completions", json=ENDLESS):
            wait_for(lambda: server.memory()["ledgers"][0]["owners"]["kv/active"])
            generating_at = time.time()
            wait_for(lambda: all(process.last_time > generating_at for process in open_run(run).processes))
            os.kill(worker, signal.SIGSTOP)  # It then cannot notice, and has to be killed with its parent.
            server.process.kill()
        wait_for(lambda: start_ticks(worker) is None)
        server.process.wait(30)
        report = json_report(run)
        assert [finding["kind"] for finding in report["findings"]] == ["crash", "crash"]
        assert [ledger["time"] > generating_at for ledger in report["ledgers"]] == [True, True]
        assert report["ledgers"][0]["owners"]["kv/active"] > 0
        files = [path for path in server.folder.rglob("*") if path.is_file()]
        assert not any(SECRET.encode() in path.read_bytes() for path in files)


def test_samples_are_under_a_second_apart_even_when_each_is_slow(tmp_path, monkeypatch):
    clock, sampled_at, started = SimpleNamespace(now=0.0), [], threading.Event()

    class InstantEvent(threading.Event):
        """Moves the clock in place of waiting, until there are enough samples."""

        def wait(self, timeout=None):
            started.wait()
            if self.is_set() or len(sampled_at) >= 10:
                return super().wait()
            clock.now += timeout
            return False

    def slow_gauges():
        sampled_at.append(clock.now)
        clock.now += 0.4
        return {}

    fake_time = SimpleNamespace(**vars(time) | {"monotonic": lambda: clock.now})
    monkeypatch.setattr(recorder_module, "time", fake_time)
    monkeypatch.setattr(
        recorder_module, "threading", SimpleNamespace(**vars(threading) | {"Event": InstantEvent})
    )
    with recorder_module.Recorder(tmp_path) as recorder:
        recorder.gauges(slow_gauges)
        started.set()
        wait_for(lambda: len(sampled_at) >= 10)
    assert all(0 < later - earlier < 1 for earlier, later in itertools.pairwise(sampled_at[:10]))
