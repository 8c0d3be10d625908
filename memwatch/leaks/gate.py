"""`memwatch check`: starts a memwatch server, hunts in all its processes, and stops it."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from memwatch.agent.channel import ask
from memwatch.errors import MemwatchError
from memwatch.findings import analyse
from memwatch.leaks.endpoint import FAILURES, Endpoint
from memwatch.leaks.hunt import Hunt, Kind, OutOfTimeError
from memwatch.leaks.own_requests import Line, as_requests
from memwatch.leaks.subjects import Subject, machine
from memwatch.leaks.traffic import Request, Traffic, accepted, as_kind
from memwatch.leaks.verdict import Verdict, verdict_of
from memwatch.recording.folders import recordings_in
from memwatch.recording.reader import read_process
from memwatch.recording.runs import open_run
from memwatch.recording.writer import amend

AGENT_SECONDS, LOG = 300, "server.log"
#: The kinds that are sent one at a time, and those that say nothing of whether the server generates.
_ALONE, _NEVER_REFUSED = ("flush", "pause"), ("rejected", "hang-up", "monitoring")
# The hunt judges the first better, and its own requests and censuses can cause the others.
_NOT_REPEATED = ("unattributed", "imbalance", "kv_exhausted", "bounded_growth", "growth", "leak")


@dataclass(frozen=True)
class Options:
    horizon: int
    seconds: float
    #: Kinds, or the families before their colons. Empty for all.
    only: Collection[str] = ()
    #: The user's own requests, which are sent instead of ours.
    lines: list[Line] = field(default_factory=list)
    key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)


def check(command: Sequence[str], run_dir: Path, options: Options, say: Callable[[str], None]) -> Verdict:
    """`command` serves on any port, and records in `run_dir`."""
    with _serving(command, run_dir / LOG, options, say) as (url, server):
        endpoint, control = Endpoint(url, options.key), Endpoint(url, options.admin_key or options.key)
        subjects = [
            Subject(process.info, partial(ask, process.info.agent or "", timeout=AGENT_SECONDS))
            for process in open_run(run_dir).processes
        ]
        here = {subject.info.rank for subject in subjects if subject.info}
        elsewhere = {ledger["rank"] for ledger in endpoint.get("/memory")["ledgers"]} - here
        rest = partial(control.call, "/flush_cache?timeout=600")
        hunt, not_covered = Hunt([*subjects, machine()], rest, options.horizon, options.seconds, say), []

        def kinds() -> list[Kind]:
            taken, refused = accepted(_requests(endpoint, control, options), options.only, rest)
            rest()  # If those very requests have brought it down, that is no refusal.
            not_covered.extend(refused)
            return kinds_of(taken, refused)

        if doubts := drive(hunt, kinds, f" Its log is {run_dir / LOG}."):
            with suppress(subprocess.TimeoutExpired):  # If it is failing, so that it records why.
                server.wait(0 if "--time-limit" in doubts[0] else 8)
    not_covered += [f"rank {rank}, which is on another machine" for rank in sorted(elsewhere)]
    return conclude_and_record(hunt, run_dir, doubts, not_covered)


def kinds_of(taken: dict[str, Request], refused: list[str]) -> list[Kind]:
    if not taken or (refused and all(name in _ALONE or name.startswith(_NEVER_REFUSED) for name in taken)):
        raise MemwatchError("\n".join(["the server takes none of the requests:", *refused]))
    return [as_kind(name, send, 1) if name in _ALONE else as_kind(name, send) for name, send in taken.items()]


def drive(hunt: Hunt, kinds: Callable[[], list[Kind]], hint: str = "") -> list[str]:
    """Returns what cut it short, if anything did."""
    try:
        hunt.run(kinds())
    except OutOfTimeError as error:
        return [f"The time limit came during: {error}. Raise --time-limit, or narrow --only."]
    except FAILURES as error:
        return [f"The server failed: {error}.{hint}"]
    return []


def conclude_and_record(hunt: Hunt, run_dir: Path, doubts: list[str], not_covered: list[str]) -> Verdict:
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
    ours = verdict_of(hunt, doubts=doubts)
    for path, info in infos.items():
        found = [*info.findings, *(finding for finding in ours.findings if finding.pid == info.pid)]
        amend(path, replace(info, findings=found, facts={**info.facts, "leak_check": ours.result}))
    recorded = analyse(open_run(run_dir)) if recordings_in(run_dir) else []
    return verdict_of(hunt, [x for x in recorded if x.kind not in _NOT_REPEATED], doubts, not_covered)


def precise_environment() -> dict[str, str]:
    """glibc counts what each thread has cached as in use, which would be noise of up to 240 KiB a thread."""
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]))
    return {**os.environ, "GLIBC_TUNABLES": tunables}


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
        **traffic.generation() | images | traffic.memwatch_only(),
        "pause": lambda: [control.call(f"/{x}_memory_occupation") for x in ("release", "resume")],
    }


@contextmanager
def _serving(
    command: Sequence[str], log: Path, options: Options, say: Callable[[str], None]
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    env = precise_environment() | ({"MEMWATCH_API_KEY": options.key} if options.key else {})
    say(f"Starting the server; its log is {log}")
    with log.open("wb") as file:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env)
    try:
        while not (
            found := re.search(
                r"^Serving .* at (http://\S+)\n", log.read_text(errors="replace"), re.MULTILINE
            )
        ):
            if server.poll() is not None:
                said = log.read_text(errors="replace")
                raise MemwatchError(f"the server did not start: {said.rpartition('memwatch: ')[2].strip()}")
            time.sleep(0.1)
        yield found[1].replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:"), server
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
