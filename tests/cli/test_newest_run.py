"""A folder that was recorded into more than once stands for its newest run, in every command."""

import json
import time

import pytest

from memwatch.recording.folders import new_run_folder
from memwatch.units import MIB
from tests.support.commands import invoke
from tests.support.records import START, gpu_ledger, process, write


def record(folder, hours, extra=0, status="finished", **info):
    started = START + 3600 * hours
    info = {"started": started, "ended": started + 4, "pid": 100 + hours} | info
    write(folder, process([gpu_ledger(inside=extra)] * 4, status, **info))
    return folder


@pytest.fixture
def folder(tmp_path):
    """Returns a run's folder, with a baseline saved beside it."""
    record(new_run_folder(tmp_path / "run"), 0)
    assert invoke("report", tmp_path / "run", "-o", tmp_path / "baseline.json").exit_code == 0
    return tmp_path / "run"


@pytest.mark.parametrize(("extra", "status"), [(300 * MIB, 1), (0, 0)])
def test_diff_compares_the_newest_run_and_names_it(folder, extra, status):
    second = record(new_run_folder(folder), 1, extra)
    for given in (folder, folder.parent):
        done = invoke("diff", folder.parent / "baseline.json", given)
        assert (done.exit_code, f"B is {second}" in done.stdout) == (status, True)


def test_diff_still_compares_a_folder_s_first_run_with_one_inside_it(folder):
    second = record(new_run_folder(folder), 1, 300 * MIB)
    assert (invoke("diff", folder, second).exit_code, invoke("diff", second, folder).exit_code) == (1, 0)


def test_diff_refuses_two_names_for_one_run(folder):
    done = invoke("diff", folder, folder.parent)
    assert (done.exit_code, "the same run" in done.stderr) == (2, True)
    assert invoke("diff", folder, folder).exit_code == 0


def test_diff_refuses_when_the_latest_run_recorded_nothing_and_report_says_so(folder):
    empty = new_run_folder(folder)
    done = invoke("diff", folder.parent / "baseline.json", folder)
    assert (done.exit_code, str(empty) in done.stderr) == (2, True)
    assert f"{empty} holds no recording" in invoke("report", folder).stdout


def test_diff_warns_when_b_is_the_older(folder, tmp_path):
    later = record(tmp_path / "later", 1)
    assert "B was recorded before A" in invoke("diff", later, folder).stdout
    assert "B was recorded before A" not in invoke("diff", folder, later).stdout


def test_diff_takes_the_latest_of_a_program_that_recorded_twice_into_one_folder(folder):
    record(folder, 1, 300 * MIB)
    assert invoke("diff", folder.parent / "baseline.json", folder).exit_code == 1


def test_report_top_and_explain_show_the_newest_and_point_to_the_first(folder):
    second = record(new_run_folder(folder), 1, status="failed", failure="MemoryError")
    said = json.loads(invoke("report", folder, "--format=json").stdout)
    assert (said["run"], f"{folder}/*.sqlite" in " ".join(said["notes"])) == (str(second), True)
    assert str(second) in invoke("top", folder, "--once").stdout
    assert "MemoryError" in invoke("explain", folder).stdout
    first = json.loads(invoke("report", *folder.glob("*.sqlite"), "--format=json").stdout)
    assert [ledger["pid"] for ledger in first["ledgers"]] == [100]


def test_explain_says_when_it_goes_back_to_an_earlier_run(tmp_path):
    for age, status, failure in ((9000, "failed", "MemoryError"), (100, "finished", None)):
        started = time.time() - age
        write(new_run_folder(tmp_path), process([], status, started=started, failure=failure))
    said = invoke("explain", tmp_path).stdout
    assert ("MemoryError" in said, "This is an earlier run" in said) == (True, True)
