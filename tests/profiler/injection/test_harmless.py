"""A program behaves under `memwatch run` as it does alone."""

import os
import select
import sys
import textwrap
from importlib.util import find_spec

import pytest

from memwatch.recording.runs import open_run
from tests.support.interpreters import VERSIONS, interpreter
from tests.support.programs import wait_for
from tests.support.watched import BARE, RUN, is_from_agent, press_enter, recorded_so_far, started, with_agents


def assert_as_alone(folder, source, python=BARE, first="", env=None, until=None):
    """Checks that a program's output and status are the same alone and watched. Returns the output.

    The program runs `first` at once, and `source` when its agent is running. Its input ends when `until()` is
    true.
    """
    (folder / "app.py").write_text(f"{textwrap.dedent(first)}\ninput()\n{textwrap.dedent(source)}")
    with started(folder, [python, "app.py"], env=env) as process:
        out, errors = process.communicate("\n", 60)
        assert process.returncode == 0, errors
    with started(folder, [*RUN, python, "app.py"], env=env) as process:
        wait_for(lambda: with_agents(folder))
        press_enter(process)
        if until is not None:
            wait_for(until)
        assert process.communicate(timeout=60) == (out, f"{errors}Recorded: memwatch report run\n")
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
def test_a_program_sees_nothing_of_the_agent_on_any_python(tmp_path, version):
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
def test_a_program_with_green_threads_runs_and_forks_as_it_does_alone(tmp_path, patch):
    if not find_spec(name := patch.split()[1].strip(";")):
        pytest.skip(f"{name} is not installed")
    source = """
        import os, threading, time
        (thread := threading.Thread(target=print, args=["in a thread"])).start()
        thread.join()
        if not (child := os.fork()):
            held = bytes([1]) * (16 << 20)
            time.sleep(0.01)
            os.read(0, 1)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert_as_alone(tmp_path, source, sys.executable, patch, until=lambda: len(with_agents(tmp_path)) == 2)


def test_a_program_that_keeps_closing_every_descriptor_has_them_all_to_itself(tmp_path):
    churn = """
        import os, select, time
        def churn_until_input():
            while True:
                os.closerange(3, 1024)
                files = [os.open(f"file-{n}", os.O_RDWR | os.O_CREAT | os.O_TRUNC) for n in range(12)]
                time.sleep(0.001)
                assert files == list(range(3, 15)) and len(os.listdir("/proc/self/fd")) == 16
                assert not any(os.fstat(file).st_size for file in files)
                if select.select([0], [], [], 0)[0]:
                    return
        churn_until_input()
    """

    def has_sampled_thrice():
        return any(sum(map(is_from_agent, x.samples)) >= 3 for x in with_agents(tmp_path))

    assert_as_alone(tmp_path, "churn_until_input()", first=churn, until=has_sampled_thrice)


def test_under_a_tight_limit_on_address_space_it_is_watched_from_outside(tmp_path):
    source = "held = bytes([1]) * (50 << 20); input(); print(len(bytearray(100 << 20)))"
    command = [*RUN, "sh", "-c", 'ulimit -v 174000; exec "$@"', "sh", BARE, "-c", source]

    def is_large(sample):
        return sample.ledger.total_bytes > 50 << 20

    with started(tmp_path, command) as process:
        # Without the limit, an agent would have started by the third such sample.
        wait_for(lambda: any(sum(map(is_large, x.samples)) >= 3 for x in recorded_so_far(tmp_path)))
        assert (process.communicate("\n", 60)[0], process.returncode) == (f"{100 << 20}\n", 0)
    recorded = open_run(tmp_path / "run").processes[-1]
    assert not any(map(is_from_agent, recorded.samples))
    assert recorded.last("cpu").ledger.peak_bytes > 150 << 20


def test_closing_its_output_is_seen_at_the_other_end(tmp_path):
    with started(tmp_path, [*RUN, BARE, "-c", "import os; os.close(1); input()"]) as process:
        assert select.select([process.stdout], [], [], 30)[0]
        assert (process.stdout.read(), process.poll()) == ("", None)
