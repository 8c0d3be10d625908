"""Passes the signals that `memwatch run` gets to its command, unless they have reached it already.

The command stays in our process group, so the terminal and the shell treat it as they would alone. Nothing in
a signal says whether it was sent to a process or to its group. So a third process in the group, the witness,
tells us whether it got the signal too. Nobody else knows its PID.
"""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress

CAUGHT = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_SI_QUEUE = -1
#: The witness's program. It waits a moment, since a service manager signals a unit's processes in turn.
_WITNESS = """
import os, _signal
while asked := os.read(0, 1):
    os.write(1, b"y" if _signal.sigtimedwait([asked[0]], 0.01) else b"n")
"""


class SignalRelay:
    """Forwards signals to the command. Create it with `CAUGHT` blocked, which the witness inherits."""

    def __init__(self) -> None:
        # The path must not contain "memwatch", or `pkill -f memwatch` would look like a signal to the group.
        command = [os.path.realpath(sys.executable), "-I", "-S", "-c", _WITNESS]
        pipe = subprocess.PIPE
        self._witness = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self.pid = self._witness.pid
        self._is_stopping = False

    def catch_up(self) -> None:
        """Clears the witness of the signals that came before the command existed, so they are forwarded."""
        for number in signal.sigpending() - {signal.SIGCHLD}:
            self._witness_got(number)

    def pass_on(self, received: signal.struct_siginfo, command: int) -> None:
        """Sends a signal that we received to the command, unless it has got it too or it is meant for us."""
        number = received.si_signo
        if number == signal.SIGCHLD and received.si_code > 0:  # The kernel tells us of a child of ours.
            return
        self._is_stopping = number in _STOPS or (self._is_stopping and number != signal.SIGCONT)
        if self._went_to_the_group(number) and os.getpgid(command) == os.getpgrp():
            return
        # A signal that we caused is meant for us, and so is one that the command sends to its parent.
        asks_to_end = number in (signal.SIGINT, signal.SIGTERM)
        if received.si_pid == os.getpid() or (received.si_pid == command and not asks_to_end):
            return
        with suppress(PermissionError):
            if received.si_code == _SI_QUEUE:  # Its value lies where a child's status would.
                ctypes.CDLL(None).sigqueue(command, number, ctypes.c_long(received.si_status))
            else:
                os.kill(command, number)

    def follow_stop(self, command: int) -> None:
        """Stops this process if job control has stopped the command, so that the shell sees it."""
        if self._is_stopping and signal.SIGCONT not in signal.sigpending():
            with suppress(ChildProcessError):
                if stopped := os.waitid(os.P_PID, command, os.WSTOPPED | os.WNOHANG):
                    _raise(stopped.si_status)

    def close(self) -> None:
        self._witness.communicate()

    def _went_to_the_group(self, number: int) -> bool:
        seen = self._witness_got(number)
        # Two standard signals may merge in the witness but not here, so our second is taken with the first.
        while (
            seen
            and number < signal.SIGRTMIN
            and signal.sigtimedwait({number}, 0)
            and self._witness_got(number)
        ):
            pass
        return seen

    def _witness_got(self, number: int) -> bool:
        assert self._witness.stdin is not None
        assert self._witness.stdout is not None
        with suppress(OSError):
            self._witness.stdin.write(bytes([number]))
            return self._witness.stdout.read(1) == b"y"
        return False


def end_by(number: int) -> None:
    """Ends this process by the signal that ended the command, but with no core file.

    It returns only in a container's first process.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _raise(number)


def _raise(number: int) -> None:
    with suppress(OSError):  # SIGKILL and SIGSTOP have no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, {number}))
