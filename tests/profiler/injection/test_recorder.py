"""The agent in another program that uses a GPU, and the endings that a watcher records."""

import json
import os
import signal
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from memwatch.analysis.findings import analyse
from memwatch.injection.recorder import InjectedRecorder
from memwatch.ledger import Ledger
from memwatch.process_tree import exit_recorder
from memwatch.process_tree.external_recorder import ExternalRecorder, Gpus
from memwatch.recording.live import describe_process
from memwatch.recording.runs import open_run
from memwatch.units import GIB, MIB
from tests.standins.cuda import Gpu, torch_with
from tests.support.records import process, write


def test_once_cuda_is_in_use_it_is_recorded_and_a_failure_leaves_a_snapshot(nvml, monkeypatch, tmp_path):
    gpus, observers = [Gpu(nvml, index, index) for index in range(2)], []
    torch = torch_with(gpus)
    torch._C._cuda_attach_out_of_memory_observer = observers.append
    torch.cuda.memory = SimpleNamespace(_snapshot=lambda: {"segments": []})
    monkeypatch.setitem(sys.modules, "torch", torch)
    recording, snapshots = ExternalRecorder(tmp_path, describe_process(os.getpid(), "worker", 1), 0), []
    calls = {"write": lambda records: recording.store(json.loads(records)), "snapshot": snapshots.append}
    host = SimpleNamespace(call=lambda name, value: calls[name](value), run_on_agent=lambda job: job())
    guest = InjectedRecorder(host, info=asdict(recording.info), trace="off", interpreter_bytes=0, own_bytes=0)
    guest.answer("sample", {"counters": {}})
    assert (observers, [gpu.outside for gpu in gpus]) == ([], [0, 0])
    held = gpus[1].allocate(20 * GIB)
    gpus[0].make_context()
    for _ in range(2):
        guest.answer("sample", {"counters": {}})
    observers[0](1, 500 * GIB, 0, 0)
    found = [(finding.kind, finding.device) for finding in analyse(open_run(tmp_path))]
    assert found == [("wrong_device", "cuda:0"), ("oversized_allocation", held.device)]
    assert snapshots == [{"segments": []}]


def test_from_outside_a_gpu_s_total_comes_from_the_driver(nvml, tmp_path):
    (gpu := Gpu(nvml, 0, 5)).take_outside(3 * GIB)
    outside = ExternalRecorder(tmp_path, describe_process(gpu.listed_pid, "other", None))
    outside.sample(Gpus().table(), {})
    assert open_run(tmp_path).processes[0].last("cuda:5").ledger.total_bytes == 3 * GIB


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
def test_how_a_process_that_said_nothing_ended(tmp_path, status, for_memory, command, expected):
    (path,), seen = write(tmp_path, unclosed()), exit_recorder.ExitRecorder()
    seen.complete(path, status, may_be_oom_kill=for_memory)
    seen.command_ended(command)
    run = open_run(tmp_path)
    assert (run.processes[0].status, [finding.kind for finding in analyse(run)]) == expected


def test_of_many_short_processes_the_largest_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_recorder, "KEPT", 3)
    seen = exit_recorder.ExitRecorder()
    for path in write(tmp_path, *(unclosed(size * MIB) for size in (5, 1, 9, 2, 7))):
        seen.complete(path, 0, may_be_oom_kill=False)
    assert {p.last("cpu").ledger.total_bytes // MIB for p in open_run(tmp_path).processes} == {5, 7, 9}
