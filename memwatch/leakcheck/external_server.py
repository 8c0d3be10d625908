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
from memwatch.leakcheck import own_server
from memwatch.leakcheck.check import LeakCheck
from memwatch.leakcheck.deadline import Deadline
from memwatch.leakcheck.driver import RequestKind
from memwatch.leakcheck.endpoint import FAILURES, Endpoint, RefusedError
from memwatch.leakcheck.readers import MemoryRouteReader, ProcessTreeReader
from memwatch.leakcheck.traffic import CHAT, COMPLETIONS, Request, Traffic, accepted, is_selected
from memwatch.leakcheck.user_requests import as_requests
from memwatch.leakcheck.verdict import Verdict
from memwatch.process_tree import launch
from memwatch.process_tree.watcher import Watcher

_LONG_OUTPUT_TOKENS, _STOP_SECONDS, _CONTROL_SECONDS = 32, 20, 300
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


def check(target: Target, run_dir: Path, options: own_server.Options, say: Callable[[str], None]) -> Verdict:
    deadline, coverage = Deadline(options.seconds), own_server.Coverage()
    endpoint = Endpoint(target.url, options.key, target.rate, deadline=deadline)
    flushes: list[Request] = []
    with ExitStack() as stack:
        view: ProcessTreeReader | MemoryRouteReader
        if target.command:
            if (watcher := stack.enter_context(_started(target, run_dir, options, deadline, say))) is None:
                return own_server.not_started(options, run_dir)
            view = ProcessTreeReader(watcher, deadline)
        elif reason := _silence(target, options, deadline):
            raise MemwatchError(f"{target.url} does not answer: {reason}")
        elif target.pid is not None:
            view = ProcessTreeReader(stack.enter_context(Watcher(run_dir, target.pid)), deadline)
        elif not (view := MemoryRouteReader(endpoint)).exists():
            return Verdict("undecided", options.rules.horizon, [], {}, {}, [], [_BLIND])

        def rest() -> None:
            view.rest()
            for flush in flushes:
                with suppress(RefusedError):  # It is busy with others' requests.
                    flush()

        def kinds() -> list[RequestKind]:
            requests = _requests(endpoint, target, options)
            if target.disruptive:
                requests |= _controls(target, options, view.rest)
                flushes.extend(filter(None, [requests.get("flush")]))
            else:
                coverage.not_covered.append("flush, pause: no --disruptive")
            if not target.command and not options.lines:
                coverage.not_covered.append(
                    "rejected: unknown route: it is sent only to a server that is started"
                )
            before = view.rest if target.disruptive else lambda: None
            return own_server.kinds_of(*accepted(requests, options.only, before), options, coverage)

        sends = "Generation requests and control calls" if target.disruptive else "Generation requests"
        say(f"{sends} go to {target.url}, at most {target.rate:g} a second")
        hunt = LeakCheck(view.newcomers(), rest, options.rules, deadline, say, view.newcomers)
        coverage.doubts += view.doubts()
        hint = f" Its log is {run_dir / own_server.LOG}." if target.command else ""
        if reason := own_server.drive(hunt, kinds, deadline, hint):
            coverage.doubts.append(reason)
    return own_server.conclude_and_record(hunt, run_dir, coverage)


def _requests(endpoint: Endpoint, target: Target, options: own_server.Options) -> dict[str, Request]:
    model = target.model or _first_model(endpoint)
    if options.lines:
        return as_requests(options.lines, endpoint, model)
    plain = Traffic(endpoint, model, {})
    route = COMPLETIONS if _takes(partial(endpoint.call, COMPLETIONS, plain.body())) else CHAT
    long_output: dict[str, object] = {"max_tokens": _LONG_OUTPUT_TOKENS}
    if _takes(partial(endpoint.call, route, Traffic(endpoint, model, {}, route).body(ignore_eos=True))):
        long_output["ignore_eos"] = True
    traffic = Traffic(endpoint, model, long_output, route)
    return traffic.generation() | traffic.images() | (traffic.unknown_routes() if target.command else {})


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


def _controls(target: Target, options: own_server.Options, rest: Request) -> dict[str, Request]:
    """Finds the server's routes by calling them, and so tries only those that --only allows."""
    controls: dict[str, Request] = {}
    for name, choices in (("flush", [(route,) for route in _FLUSHES]), ("pause", _PAUSES)):
        for routes in choices if is_selected(name, options.only) else ():
            rest()
            if name not in controls and _takes(call := partial(_call_each, target, options, routes)):
                controls[name] = call
    return controls


def _call_each(target: Target, options: own_server.Options, routes: Sequence[str]) -> None:
    """A pause is never left without its resume: Ctrl-C waits for the thread, which has its own deadline."""
    time.sleep(1 / target.rate)
    endpoint = Endpoint(target.url, options.key, target.rate, deadline=Deadline(_CONTROL_SECONDS))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [endpoint.call(route, {}) for route in routes]).result()


def _takes(request: Request) -> bool:
    try:
        request()
    except (RefusedError, ConnectionResetError):
        return False
    return True


def _silence(target: Target, options: own_server.Options, deadline: Deadline) -> str | None:
    """Why the server is not ready, or None."""
    try:
        Endpoint(target.url, options.key, deadline=Deadline(deadline.timeout(10))).call(
            "/v1/models", method="GET"
        )
    except FAILURES as error:
        return None if isinstance(error, RefusedError) and error.status < 502 else str(error)
    return None


@contextmanager
def _started(
    target: Target, run_dir: Path, options: own_server.Options, deadline: Deadline, say: Callable[[str], None]
) -> Iterator[Watcher | None]:
    """Yields the watcher of its processes once it answers, or None if the deadline came first."""
    if _silence(target, options, deadline) is None:
        raise MemwatchError(
            f"something already answers at {target.url}; stop it, or give --pid and no command"
        )
    say(f"Starting the server; its log is {run_dir / own_server.LOG}")
    with (run_dir / own_server.LOG).open("wb") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        server = launch.start(
            target.command,
            run_dir,
            target.watch,
            own_server.precise_environment(),
            start_new_session=True,
            **streams,
        )
    with Watcher(run_dir, server.pid, started=True) as watcher:
        try:
            while (is_silent := _silence(target, options, deadline)) and not deadline.has_passed:
                launch.reap(server, watcher)
                # A script that starts the server and ends is fine, as long as something of it is left.
                if server.returncode or not psutil.Process().children():
                    raise MemwatchError(
                        f"the server ended before it answered. Its log is {run_dir / own_server.LOG}"
                    )
                time.sleep(0.1)
            yield None if is_silent else watcher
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
