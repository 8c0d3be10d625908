"""Signals and job control reach a command under `memwatch run` as they would without it."""

import ctypes
import os
import pty
import select
import signal
import textwrap
from functools import partial

import psutil
import pytest

from memwatch.analysis.findings import analyse
from memwatch.probes.identity import start_ticks
from memwatch.recording.runs import open_run
from memwatch.units import MIB
from tests.support.programs import python, wait_for
from tests.support.watched import BARE, RUN, started, with_agents

#: This program takes signals one at a time, so that two of one kind cannot merge before it sees the first.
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


def test_a_signal_to_the_group_before_the_command_exists_is_passed_on():
    source = """
        import os, signal, subprocess
        from memwatch.process_tree import signals
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.CAUGHT)
        relay = signals.SignalRelay()
        subprocess.run(["sh", "-c", "kill -USR1 0"])
        unblock = lambda: signal.pthread_sigmask(signal.SIG_SETMASK, [])
        command = subprocess.Popen(["sleep", "20"], preexec_fn=unblock)
        relay.catch_up()
        relay.pass_on(signal.sigwaitinfo([signal.SIGUSR1]), command.pid)
        print(command.wait())
    """
    assert int(python(source).stdout) == -signal.SIGUSR1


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
        wait_for(lambda: program.status() == psutil.STATUS_SLEEPING)
        type_and_see(b"\x03", b"interrupted")
        type_and_see(b"\x1a", b"Stopped")
        assert program.status() == psutil.STATUS_STOPPED
        type_and_see(b"fg\nhello\n", b"Recorded")
        assert (screen.count(b"interrupted"), b"read HELLO" in screen) == (1, True)
    finally:
        os.close(terminal)
        os.waitpid(shell, 0)


@pytest.mark.parametrize(
    ("number", "to", "kinds"),
    [
        (signal.SIGTERM, "memwatch", []),
        (signal.SIGKILL, "the command", ["crash"]),
        (signal.SIGKILL, "memwatch", ["crash"]),
    ],
)
def test_a_signal_passes_through_and_the_last_state_is_kept(tmp_path, number, to, kinds):
    source = "import os; held = bytes([1]) * (64 << 20); print(os.getpid()); input()"

    def has_recorded_it():
        return any(
            x.last("cpu").ledger.unattributed_bytes > 60 * MIB for x in with_agents(tmp_path, start=False)
        )

    with started(tmp_path, [*RUN, BARE, "-uc", source]) as process:
        pid = int(process.stdout.readline())
        wait_for(has_recorded_it)
        os.kill(process.pid if to == "memwatch" else pid, number)
        assert process.wait(30) == -number
        wait_for(lambda: start_ticks(pid) is None)
    recorded = open_run(tmp_path / "run")
    assert [finding.kind for finding in analyse(recorded)] == kinds
    assert recorded.processes[0].last("cpu").ledger.unattributed_bytes > 60 * MIB
