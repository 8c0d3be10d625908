"""Starts `tests/leaks/other_server.py`."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

from tests.support.planting import FOLDER, environment
from tests.support.programs import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def command(port, *faults, python=sys.executable):
    return [python, FOLDER / "other_server.py", str(port), *(f"{x}:{y}:{z.__name__}" for x, y, z in faults)]


def answers(port):
    with closing(socket.socket()) as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(folder, *faults, before=(), port=None, **variables):
    """Yields its URL and its process, or that of the command `before` it. Its output goes to `log`."""
    port = port or free_port()
    with environment(**variables) as env, (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [*before, *command(port, *faults)],
            cwd=folder,
            env=os.environ | env,
            stdout=log,
            start_new_session=True,
        )
        try:
            wait_for(lambda: answers(port))
            yield f"http://127.0.0.1:{port}", process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
