"""Recordings that earlier releases wrote must open in every later one. Never regenerate the stored files.

`format-1.sqlite` holds made-up records of a GPU worker. `served-run/` is a real run of commit a487798, which
served four requests to a tiny model from a KV pool that was too small for them. Its `report.json` is what
that commit's `memwatch report --format json` printed.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from memwatch.recording.runs import open_run
from tests.support.programs import memwatch
from tests.support.records import busy_worker

HERE = Path(__file__).parent


@pytest.fixture
def served_run(tmp_path):
    return shutil.copytree(HERE / "served-run", tmp_path / "run")


def leaves(value, path=()):
    """Yields the path and value of everything in a JSON document that has no parts."""
    if value and isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, (*path, key))
    else:
        yield path, value


def test_a_format_1_recording_opens_whole(tmp_path):
    shutil.copy(HERE / "format-1.sqlite", tmp_path)
    assert open_run(tmp_path).processes == [busy_worker(facts={"model": "format-1"})]


def test_every_row_of_an_old_server_run_is_read(served_run):
    run = open_run(served_run)
    assert ([process.info.role for process in run.processes], run.notes) == (["worker", "frontend"], [])
    for process in run.processes:
        (path,) = served_run.glob(f"{process.info.role}-*.sqlite")
        with closing(sqlite3.connect(path)) as db:
            for table in ("samples", "phases", "events"):
                times = [time for (time,) in db.execute(f"SELECT time FROM {table} ORDER BY time")]
                assert [record.time for record in getattr(process, table)] == times


def test_the_report_of_an_old_server_run_has_the_figures_that_its_own_release_gave(served_run):
    then = json.loads((served_run / "report.json").read_text())
    now = json.loads(memwatch("report", "run", "--format=json", cwd=served_run.parent).stdout)
    # Verdicts on growth, and the wording of findings, are judged afresh by each release.
    del then["growth"], then["findings"][0]["message"], then["findings"][0]["remedy"]
    expected, found = dict(leaves(then)), dict(leaves(now))
    assert {path: found.get(path, "missing") for path in expected} == expected
    assert [finding["kind"] for finding in now["findings"]] == ["kv_exhausted"]
