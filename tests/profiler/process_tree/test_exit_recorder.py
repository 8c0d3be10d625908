"""How the recordings of processes that have ended are completed, and which of them are kept."""

import signal

import pytest

from memwatch.analysis.findings import analyse
from memwatch.ledger import Ledger
from memwatch.process_tree import exit_recorder
from memwatch.recording.reader import read_process
from memwatch.recording.runs import open_run
from memwatch.units import GIB, MIB
from tests.support.records import process, write


def unclosed(size=GIB, **info):
    return process([Ledger("cpu", size, {}, size)], "killed", watched="agent", **info)


@pytest.mark.parametrize(
    ("status", "for_memory", "command", "expected"),
    [
        (None, False, 0, ("ended", [])),
        (None, False, 1, ("killed", ["crash"])),
        (None, True, 0, ("killed", ["host_oom", "crash"])),
        (-signal.SIGTERM, True, 0, ("finished", [])),
        (-signal.SIGSEGV, False, 0, ("killed", ["crash"])),
        (3, False, 0, ("failed", ["crash"])),
    ],
)
def test_the_outcome_of_a_process_that_left_no_exit_note(tmp_path, status, for_memory, command, expected):
    (path,), exits = write(tmp_path, unclosed()), exit_recorder.ExitRecorder()
    exits.complete(path, status, may_be_oom_kill=for_memory)
    exits.command_ended(command)
    run = open_run(tmp_path)
    assert (run.processes[0].status, [finding.kind for finding in analyse(run)]) == expected


def test_of_many_short_processes_the_largest_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_recorder, "KEPT", 3)
    exits = exit_recorder.ExitRecorder()
    for path in write(tmp_path, *(unclosed(size * MIB) for size in (5, 1, 9, 2, 7))):
        exits.complete(path, 0, may_be_oom_kill=False)
    assert {p.last("cpu").ledger.total_bytes // MIB for p in open_run(tmp_path).processes} == {5, 7, 9}


def test_children_that_crash_displace_none_that_ended_well(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_recorder, "KEPT", 1)
    exits = exit_recorder.ExitRecorder()
    processes = [process([Ledger("cpu", x * MIB, {}, x * MIB)], "killed") for x in (1, 9, 8)]
    for path, status in zip(write(tmp_path, *processes), (0, 3, -signal.SIGSEGV), strict=True):
        exits.complete(path, status, may_be_oom_kill=False)
    assert {x.status for x in open_run(tmp_path).processes} == {"finished", "failed", "killed"}


@pytest.mark.parametrize(("seconds", "statuses"), [(1, []), (5, ["finished"])])
def test_a_program_that_calls_exec_keeps_its_recording_unless_it_was_brief(tmp_path, seconds, statuses):
    (path,) = write(tmp_path, process([Ledger("cpu", MIB, {}, MIB)] * (seconds + 1), "killed"))
    exit_recorder.ExitRecorder().replaced(path)
    assert [read_process(path).status for path in tmp_path.iterdir()] == statuses
