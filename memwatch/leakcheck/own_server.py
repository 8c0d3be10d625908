"""`memwatch check`: starts a memwatch server, hunts in all its processes, and stops it."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from memwatch.agent.channel import ask
from memwatch.analysis.findings import analyse
from memwatch.errors import MemwatchError
from memwatch.leakcheck.check import CheckRules, LeakCheck
from memwatch.leakcheck.deadline import Deadline, OutOfTimeError
from memwatch.leakcheck.driver import RequestKind
from memwatch.leakcheck.endpoint import FAILURES, Endpoint, RefusedError
from memwatch.leakcheck.processes import ProbeError, WatchedProcess, machine
from memwatch.leakcheck.traffic import Request, Traffic, accepted, as_kind, is_selected
from memwatch.leakcheck.user_requests import Line, as_requests
from memwatch.leakcheck.verdict import Verdict, verdict_of
from memwatch.recording.folders import recordings_in
from memwatch.recording.reader import read_process
from memwatch.recording.runs import open_run
from memwatch.recording.writer import amend

_AGENT_SECONDS, LOG = 300, "server.log"
#: The kinds that are sent one at a time, and those that say nothing of whether the server generates.
_ALONE, _NEVER_REFUSED = ("flush", "pause"), ("rejected", "hang-up", "monitoring")
# The hunt judges the first better, and its own requests and censuses can cause the others.
_NOT_REPEATED = ("unattributed", "imbalance", "kv_exhausted", "bounded_growth", "growth", "leak")
_SERVING = re.compile(r"^Serving .* at (http://\S+)\n", re.MULTILINE)


@dataclass(frozen=True)
class Options:
    rules: CheckRules
    seconds: float
    #: Kinds, or the families before their colons. Empty for all.
    only: Collection[str] = ()
    #: The user's own requests, which are sent instead of ours.
    lines: list[Line] = field(default_factory=list)
    key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)


@dataclass
class Coverage:
    """What keeps a check from passing, and what it did not look at."""

    doubts: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)


def check(command: Sequence[str], run_dir: Path, options: Options, say: Callable[[str], None]) -> Verdict:
    """`command` serves on any port, and records in `run_dir`."""
    deadline, coverage = Deadline(options.seconds), Coverage()
    with _serving(command, run_dir / LOG, options, deadline, say) as (url, server):
        if url is None:
            return not_started(options, run_dir)
        endpoint = Endpoint(url, options.key, deadline=deadline)
        control = Endpoint(url, options.admin_key or options.key, deadline=deadline)
        infos = [process.info for process in open_run(run_dir).processes]
        subjects = [WatchedProcess(info, agent_at(info.agent or "", deadline)) for info in infos]
        rest = partial(control.call, "/flush_cache?timeout=600")
        hunt = LeakCheck([*subjects, machine()], rest, replace(options.rules, flushes=True), deadline, say)

        def kinds() -> list[RequestKind]:
            ranks = {ledger["rank"] for ledger in endpoint.get("/memory")["ledgers"]}
            elsewhere = sorted(ranks - {info.rank for info in infos})
            coverage.not_covered += [f"rank {rank}, which is on another machine" for rank in elsewhere]
            taken, refused = accepted(_requests(endpoint, control, options), options.only, rest)
            rest()  # If those very requests have brought it down, that is no refusal.
            return kinds_of(taken, refused, options, coverage)

        if reason := drive(hunt, kinds, deadline, f" Its log is {run_dir / LOG}."):
            coverage.doubts.append(reason)
            with suppress(subprocess.TimeoutExpired):  # If it is failing, so that it records why.
                server.wait(deadline.timeout(8, least=0))
    return conclude_and_record(hunt, run_dir, coverage)


def agent_at(address: str, deadline: Deadline) -> Callable[..., Any]:
    return lambda command, **arguments: ask(address, command, deadline.timeout(_AGENT_SECONDS), **arguments)


def not_started(options: Options, run_dir: Path) -> Verdict:
    doubt = f"The time limit came before the server answered. Raise --time-limit, or see {run_dir / LOG}."
    return Verdict("undecided", options.rules.horizon, [], {}, {}, [], [doubt])


def kinds_of(
    taken: dict[str, Request], refused: dict[str, str], options: Options, coverage: Coverage
) -> list[RequestKind]:
    """Returns the kinds to send. A refusal of what the user asked for is a doubt, and any other is noted."""
    said = {name: f"{name}: {reason}" for name, reason in refused.items()}
    if not taken or (refused and all(name in _ALONE or name.startswith(_NEVER_REFUSED) for name in taken)):
        raise MemwatchError("\n".join(["the server takes none of the requests:", *said.values()]))
    variants = Counter(line.kind for line in options.lines)
    unserved = [wanted for wanted in options.only if not any(is_selected(name, [wanted]) for name in taken)]
    for name, line in said.items():
        if name in variants or (unserved and is_selected(name, unserved)):
            coverage.doubts.append(f"The server refused requests that were asked for. {line}")
        else:
            coverage.not_covered.append(line)
    return [
        as_kind(name, send, 1) if name in _ALONE else as_kind(name, send, variants=variants[name])
        for name, send in taken.items()
    ]


def drive(
    hunt: LeakCheck, kinds: Callable[[], list[RequestKind]], deadline: Deadline, hint: str = ""
) -> str | None:
    """Returns what cut it short, if anything did."""
    try:
        hunt.run(kinds())
    except (OutOfTimeError, ProbeError, *FAILURES) as error:
        if deadline.has_passed:
            during = error if isinstance(error, OutOfTimeError) else "a wait for the server"
            return f"The time limit came during: {during}. Raise --time-limit, or narrow --only."
        if isinstance(error, ProbeError):
            return f"{error}. That is a failure of the check, and not of the server."
        if isinstance(error, RefusedError) and error.status < 500:
            return f"The server stopped taking a kind of request: {error}.{hint}"
        return f"The server failed: {error}.{hint}"
    return None


def conclude_and_record(hunt: LeakCheck, run_dir: Path, coverage: Coverage) -> Verdict:
    """Once no process writes any more. `memwatch report` then shows the verdict, and not its own guess."""
    infos = {}
    for path in recordings_in(run_dir):
        with suppress(MemwatchError):
            infos[path] = read_process(path, latest_only=True).info
    for subject in hunt.subjects:  # A process may have taken a title or a rank since.
        later = (
            x
            for x in infos.values()
            if subject.info and (x.pid, x.started) == (subject.info.pid, subject.info.started)
        )
        subject.info = next(later, subject.info)
    ours = verdict_of(hunt, doubts=coverage.doubts)
    for path, info in infos.items():
        found = [*info.findings, *(finding for finding in ours.findings if finding.pid == info.pid)]
        was_watched = any(
            x.info and (x.info.pid, x.info.started) == (info.pid, info.started) for x in hunt.subjects
        )
        result = "undecided" if ours.doubts or hunt.unsent or not was_watched else "pass"
        result = "leak" if any(finding.kind == "leak" for finding in found) else result
        amend(path, replace(info, findings=found, facts={**info.facts, "leak_check": result}))
    recorded = analyse(open_run(run_dir)) if recordings_in(run_dir) else []
    others = [finding for finding in recorded if finding.kind not in _NOT_REPEATED]
    return verdict_of(hunt, others, coverage.doubts, coverage.not_covered)


def precise_environment() -> dict[str, str]:
    """Switches off each thread's cache of freed blocks, which glibc and jemalloc count as in use.

    That would be noise of up to 240 KiB a thread with glibc, and more with jemalloc.
    """
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]))
    jemalloc = ",".join(filter(None, [os.environ.get("MALLOC_CONF"), "tcache:false"]))
    return {**os.environ, "GLIBC_TUNABLES": tunables, "MALLOC_CONF": jemalloc}


def _requests(endpoint: Endpoint, control: Endpoint, options: Options) -> dict[str, Request]:
    card = endpoint.get("/v1/models")["data"][0]
    if options.lines:
        return as_requests(options.lines, endpoint, card["id"])
    long_output = {"max_tokens": max(1, min(200, card["max_model_len"] - 96)), "ignore_eos": True}
    traffic = Traffic(endpoint, card["id"], long_output)
    images = traffic.images() if endpoint.get("/get_model_info")["has_image_understanding"] else {}
    # Every reading follows a flush, so that comes first: its own leak is then known for what it is.
    return {
        "flush": partial(control.call, "/flush_cache"),
        **traffic.generation() | images | traffic.unknown_routes() | traffic.memwatch_only(),
        "pause": lambda: [control.call(f"/{x}_memory_occupation") for x in ("release", "resume")],
    }


@contextmanager
def _serving(
    command: Sequence[str], log: Path, options: Options, deadline: Deadline, say: Callable[[str], None]
) -> Iterator[tuple[str | None, subprocess.Popen[bytes]]]:
    """Yields the server's URL, or None if the deadline came first."""
    env = precise_environment() | ({"MEMWATCH_API_KEY": options.key} if options.key else {})
    env["TTY_COMPATIBLE"] = "0"  # Its log is read for its address, so it has no colour, whatever is forced.
    say(f"Starting the server; its log is {log}")
    with log.open("wb") as file:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env)
    try:
        while not (found := _SERVING.search(log.read_text(errors="replace"))) and not deadline.has_passed:
            if server.poll() is not None:
                said = log.read_text(errors="replace")
                raise MemwatchError(f"the server did not start: {said.rpartition('memwatch: ')[2].strip()}")
            time.sleep(0.1)
        yield found and found[1].replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:"), server
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
