"""`memwatch top`: its sources, and this machine's GPUs as nvitop reads them from the NVML stand-in."""

import ctypes
import io
import json
import os
import subprocess
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console

from memwatch.probes.identity import pid_space, start_ticks
from memwatch.process_tree.local_gpus import GpuStatus
from memwatch.recording.records import Run
from memwatch.units import GIB
from memwatch_cli import top as command
from memwatch_reports import top as view
from memwatch_reports.as_json import summary
from tests.support.commands import invoke
from tests.support.programs import memwatch
from tests.support.records import gpu_ledger, process, write

GPUS, SLOTS, OWN_GPU = 8, 16, 2
#: Linux gives out no PID as high as this, so such a process has no name.
NO_SUCH_PID = 1 << 23
UNKNOWN_SIZE = 2**64 - 1


@pytest.fixture(scope="module")
def nvml_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).parents[1] / "standins/nvml_status.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


class Driver:
    """Sets what the stand-in reports. At first, only this process is on a GPU."""

    def __init__(self, library):
        self._library = library
        for gpu in range(GPUS):
            self.place(gpu, {os.getpid(): 35 * GIB} if gpu == OWN_GPU else {})
        self.set(deny_processes=0, deny_memory=0, unsupported=0, deny_last_gpu=0)

    def place(self, gpu, sizes):
        (ctypes.c_uint32 * SLOTS * GPUS).in_dll(self._library, "pids")[gpu] = tuple(sizes)
        (ctypes.c_uint64 * SLOTS * GPUS).in_dll(self._library, "sizes")[gpu] = tuple(sizes.values())
        used = sum(size for size in sizes.values() if size != UNKNOWN_SIZE)
        (ctypes.c_uint64 * GPUS).in_dll(self._library, "used")[gpu] = used

    def set(self, **flags):
        for name, value in flags.items():
            ctypes.c_int.in_dll(self._library, name).value = value


@pytest.fixture
def driver(nvml):
    return Driver(nvml)


def worker(status="running", **changes):
    """Returns the recording of a worker that is this very process."""
    pid = os.getpid()
    info = {
        "pid": pid,
        "host": os.uname().nodename,
        "pid_space": pid_space(),
        "start_ticks": start_ticks(pid),
    }
    recorded = process([gpu_ledger(driver_index=OWN_GPU)], status, **info | changes)
    # The sample is dated ahead, so that it is still current however slowly the test runs.
    return replace(recorded, samples=[replace(recorded.samples[0], time=time.time() + 600)])


def top(source):
    done = invoke("top", source, columns=80)
    assert (done.exit_code, done.stderr) == (0, "")
    return done.stdout


def gpu_lines(screen):
    return [line for line in screen.splitlines() if line.startswith(("GPU", "  other"))]


@pytest.fixture
def server():
    """Answers every GET on loopback with its `status` and `reply`."""
    state = SimpleNamespace(status=200, reply={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(state.status)
            self.end_headers()
            self.wfile.write(json.dumps(state.reply).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        thread = threading.Thread(target=listener.serve_forever, args=(0.01,))
        thread.start()
        state.url = f"http://127.0.0.1:{listener.server_port}"
        yield state
        listener.shutdown()
        thread.join()


def test_each_gpu_is_shown_with_the_processes_that_are_not_in_the_run(driver, tmp_path):
    write(tmp_path / "run", worker())
    # A process takes its name from the link that started it.
    (program := tmp_path / "[red]\x1b[2J\nx").symlink_to("/bin/cat")
    with subprocess.Popen(["cat"], executable=program, stdin=subprocess.PIPE) as other:
        driver.place(OWN_GPU, {os.getpid(): 35 * GIB, NO_SUCH_PID: GIB, other.pid: 3 * GIB})
        driver.place(3, {NO_SUCH_PID + n: n * GIB for n in range(1, 6)})
        driver.place(4, {NO_SUCH_PID: UNKNOWN_SIZE})
        lines = gpu_lines(top(tmp_path / "run"))
    assert sum(line.startswith("GPU") for line in lines) == GPUS
    assert lines[1:8] == [
        "GPU 1 · 0 B of 80.00 GiB · utilisation 10% · NVIDIA H100 80GB HBM3",
        "GPU 2 · 39.00 GiB of 80.00 GiB · utilisation 20% · NVIDIA H100 80GB HBM3",
        f"  others: [red]\ufffd[2J x {other.pid} (3.00 GiB), pid {NO_SUCH_PID} (1.00 GiB)",
        "GPU 3 · 15.00 GiB of 80.00 GiB · utilisation 30% · NVIDIA H100 80GB HBM3",
        f"  others: pid {NO_SUCH_PID + 5} (5.00 GiB), pid {NO_SUCH_PID + 4} (4.00 GiB), 3 more",
        "GPU 4 · 0 B of 80.00 GiB · utilisation 40% · NVIDIA H100 80GB HBM3",
        f"  others: pid {NO_SUCH_PID} (unknown)",
    ]


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("deny_memory", "GPU 0 · memory unknown · utilisation 0% · NVIDIA H100 80GB HBM3\nGPU 1"),
        ("unsupported", "GPU 0 · memory unknown · utilisation unknown · name unknown\nGPU 1"),
        ("deny_processes", "utilisation 0% · NVIDIA H100 80GB HBM3\n  other processes: unknown"),
        (
            "deny_last_gpu",
            "GPU 7 · memory unknown · utilisation unknown · name unknown\n  other processes: unk",
        ),
    ],
)
def test_what_the_driver_does_not_give_is_unknown(driver, tmp_path, flag, expected):
    write(tmp_path, worker())
    assert "unknown" not in "".join(gpu_lines(top(tmp_path)))
    driver.set(**{flag: 1})
    assert expected in top(tmp_path)


def test_in_a_container_the_run_s_own_process_is_not_called_another(driver, tmp_path):
    write(tmp_path, worker())
    driver.place(OWN_GPU, {NO_SUCH_PID: 35 * GIB})
    assert [x for x in gpu_lines(top(tmp_path)) if "other" in x] == ["  other processes: unknown"]


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, GPUS),
        ({"host": "another-machine", "pid_space": None}, 0),
        ({"pid_space": "another machine of the same name"}, 0),
        ({"status": "finished"}, 0),
    ],
    ids=["here", "another host", "same host name", "ended"],
)
def test_gpus_are_shown_only_for_a_run_that_is_running_here(driver, server, tmp_path, changes, count):
    write(tmp_path, recorded := worker(**changes))
    server.reply = summary(Run(None, [recorded]), live=True)
    for screen in (top(tmp_path), top(server.url)):
        assert ("worker rank 0" in screen, len(gpu_lines(screen))) == (True, count)


def test_without_a_driver_it_prints_no_warning_and_writes_no_file(tmp_path):
    write(tmp_path / "run", worker())
    # An empty file hides this machine's driver, if it has one.
    (tmp_path / "libnvidia-ml.so.1").touch()
    done = memwatch("top", "run", cwd=tmp_path, env={"LD_LIBRARY_PATH": str(tmp_path), "LOGLEVEL": "DEBUG"})
    assert (done.returncode, done.stderr, gpu_lines(done.stdout)) == (0, "", [])
    assert ("worker rank 0" in done.stdout, list(tmp_path.glob("*.log"))) == (True, [])


@pytest.mark.parametrize("height", [12, 18, 24, 40])
def test_gpus_take_only_the_rows_that_the_ledgers_leave(height):
    report = summary(Run(None, [process([gpu_ledger()], rank=rank) for rank in range(8)]), live=True)

    def screen(gpus):
        Console(file=(out := io.StringIO()), width=80).print(
            view.render(view.Screen("run", report, {}, gpus), (80, height))
        )
        return out.getvalue()

    shown = screen([GpuStatus(index) for index in range(GPUS)])
    assert len(shown.splitlines()) <= height
    assert shown.count("cuda:0 ") == screen([]).count("cuda:0 ")
    assert ("GPU 7" in shown, "GPU 0" in shown) == (height == 40, height >= 24)


@pytest.mark.parametrize(
    ("status", "said"), [(401, "Give --api-key"), (404, "memwatch run"), (200, "this version of memwatch")]
)
def test_a_server_that_cannot_be_read_is_explained(server, status, said):
    server.status = status
    done = invoke("top", server.url)
    assert (done.exit_code, said in done.stderr) == (2, True)


def test_in_a_terminal_the_last_figures_stay_when_the_server_is_lost(server, monkeypatch):
    server.reply = summary(Run(None, [worker(host="another-machine")]), live=True)
    statuses, out = [200, 503], io.StringIO()

    def next_second(seconds):
        if not statuses:
            raise KeyboardInterrupt
        server.status = statuses.pop(0)

    clock = SimpleNamespace(sleep=next_second, time=time.time, process_time=time.process_time)
    monkeypatch.setattr(command, "time", clock)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        command, "Console", lambda: Console(file=out, force_terminal=True, width=80, height=24)
    )
    assert invoke("top", server.url).exit_code == 0
    live, notice, lost = out.getvalue().partition("Not live")
    assert (live.count("35.59 GiB") >= 2, notice, "35.59 GiB" in lost) == (True, "Not live", True)
