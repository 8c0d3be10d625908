"""Runs the `memwatch` command and Python programs as a user would, and plants faults in them."""

import os
import subprocess
import sys
import textwrap
import time

from harness.servers import COMMAND


def memwatch(*arguments, cwd=None, env=None, timeout=400):
    """Runs the command to its end, and returns the completed process whatever its status."""
    environment = {**os.environ, "COLUMNS": "100", **(env or {})}
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def python(source, *arguments, env=None, flags=(), interpreter=sys.executable):
    """Runs source text in a new interpreter, which must succeed, and returns the completed process."""
    command = [interpreter, *flags, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(
        command, env=env and {**os.environ, **env}, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return done


def wait_for(condition, seconds=30):
    """Returns the first true result of `condition()`, or fails the test after that many seconds."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


# Python would go on after an error here, and the test would then run without its fault.
_PLANTED = """import sys
if {}:
    try:
{}
    except Exception as error:
        raise SystemExit(f"the fault could not be planted: {{error!r}}")
"""


def plant(folder, source, rank=None):
    """Returns environment variables with which chosen processes run `source` as they start.

    `rank` is a worker's rank, "frontend", "everywhere" for every Python process, or None for every worker.
    """
    mark = {None: "memwatch_runtime.worker", "frontend": "serve"}.get(rank, f"--rank={rank}")
    is_chosen, body = f"{rank == 'everywhere'} or {mark!r} in sys.orig_argv", textwrap.dedent(source)
    (folder / "sitecustomize.py").write_text(_PLANTED.format(is_chosen, textwrap.indent(body, " " * 8)))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


#: A request with this seed makes the worker of `unowned_tensor_on_request` keep 96 MiB.
PLANTING_SEED = 4711


def unowned_tensor_on_request(folder, device):
    """Returns an environment in which a request with `PLANTING_SEED` makes the worker keep a tensor.

    A signal could not trigger it, since that may go to another thread and leave an idle worker asleep.
    """
    return plant(
        folder,
        f"""
        from memwatch_runtime.scheduler.scheduler import Scheduler
        submit, held = Scheduler.submit, []
        def submitting(scheduler, request_id, prompt, sampling, *rest):
            if sampling.seed == {PLANTING_SEED}:
                import torch
                held.append(torch.ones(96 << 20, dtype=torch.uint8, device="{device}"))
            submit(scheduler, request_id, prompt, sampling, *rest)
        Scheduler.submit = submitting
        """,
    )
