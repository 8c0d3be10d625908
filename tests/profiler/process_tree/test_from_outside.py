"""Watching processes that are already running, and so have no agents."""

import os
import subprocess

import psutil
import pytest

from memwatch.analysis.findings import analyse
from memwatch.process_tree.external_recorder import ExternalRecorder, Gpus
from memwatch.process_tree.watcher import Watcher
from memwatch.recording.live import describe_process
from memwatch.recording.runs import open_run
from memwatch.units import GIB
from tests.standins.cuda import Gpu
from tests.support.programs import plant, wait_for
from tests.support.watched import RUN, recorded_so_far, started


@pytest.fixture
def tree(tmp_path):
    """Returns the PID of a shell with three children, of which one is rank 1."""
    with started(tmp_path, ["sh", "-c", "sleep 999 & sleep 999 & RANK=1 sleep 999 & wait"]) as shell:
        wait_for(lambda: [child.name() for child in psutil.Process(shell.pid).children()] == ["sleep"] * 3)
        yield shell.pid


def test_a_running_tree_is_watched_from_outside(tmp_path, tree):
    with started(tmp_path, [*RUN, f"--pid={tree}"]) as watching:
        wait_for(lambda: len(recorded_so_far(tmp_path)) == 4)
        watching.terminate()
        assert "no owner, line or holder" in watching.communicate(timeout=30)[1]
    recorded = open_run(tmp_path / "run")
    assert (watching.returncode, analyse(recorded)) == (0, [])
    assert {process.status for process in recorded.processes} == {"detached"}
    assert [process.info.rank for process in recorded.processes] == [1, None, None, None]
    assert "allocator/free" in recorded.processes[0].last("cpu").ledger.unknown


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_watch_that_is_stopped_during_its_first_scan_reports_no_crash(tmp_path, tree, name):
    stop = f"""
        import os, signal
        from memwatch.process_tree.external_recorder import ExternalRecorder
        signal.signal(signal.{name}, signal.SIG_DFL)  # Whatever the tests were started with.
        sample = ExternalRecorder.sample
        ExternalRecorder.sample = lambda *arguments: (sample(*arguments), os.kill(os.getpid(), signal.{name}))
    """
    env = os.environ | plant(tmp_path, stop, "everywhere")
    subprocess.run([*RUN, f"--pid={tree}"], cwd=tmp_path, env=env, timeout=60, check=True)
    assert [p.status for p in open_run(tmp_path / "run").processes] == ["detached"] * 4


def test_ctrl_c_during_the_first_scan_leaves_no_crash(tmp_path, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        ExternalRecorder.sample(*arguments)
        raise KeyboardInterrupt

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as watched:
        monkeypatch.setattr(ExternalRecorder, "sample", interrupted)
        with pytest.raises(KeyboardInterrupt), Watcher(tmp_path, watched.pid):
            pass
    assert [x.status for x in open_run(tmp_path).processes] == ["detached"]


def test_from_outside_a_gpu_s_total_comes_from_the_driver(nvml, tmp_path):
    (gpu := Gpu(nvml, 0, 5)).take_outside(3 * GIB)
    outside = ExternalRecorder(tmp_path, describe_process(gpu.listed_pid, "other", None))
    outside.sample(Gpus().table(), {})
    assert open_run(tmp_path).processes[0].last("cuda:5").ledger.total_bytes == 3 * GIB
