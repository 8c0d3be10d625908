"""Starts `tests/leaks/other_server.py`, and runs `memwatch check --url`."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

from tests.support.planting import FOLDER, environment, memwatch_check
from tests.support.programs import wait_for

QUICK = "--horizon=64", "--rate=2000", "--settle=0.2"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def command(port, *faults):
    """Returns the server's command line. Each fault is a place, a kind of request and a pattern."""
    return [
        sys.executable,
        FOLDER / "other_server.py",
        str(port),
        *(f"{x}:{y}:{z.__name__}" for x, y, z in faults),
    ]


def answers(port):
    with closing(socket.socket()) as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(folder, *faults, before=(), port=None, **variables):
    """Yields the server's URL and its process, or that of the command `before` it. It logs to `log`."""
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


def requested_paths(folder):
    """Returns the paths in the log of a server that is `running` in the folder."""
    return {line.split()[1] for line in (folder / "log").read_text().splitlines()}


def check_url(folder, url, *arguments):
    """Returns the check's exit status, and its verdict or else its error message."""
    done = memwatch_check(folder, f"--url={url}", "--format=json", *arguments)
    return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr
