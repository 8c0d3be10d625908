"""Workers that outlive a killed parent."""

import json
import os
import signal
import time
from pathlib import Path

import httpx

from harness.servers import serving
from memwatch.probes.identity import start_ticks
from tests.runtime.test_lifecycle import ENDLESS, SECRET
from tests.support.programs import memwatch, wait_for


def test_after_kill_9_nothing_is_held_and_the_run_has_lost_under_a_second_and_holds_no_prompt(checkpoint):
    with serving(checkpoint(), "--device=cpu", "--max-running-requests=4") as server:
        worker = server.memory()["ledgers"][0]["pid"]
        for pid in (worker, server.process.pid):
            assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()
        with httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS):
            time.sleep(2)
            killed = time.time()
            os.kill(worker, signal.SIGSTOP)  # So that it cannot notice, and has to be killed with its parent.
            server.process.kill()
        wait_for(lambda: start_ticks(worker) is None)
        report = json.loads(memwatch("report", "--format=json", cwd=server.folder).stdout)
        assert [finding["kind"] for finding in report["findings"]] == ["crash", "crash"]
        assert all(killed - ledger["time"] < 1 for ledger in report["ledgers"])
        assert report["ledgers"][0]["owners"]["kv/active"] > 0
        assert not any(
            SECRET.encode() in path.read_bytes() for path in server.folder.rglob("*") if path.is_file()
        )
