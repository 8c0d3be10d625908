"""A program behaves under `memwatch run` as it does alone."""

import ctypes
import os
import pty
import select
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec

import psutil
import pytest

from memwatch.agent.channel import ask
from memwatch.errors import MemwatchError
from memwatch.ledger import ALLOCATOR_FREE
from memwatch.recording.runs import open_run
from tests.profiler.process_tree.test_run import BARE, RUN
from tests.support.interpreters import VERSIONS, interpreter
from tests.support.programs import wait_for


def with_agents(folder, start=True):
    """Returns the processes whose agents have taken a sample. A question starts even a small process's."""
    with suppress(MemwatchError, OSError):
        processes = open_run(folder / "run").processes
        for process in processes:
            if start and process.status == "running" and process.info.agent:
                ask(process.info.agent, "read", 30)
        return [x for x in processes if x.samples and ALLOCATOR_FREE in x.last("cpu").ledger.owners]
    return []


@contextmanager
def started(folder, command, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=folder, text=True, start_new_session=True, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def assert_as_alone(folder, source, python=BARE, first="", env=None):
    """Runs `first` at once, and `source` when the agent is at work. Returns the output."""
    (folder / "app.py").write_text(f"{textwrap.dedent(first)}\ninput()\n{textwrap.dedent(source)}")
    with started(folder, [python, "app.py"], env=env) as process:
        out, errors = process.communicate("\n", 60)
        assert process.returncode == 0, errors
    with started(folder, [*RUN, python, "app.py"], env=env) as process:
        wait_for(lambda: with_agents(folder))
        assert process.communicate("\n", 60) == (out, f"{errors}Recorded: memwatch report run\n")
        assert process.returncode == 0
    return out


CASES = {
    "joining all threads": """
        import _thread, sys, threading, time
        for thread in threading.enumerate():
            thread is threading.current_thread() or thread.join()
        print(threading.active_count(), _thread._count(), threading.stack_size())
        while len(sys._current_frames()) > 1:
            time.sleep(0.01)
    """,
    "the fork warning": """
        import os, threading, warnings
        filters = list(warnings.filters)
        os.waitpid(os.fork() or os._exit(0), 0)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            os.waitpid(os.fork() or os._exit(0), 0)
        print(len(caught), warnings.filters == filters)
    """,
    "os._exit": "import os, pickle, posix; print(pickle.loads(pickle.dumps(os._exit)) is posix._exit)",
    "dup2": """
        import os
        print(os.listdir("/proc/self/fd"))
        for number in range(3, 100):
            os.dup2(1, number)
    """,
    "address space": """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (200 << 20,) * 2)
        print(len(bytearray(150 << 20)))
    """,
    "imports": """
        import sys
        print(sorted(sys.modules), sys.path, len(sys.meta_path), sorted(sys.path_importer_cache), sep="\\n")
    """,
    "ctypes": """
        import array, collections.abc, ctypes
        print(ctypes.POINTER(ctypes.c_int) is pointer, isinstance(array.array("b"), collections.abc.Sequence))
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_a_program_sees_nothing_of_the_agent(tmp_path, case):
    python = interpreter("3.12") if case == "the fork warning" else BARE
    first = "import ctypes; pointer = ctypes.POINTER(ctypes.c_int)" if case == "ctypes" else ""
    assert_as_alone(tmp_path, CASES[case], python, first)


@pytest.mark.parametrize("version", VERSIONS)
def test_nor_does_it_on_any_python(tmp_path, version):
    order = ("imports", "joining all threads", "os._exit", "dup2", "address space", "the fork warning")
    assert_as_alone(tmp_path, "\n".join(textwrap.dedent(CASES[x]) for x in order), interpreter(version))


def test_the_program_s_modules_shadow_standard_ones_for_it_alone(tmp_path):
    names = ("platform", "token", "json", "select", "array", "dataclasses", "sqlite3", "ctypes")
    for name in names:
        (tmp_path / f"{name}.py").write_text("print('running', __name__); X = 1")
    source = f"print([getattr(__import__(name), 'X', 0) for name in {names}])"
    out = assert_as_alone(
        tmp_path, source, interpreter("3.10"), env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert "running platform" in out


@pytest.mark.parametrize(
    "patch",
    ["from gevent import monkey; monkey.patch_all()", "import eventlet; eventlet.monkey_patch()"],
    ids=["gevent", "eventlet"],
)
def test_green_threads(tmp_path, patch):
    if not find_spec(name := patch.split()[1].strip(";")):
        pytest.skip(f"{name} is not installed")
    source = """
        import os, threading, time
        (thread := threading.Thread(target=print, args=["in a thread"])).start()
        thread.join()
        if not (child := os.fork()):
            held = bytes([1]) * (16 << 20)
            time.sleep(1.5)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert_as_alone(tmp_path, source, sys.executable, patch)


def test_a_program_that_keeps_closing_every_descriptor_has_them_all_to_itself(tmp_path):
    churn = """
        import os, time
        def churn(seconds):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                os.closerange(3, 1024)
                files = [os.open(f"file-{n}", os.O_RDWR | os.O_CREAT | os.O_TRUNC) for n in range(12)]
                time.sleep(0.001)
                assert files == list(range(3, 15)) and len(os.listdir("/proc/self/fd")) == 16
                assert not any(os.fstat(file).st_size for file in files)
        churn(1.5)
    """
    assert_as_alone(tmp_path, "churn(1)", first=churn)


def test_under_a_tight_limit_on_address_space_it_is_watched_from_outside(tmp_path):
    source = "import time; held = bytes([1]) * (50 << 20); time.sleep(1.5); print(len(bytearray(100 << 20)))"
    command = [*RUN, "sh", "-c", 'ulimit -v 174000; exec "$@"', "sh", BARE, "-c", source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, f"{100 << 20}\n")
    assert open_run(tmp_path / "run").processes[0].last("cpu").ledger.peak_bytes > 150 << 20


def test_closing_its_output_is_seen_at_the_other_end(tmp_path):
    with started(tmp_path, [*RUN, BARE, "-c", "import os; os.close(1); input()"]) as process:
        assert select.select([process.stdout], [], [], 30)[0]
        assert (process.stdout.read(), process.poll()) == ("", None)


#: It takes signals one at a time, so that two of one kind cannot merge before it has seen the first.
SIGNALS = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(os.getpid())
while True:
    print(signal.sigwaitinfo(signal.valid_signals()).si_signo)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_arrives_once(tmp_path, send):
    last, numbers = signal.SIGRTMAX, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    with started(tmp_path, [*RUN, BARE, "-uc", SIGNALS]) as process:
        process.stdout.readline()

        def arrival():
            assert select.select([process.stdout], [], [], 30)[0]
            return int(process.stdout.readline())

        for number in sorted(numbers - {last}):
            send(process.pid, number)
            assert arrival() == number
            os.kill(process.pid, last)  # A second copy would come before this.
            assert arrival() == last


def test_a_queued_signal_keeps_its_value_and_an_ignored_one_stays_ignored(tmp_path):
    source = """if True:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
        print(signal.getsignal(signal.SIGCHLD).name, flush=True)
        print(signal.sigwaitinfo([signal.SIGRTMIN]).si_status)
    """
    ignore = partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    with started(tmp_path, [*RUN, BARE, "-c", source], preexec_fn=ignore) as process:
        assert process.stdout.readline() == "SIG_IGN\n"
        ctypes.CDLL(None).sigqueue(process.pid, signal.SIGRTMIN, ctypes.c_long(4711))
        assert process.communicate(timeout=60)[0] == "4711\n"


def test_a_terminal_s_keys_reach_it_and_it_can_read_the_terminal(tmp_path):
    source = """
        import os, signal
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
        print("ready", flush=True)
        print("read", input().upper())
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(source))
    shell, terminal = pty.fork()
    if not shell:
        os.chdir(tmp_path)
        os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], os.environ | {"HISTFILE": ""})
    screen = bytearray()

    def type_and_see(keys, expected):
        def shows():
            screen.extend(os.read(terminal, 4096) if select.select([terminal], [], [], 0)[0] else b"")
            return expected in screen[start:]

        start = len(screen)
        os.write(terminal, keys)
        wait_for(shows)

    try:
        type_and_see(" ".join(map(str, [*RUN, BARE, "app.py\n"])).encode(), b"ready")
        (program,) = (x for x in psutil.Process(shell).children(True) if x.cmdline()[1:] == ["app.py"])
        type_and_see(b"\x03", b"interrupted")
        type_and_see(b"\x1a", b"Stopped")
        assert program.status() == psutil.STATUS_STOPPED
        type_and_see(b"fg\nhello\n", b"Recorded")
        assert (screen.count(b"interrupted"), b"read HELLO" in screen) == (1, True)
    finally:
        os.close(terminal)
        os.waitpid(shell, 0)
