"""Starts a command with the agent in each of its Python processes, and stands in for it."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import memwatch
from memwatch.errors import MemwatchError
from memwatch.tree.watcher import Watcher

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SI_KERNEL = 0x80
_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGABRT),
}


class CannotStartError(MemwatchError):
    def __init__(self, command: str, error: OSError) -> None:
        super().__init__(f"cannot run {command}: {error.strerror}")
        #: As a shell would give.
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def start(
    command: Sequence[str], run_dir: Path, watch: str, env: dict[str, str], mask: Any = (), **options: Any
) -> subprocess.Popen[bytes]:
    """Call from the main thread, which the command does not outlive. Its orphans become our children."""
    prctl, nvml = ctypes.CDLL(None).prctl, find_spec("pynvml")
    boot = Path(memwatch.__file__).with_name("agent") / "boot"
    env = env | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(boot), env.get("PYTHONPATH")])),
        "MEMWATCH_RUN_DIR": str(run_dir.absolute()),
        "MEMWATCH_WATCH": watch,
        "MEMWATCH_PYNVML": str(nvml and nvml.origin),
    }

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        return subprocess.Popen(command, env=env, close_fds=False, preexec_fn=prepare, **options)
    except OSError as error:
        raise CannotStartError(command[0], error) from error


def stand_in_for(command: Sequence[str], run_dir: Path, watch: str, metrics_url: str | None) -> int:
    """Returns the command's exit status, negative for a signal, once its recording is complete."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it was ignored, no status would be kept.
    child = start(command, run_dir, watch, dict(os.environ), mask)
    with Watcher(run_dir, child.pid, metrics_url, started=True) as watcher:
        while child.returncode is None:
            received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
            watcher.asked_to_stop |= received.si_signo in (signal.SIGINT, signal.SIGTERM)
            if received.si_signo == signal.SIGCHLD:
                reap(child, watcher)
            # A terminal's key has reached the command too, and a second Ctrl-C would cut its shutdown short.
            elif received.si_code != _SI_KERNEL or received.si_signo == signal.SIGHUP:
                os.kill(child.pid, received.si_signo)
    return child.returncode


def reap(child: subprocess.Popen[bytes], watcher: Watcher) -> None:
    """Collects the command and any orphan that has ended."""
    with suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
            status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            watcher.statuses[ended.si_pid] = status
            os.waitpid(ended.si_pid, 0)
            if ended.si_pid == child.pid:
                child.returncode = status


def end_by(number: int) -> None:
    """As the command did, but with no core file. Returns only in a container's first process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
