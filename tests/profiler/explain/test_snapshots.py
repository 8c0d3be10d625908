"""Reading PyTorch's memory snapshots."""

import json
import os
import pickle

from memwatch.explain import snapshots
from memwatch.units import GIB, MIB
from tests.support.commands import invoke
from tests.support.memory_errors import explain, findings, snapshot


def test_a_snapshot_gives_its_totals_lines_pools_and_fragmentation():
    said = json.loads(explain(snapshot(), "--format=json").stdout)
    (ledger,) = said["ledgers"]
    assert (ledger["device"], ledger["total_bytes"], ledger["unattributed_bytes"]) == (
        "cuda:1",
        2 * GIB + MIB,
        0,
    )
    assert ledger["pools"]["private (0, 1)"]["largest_free_bytes"] == GIB
    assert [(x["kind"], x["bytes"]) for x in said["findings"]] == [("fragmentation", GIB)]
    assert "[red]cache.py:7" in explain(snapshot()).stdout
    assert findings(snapshot(cache=20 * GIB)) == []
    refused = {
        "action": "oom",
        "size": 30 * MIB,
        "device_free": MIB,
        "frames": [{"filename": "b.py", "line": 3}],
    }
    assert [(x["kind"], x["site"]) for x in findings(snapshot(90 * GIB, [refused]))] == [
        ("capacity", "b.py:3")
    ]


def test_two_snapshots_can_be_compared(tmp_path):
    for name, size in (("a", GIB), ("b", 3 * GIB)):
        (tmp_path / name).write_bytes(snapshot(size))
    done = invoke("diff", tmp_path / "a", tmp_path / "b", "--format=json")
    assert [(x["bytes"], x["site"]) for x in json.loads(done.stdout)["findings"]] == [
        (2 * GIB, "[red]cache.py:7")
    ]


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    done = explain(pickle.dumps({"segments": [Trap()]}))
    assert (done.exit_code, "would run posix.mkdir" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_snapshot_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(snapshots, "_MAX_BYTES", 100)
    done = explain(snapshot())
    assert (done.exit_code, "fewer max_entries" in done.stderr) == (2, True)
