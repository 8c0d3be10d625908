"""How `memwatch run` records children that are short-lived, fail, call exec or outlive the command."""

import os

from memwatch.analysis.findings import analyse
from memwatch.recording.runs import open_run
from memwatch.units import MIB
from tests.support.programs import plant, wait_for
from tests.support.watched import (
    BARE,
    RUN,
    press_enter,
    recorded_so_far,
    run,
    script,
    started,
    with_agents,
)


def titles(folder):
    return [process.info.title for process in recorded_so_far(folder)]


def test_failed_children_are_kept_whatever_number_end_well(tmp_path):
    (tmp_path / "raises.py").write_text("raise KeyError('private')")
    (tmp_path / "killed.py").write_text("import os; os.kill(os.getpid(), 9)")
    (tmp_path / "large.py").write_text("held = bytes([1]) * (8 << 20)")
    source = """
        import subprocess, sys
        for name in ["raises.py", "killed.py", *["large.py"] * 10]:
            subprocess.run([sys.executable, name], stderr=subprocess.DEVNULL)
    """
    keep_five = """
        if "memwatch_cli" in sys.orig_argv:
            from memwatch.process_tree import exit_recorder
            exit_recorder.KEPT = 5
    """
    env = os.environ | plant(tmp_path, keep_five, "everywhere")
    done, recorded = run(tmp_path, BARE, script(tmp_path, source), env=env)
    seen = {x.info.title: (x.status, x.info.failure) for x in recorded.processes}
    assert (seen["raises.py"], seen["killed.py"]) == (("failed", "KeyError"), ("ended", None))
    assert (done.returncode, len(recorded.processes)) == (0, 2 + 5)


def test_an_exit_code_that_goes_to_the_program_itself_is_no_crash(tmp_path):
    source = """
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "raise SystemExit(3)"])
        subprocess.run(["sh", "-c", "read line; exit 1"])
        os.waitpid(os.fork() or os.execlp("false", "false"), 0)
    """
    with started(tmp_path, [*RUN, BARE, script(tmp_path, source)]) as watched:
        wait_for(lambda: "sh" in titles(tmp_path))
        watched.communicate("\n", 60)
    assert (watched.returncode, analyse(open_run(tmp_path / "run"))) == (0, [])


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
        press_enter(watched)
        wait_for(lambda: "cat" in titles(tmp_path))
        watched.communicate("", 60)
    last = open_run(tmp_path / "run").processes[-1]
    assert (last.info.title, last.info.watched, last.status) == ("cat", "outside", "finished")
