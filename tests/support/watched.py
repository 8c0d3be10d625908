"""Runs small programs under `memwatch run`, and waits for what it records of them."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.servers import COMMAND
from memwatch.agent.channel import ask
from memwatch.errors import MemwatchError
from memwatch.ledger import ALLOCATOR_FREE
from memwatch.recording.runs import open_run

RUN = *COMMAND, "run", "--run-dir=run"
#: This environment's base interpreter, in which nothing is installed.
BARE = Path(sys.base_prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}")


def script(folder, source):
    """Writes a program into the folder, and returns its name."""
    (folder / "program.py").write_text(textwrap.dedent(source))
    return "program.py"


def run(folder, *command, **options):
    """Runs a command to its end under `memwatch run`. Returns the completed process and the recorded run."""
    done = subprocess.run([*RUN, "--", *command], cwd=folder, capture_output=True, timeout=120, **options)
    return done, open_run(folder / "run")


@contextmanager
def started(folder, command, **options):
    """Yields a process with text pipes. Its whole process group is killed afterwards."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=folder, text=True, start_new_session=True, **pipes, **options
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def press_enter(process):
    print(file=process.stdin, flush=True)


def recorded_so_far(folder):
    """Returns the processes that have a sample, in a run that may be only just beginning."""
    with suppress(MemwatchError, FileNotFoundError):
        return [process for process in open_run(folder / "run").processes if process.samples]
    return []


def is_from_agent(sample):
    """Only an agent can tell free memory from live, so a sample from outside lacks that owner."""
    return ALLOCATOR_FREE in sample.ledger.owners


def with_agents(folder, start=True):
    """Returns the processes whose agents have taken a sample.

    With `start`, it asks each agent a question, which starts it even in a small process.
    """
    processes = recorded_so_far(folder)
    for process in processes:
        if start and process.status == "running" and process.info.agent:
            with suppress(OSError):
                ask(process.info.agent, "read", 30)
    return [process for process in processes if is_from_agent(process.last("cpu"))]
