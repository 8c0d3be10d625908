"""`memwatch check --url`: the hunt on any OpenAI-compatible server, which may be in production."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from memwatch.errors import MemwatchError
from memwatch.leaks import gate
from memwatch.leaks.endpoint import FAILURES, Endpoint, RefusedError
from memwatch.leaks.hunt import Hunt, Kind
from memwatch.leaks.own_requests import as_requests
from memwatch.leaks.traffic import CHAT, COMPLETIONS, Request, Traffic, accepted
from memwatch.leaks.vantage import Ledgers, Tree
from memwatch.leaks.verdict import Verdict
from memwatch.tree import launch
from memwatch.tree.watcher import Watcher

_LONG_OUTPUT_TOKENS, _STOP_SECONDS = 32, 20
_BLIND = (
    "It has no /memory, so nothing of its memory can be seen and no request was sent. Give its command "
    "after --, or its --pid."
)
#: SGLang's, and then vLLM's.
_FLUSHES = ("/flush_cache", "/reset_prefix_cache")
_PAUSES = (("/release_memory_occupation", "/resume_memory_occupation"), ("/sleep?level=1", "/wake_up"))


@dataclass(frozen=True)
class Target:
    url: str
    #: Requests a second, at most.
    rate: float
    command: Sequence[str] = ()
    pid: int | None = None
    model: str | None = None
    #: Whether control routes may be called.
    disruptive: bool = False
    watch: str = "counters"


def check(target: Target, run_dir: Path, options: gate.Options, say: Callable[[str], None]) -> Verdict:
    endpoint, not_covered = Endpoint(target.url, options.key, target.rate), list[str]()
    flushes: list[Request] = []
    with ExitStack() as stack:
        view: Tree | Ledgers
        if target.command:
            view = Tree(stack.enter_context(_started(target, run_dir, options, say)))
        elif reason := _silence(target, options):
            raise MemwatchError(f"{target.url} does not answer: {reason}")
        elif target.pid is not None:
            view = Tree(stack.enter_context(Watcher(run_dir, target.pid)))
        elif not (view := Ledgers(endpoint)).exists():
            return Verdict("undecided", options.horizon, [], {}, {}, [], [_BLIND])

        def rest() -> None:
            view.rest()
            for flush in flushes:
                with suppress(RefusedError):  # It is busy with others' requests.
                    flush()

        def kinds() -> list[Kind]:
            requests = _requests(endpoint, target, options)
            if target.disruptive:
                requests |= _controls(endpoint, view.rest)
                flushes.extend(filter(None, [requests.get("flush")]))
            taken, refused = accepted(
                requests, options.only, view.rest if target.disruptive else lambda: None
            )
            not_covered.extend(refused if target.disruptive else [*refused, "flush, pause: no --disruptive"])
            return gate.kinds_of(taken, refused)

        sends = "Generation requests and control calls" if target.disruptive else "Only generation requests"
        say(f"{sends} go to {target.url}, at most {target.rate:g} a second")
        hunt = Hunt(view.newcomers(), rest, options.horizon, options.seconds, say, view.newcomers)
        doubts = view.doubts()
        doubts += gate.drive(hunt, kinds, f" Its log is {run_dir / gate.LOG}." if target.command else "")
    return gate.conclude_and_record(hunt, run_dir, doubts, not_covered)


def _requests(endpoint: Endpoint, target: Target, options: gate.Options) -> dict[str, Request]:
    model = target.model or _first_model(endpoint)
    if options.lines:
        return as_requests(options.lines, endpoint, model)
    plain = Traffic(endpoint, model, {})
    route = COMPLETIONS if _takes(partial(endpoint.call, COMPLETIONS, plain.body())) else CHAT
    long_output: dict[str, object] = {"max_tokens": _LONG_OUTPUT_TOKENS}
    if _takes(partial(endpoint.call, route, Traffic(endpoint, model, {}, route).body(ignore_eos=True))):
        long_output["ignore_eos"] = True
    traffic = Traffic(endpoint, model, long_output, route)
    return traffic.generation() | traffic.images()


def _first_model(endpoint: Endpoint) -> str:
    """No other is tried, since some servers load whichever is asked for."""
    try:
        return str(endpoint.get("/v1/models")["data"][0]["id"])
    except RefusedError as error:
        if error.status in (401, 403):
            raise MemwatchError(f"{error}. Give its key as --api-key.") from error
    except (LookupError, TypeError):
        pass
    return "default"


def _controls(endpoint: Endpoint, rest: Request) -> dict[str, Request]:
    controls: dict[str, Request] = {}
    for name, choices in (("flush", [(route,) for route in _FLUSHES]), ("pause", _PAUSES)):
        for routes in choices:
            rest()
            if name not in controls and _takes(call := partial(_call_each, endpoint, routes)):
                controls[name] = call
    return controls


def _call_each(endpoint: Endpoint, routes: Sequence[str]) -> None:
    """On a thread, which Ctrl-C waits for, so that a pause is never left without its resume."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [endpoint.call(route, {}) for route in routes]).result()


def _takes(request: Request) -> bool:
    try:
        request()
    except (RefusedError, ConnectionResetError):
        return False
    return True


def _silence(target: Target, options: gate.Options) -> str | None:
    """Why the server is not ready, or None."""
    try:
        Endpoint(target.url, options.key, seconds=10).call("/v1/models", method="GET")
    except FAILURES as error:
        return None if isinstance(error, RefusedError) and error.status < 502 else str(error)
    return None


@contextmanager
def _started(
    target: Target, run_dir: Path, options: gate.Options, say: Callable[[str], None]
) -> Iterator[Watcher]:
    if _silence(target, options) is None:
        raise MemwatchError(
            f"something already answers at {target.url}; stop it, or give --pid and no command"
        )
    say(f"Starting the server; its log is {run_dir / gate.LOG}")
    with (run_dir / gate.LOG).open("wb") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        server = launch.start(
            target.command,
            run_dir,
            target.watch,
            gate.precise_environment(),
            start_new_session=True,
            **streams,
        )
    deadline = time.monotonic() + options.seconds
    with Watcher(run_dir, server.pid, started=True) as watcher:
        try:
            while reason := _silence(target, options):
                launch.reap(server, watcher)
                # A script that starts the server and ends is fine, as long as something of it is left.
                if server.returncode or not psutil.Process().children() or time.monotonic() > deadline:
                    how = (
                        f"did not answer: {reason}"
                        if server.returncode is None
                        else "ended before it answered"
                    )
                    raise MemwatchError(f"the server {how}. Its log is {run_dir / gate.LOG}")
                time.sleep(0.1)
            yield watcher
        finally:
            _stop(server, watcher)


def _stop(server: subprocess.Popen[bytes], watcher: Watcher) -> None:
    """The command first, and then whatever it has left."""

    def end(processes: list[psutil.Process], number: int, patience: float) -> None:
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + patience
        while any(process.is_running() for process in processes) and time.monotonic() < deadline:
            launch.reap(server, watcher)
            time.sleep(0.02)

    launch.reap(server, watcher)
    everyone = partial(psutil.Process().children, recursive=True)
    watcher.stopping = server.returncode in (None, 0)
    end([process for process in everyone() if process.pid == server.pid], signal.SIGTERM, _STOP_SECONDS)
    end(everyone(), signal.SIGTERM, 3)
    end(everyone(), signal.SIGKILL, 3)
