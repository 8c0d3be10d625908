"""The injected agent in a program that uses a GPU, with stand-ins for torch and for the stub."""

import json
import os
import sys
from dataclasses import asdict
from types import SimpleNamespace

from memwatch.analysis.findings import analyse
from memwatch.injection.recorder import InjectedRecorder
from memwatch.process_tree.external_recorder import ExternalRecorder
from memwatch.recording.live import describe_process
from memwatch.recording.runs import open_run
from memwatch.units import GIB
from tests.standins.cuda import Gpu, torch_with


def test_once_cuda_is_in_use_it_is_recorded_and_a_failure_leaves_a_snapshot(nvml, monkeypatch, tmp_path):
    gpus, observers = [Gpu(nvml, index, index) for index in range(2)], []
    torch = torch_with(gpus)
    torch._C._cuda_attach_out_of_memory_observer = observers.append
    torch.cuda.memory = SimpleNamespace(_snapshot=lambda: {"segments": []})
    monkeypatch.setitem(sys.modules, "torch", torch)
    recording, snapshots = ExternalRecorder(tmp_path, describe_process(os.getpid(), "worker", 1), 0), []
    calls = {"write": lambda records: recording.store(json.loads(records)), "snapshot": snapshots.append}
    stub = SimpleNamespace(call=lambda name, value: calls[name](value), run_on_agent=lambda job: job())
    agent = InjectedRecorder(stub, info=asdict(recording.info), trace="off", interpreter_bytes=0, own_bytes=0)
    agent.answer("sample", {"counters": {}})
    assert (observers, [gpu.outside for gpu in gpus]) == ([], [0, 0])
    held = gpus[1].allocate(20 * GIB)
    gpus[0].make_context()
    for _ in range(2):
        agent.answer("sample", {"counters": {}})
    observers[0](1, 500 * GIB, 0, 0)
    found = [(finding.kind, finding.device) for finding in analyse(open_run(tmp_path))]
    assert found == [("wrong_device", "cuda:0"), ("oversized_allocation", held.device)]
    assert snapshots == [{"segments": []}]
