"""How `memwatch run` records young, failed and surviving processes, and what their agents can do."""

import os
import pickle
import signal
import subprocess

import pytest

from memwatch.agent.channel import ask
from memwatch.analysis.findings import analyse
from memwatch.ledger import ALLOCATOR_FREE, Ledger
from memwatch.process_tree import exit_recorder
from memwatch.process_tree.agent_files import AgentFiles
from memwatch.process_tree.external_recorder import ExternalRecorder
from memwatch.process_tree.watcher import Watcher
from memwatch.recording.runs import open_run
from memwatch.units import MIB
from tests.profiler.injection.test_harmless import started, with_agents
from tests.profiler.process_tree.test_run import BARE, RUN, run, script
from tests.support.interpreters import VERSIONS, interpreter
from tests.support.programs import memwatch, wait_for
from tests.support.records import process, write


def test_failed_children_are_kept_whatever_number_end_well(tmp_path):
    (tmp_path / "raises.py").write_text("raise KeyError('private')")
    (tmp_path / "killed.py").write_text("import os; os.kill(os.getpid(), 9)")
    (tmp_path / "large.py").write_text("held = bytes([1]) * (8 << 20)")
    source = """
        import subprocess, sys
        for name in ["raises.py", "killed.py", *["large.py"] * 205]:
            subprocess.run([sys.executable, name], stderr=subprocess.DEVNULL)
    """
    done, recorded = run(tmp_path, BARE, script(tmp_path, source))
    seen = {x.info.title: (x.status, x.info.failure) for x in recorded.processes}
    assert (seen["raises.py"], seen["killed.py"]) == (("failed", "KeyError"), ("ended", None))
    assert (done.returncode, len(recorded.processes)) == (0, 2 + exit_recorder.KEPT)


def test_children_that_crash_displace_none_that_ended_well(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_recorder, "KEPT", 1)
    seen = exit_recorder.ExitRecorder()
    unclosed = [process([Ledger("cpu", x * MIB, {}, x * MIB)], "killed") for x in (1, 9, 8)]
    for path, status in zip(write(tmp_path, *unclosed), (0, 3, -signal.SIGSEGV), strict=True):
        seen.complete(path, status, may_be_oom_kill=False)
    assert {x.status for x in open_run(tmp_path).processes} == {"finished", "failed", "killed"}


def test_a_status_that_is_its_parent_s_business_is_no_crash(tmp_path):
    source = """
        import os, subprocess, sys, time
        subprocess.run([sys.executable, "-c", "raise SystemExit(3)"])
        subprocess.run(["sh", "-c", "sleep 1; exit 1"])
        os.waitpid(os.fork() or os.execlp("false", "false"), 0)
    """
    assert analyse(run(tmp_path, BARE, script(tmp_path, source))[1]) == []


def test_a_small_process_gets_an_agent_once_it_grows_and_has_one_recording(tmp_path):
    source = """
        import select
        held = []
        while not select.select([0], [], [], 0.1)[0]:
            held.append(bytes([1]) * (128 << 10))
        print(len(held) * (128 << 10))
    """
    with started(tmp_path, [*RUN, interpreter("3.10"), script(tmp_path, source)]) as watched:
        wait_for(lambda: with_agents(tmp_path, start=False))
        held = int(watched.communicate("\n", 60)[0])
    (recorded,) = open_run(tmp_path / "run").processes
    first, last = recorded.samples[0], recorded.samples[-1]
    assert (first.time, ALLOCATOR_FREE in first.ledger.unknown) == (recorded.info.started, True)
    growth = last.ledger.unattributed_bytes - first.ledger.unattributed_bytes
    assert growth == pytest.approx(held, abs=2 * MIB)
    assert last.counters["available_bytes/cpu"] > 0


def test_a_failure_to_allocate_is_explained_once_the_agent_runs(tmp_path):
    with started(tmp_path, [*RUN, BARE, "-c", "input(); bytes(1 << 50)"]) as watched:
        wait_for(lambda: with_agents(tmp_path))
        watched.communicate("\n", 60)
    (recorded,) = open_run(tmp_path / "run").processes
    assert (recorded.info.failure, len(recorded.info.findings)) == ("MemoryError", 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_agent_finds_holders_and_lines_in_a_forked_child(tmp_path, version):
    source = """
        import collections, mmap, os, socket, sys, threading
        QUEUE, OPEN = collections.deque(maxlen=999), []
        input()
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1])
        while input():
            QUEUE.extend(bytes(9000) for _ in range(99))
            OPEN.extend(x for _ in range(9) for x in (socket.socket(), mmap.mmap(-1, 9), threading.Thread()))
            print(flush=True)
    """
    with started(tmp_path, [*RUN, interpreter(version), script(tmp_path, source)]) as watched:
        wait_for(lambda: with_agents(tmp_path))
        print(file=watched.stdin, flush=True)
        address = wait_for(lambda: with_agents(tmp_path)[1:])[0].info.agent
        ask(address, "trace", 30, mode="all")
        ask(address, "census", 30)
        before = ask(address, "vitals", 30)["levels"]
        print("more", file=watched.stdin, flush=True)
        watched.stdout.readline()
        after = ask(address, "vitals", 30)["levels"]
        grown = {x["key"]: x for x in ask(address, "census", 30)["grown"]}
        assert watched.communicate("\n", 60)[1] == "Recorded: memwatch report run\n"
    assert (after["descriptors"] - before["descriptors"], after["heap"] - before["heap"] > 891_000) == (
        9,
        True,
    )
    queue, handles = grown["__main__.QUEUE"], grown["__main__.OPEN"]["handles"]
    assert queue["stack"][0].endswith("program.py:8")
    assert {"descriptors", "threads"} <= handles.keys()


def test_the_agent_reads_a_gpu_through_the_watcher_s_pynvml(tmp_path, nvml_library):
    source = """
        import sys, types
        torch = sys.modules["torch"] = types.ModuleType("torch")
        observers, figures = [], {"all": {"current": 1 << 30, "peak": 1 << 30}}
        torch._C = types.SimpleNamespace(
            _cuda_hasPrimaryContext=lambda _: True, _cuda_attach_out_of_memory_observer=observers.append
        )
        torch.cuda = types.SimpleNamespace(
            is_initialized=lambda: True,
            device_count=lambda: 1,
            get_device_properties=lambda _: types.SimpleNamespace(uuid=sys.argv[1]),
            memory_stats_as_nested_dict=lambda _: {"allocated_bytes": figures, "reserved_bytes": figures},
            memory=types.SimpleNamespace(_snapshot=lambda: {"segments": [{"frames": ["x" * 99_999]}]}),
        )
        input()
        observers[0](0, 500 << 30, 0, 0)
    """
    env = os.environ | {"LD_LIBRARY_PATH": os.path.dirname(nvml_library._name)}
    with started(
        tmp_path, [*RUN, BARE, script(tmp_path, source), f"00000000-0000-0000-0000-{3:012}"], env=env
    ) as watched:
        wait_for(lambda: with_agents(tmp_path))
        watched.communicate("\n", 60)
    (recorded,) = open_run(tmp_path / "run").processes
    assert (recorded.last("cuda:0").ledger.driver_index, len(recorded.info.findings)) == (3, 1)
    (snapshot,) = tmp_path.glob("run/*.oom.pickle")
    assert pickle.loads(snapshot.read_bytes()) == {"segments": [{"frames": ["x" * 99_999]}]}


def test_growth_is_recorded_while_the_program_holds_the_gil(tmp_path):
    source = """
        import ctypes
        libc = ctypes.PyDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        block, line = ctypes.c_void_p(libc.malloc(64 << 20)), ctypes.create_string_buffer(9)
        input()
        steps = [(libc.memset, block, 1, 64 << 20), (libc.read, 0, line, 9)]
        import itertools, operator
        list(itertools.starmap(operator.call, steps))
    """
    with started(tmp_path, [*RUN, BARE, script(tmp_path, source)]) as watched:
        wait_for(lambda: with_agents(tmp_path))
        print(file=watched.stdin, flush=True)
        wait_for(lambda: open_run(tmp_path / "run").processes[0].last("cpu").ledger.total_bytes > 64 * MIB)
        watched.communicate("\n", 60)


@pytest.mark.parametrize("held", [0, 8 * MIB])
def test_the_agent_is_not_charged_for_pages_that_it_only_copied_after_a_fork(tmp_path, held):
    source = f"""
        import os
        held = bytes([1]) * {held}
        os.waitpid(child, 0) if (child := os.fork()) else input()
    """
    with started(tmp_path, [*RUN, BARE, script(tmp_path, source)]) as watched:
        both = wait_for(lambda: len(found := with_agents(tmp_path)) == 2 and found)
        watched.communicate("\n", 60)
    assert both[0].last("cpu").ledger.unattributed_bytes == pytest.approx(held, abs=1.5 * MIB)
    assert both[1].last("cpu").ledger.unattributed_bytes == pytest.approx(0, abs=1.5 * MIB)
    assert min(x.last("cpu").ledger.unattributed_bytes for x in both) > -MIB / 2


def test_a_daemon_is_recorded_after_the_command_has_ended(tmp_path):
    source = """
        import os, time
        if not os.fork():
            os.setsid()
            os.closerange(0, 3)
            for _ in range(3000):
                time.sleep(0.02)
                if os.path.exists("go"):
                    held = bytes([1]) * (64 << 20)
                    raise KeyError
    """
    try:
        done, recorded = run(tmp_path, BARE, script(tmp_path, source))
        assert (done.returncode, [x.status for x in recorded.processes]) == (0, ["finished", "running"])
        wait_for(lambda: [x for x in with_agents(tmp_path) if x.status == "running"])
    finally:
        (tmp_path / "go").touch()
    wait_for(lambda: open_run(tmp_path / "run").processes[1].info.failure == "KeyError")
    assert open_run(tmp_path / "run").processes[1].last("cpu").ledger.unattributed_bytes > 60 * MIB


def test_a_python_that_becomes_another_program_is_watched_from_outside(tmp_path):
    with started(tmp_path, [*RUN, BARE, "-c", "import os; input(); os.execlp('cat', 'cat')"]) as watched:
        wait_for(lambda: with_agents(tmp_path))
        print(file=watched.stdin, flush=True)

        def titles():
            return memwatch("report", "run", "--format=json", cwd=tmp_path).stdout

        wait_for(lambda: '"cat"' in titles())
        watched.communicate("", 60)
    last = open_run(tmp_path / "run").processes[-1]
    assert (last.info.title, last.info.watched, last.status) == ("cat", "outside", "finished")


def test_ctrl_c_during_the_first_look_leaves_no_crash(tmp_path, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        ExternalRecorder.sample(*arguments)
        raise KeyboardInterrupt

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as watched:
        monkeypatch.setattr(ExternalRecorder, "sample", interrupted)
        with pytest.raises(KeyboardInterrupt), Watcher(tmp_path, watched.pid):
            pass
    assert [x.status for x in open_run(tmp_path).processes] == ["detached"]


def test_the_watcher_reads_only_figures_and_code_for_an_agent(tmp_path):
    (tmp_path / "code").mkdir()
    for name in ("code/module.py", "private.py"):
        (tmp_path / name).write_text(name)
    files = AgentFiles(os.getpid(), [str(tmp_path / "code"), ""])
    assert (files.read(f"{tmp_path}/code/module.py"), files.read("/proc/self/status", 4)) == (
        b"code/module.py",
        b"Name",
    )
    for path in ("{}/private.py", "{}/code/../private.py", "/proc/self/root{}/private.py"):
        with pytest.raises(PermissionError):
            files.read(path.format(tmp_path))
