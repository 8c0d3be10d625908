"""`memwatch check`: starts a memwatch server, hunts in all its processes, and stops it."""

from __future__ import annotations

import http.client
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from memwatch.agent.channel import ask
from memwatch.errors import MemwatchError
from memwatch.findings import analyse
from memwatch.leaks.endpoint import Endpoint, RefusedError
from memwatch.leaks.hunt import Hunt, Kind, OutOfTimeError
from memwatch.leaks.subjects import Subject, machine
from memwatch.leaks.traffic import Request, Traffic, as_kind
from memwatch.leaks.verdict import Verdict, verdict_of
from memwatch.recording.runs import open_run

_AGENT_SECONDS = 300
# The hunt judges the first better, and its own requests and censuses can cause the others.
_NOT_REPEATED = ("unattributed", "imbalance", "kv_exhausted", "bounded_growth", "leak")


@dataclass(frozen=True)
class Options:
    horizon: int
    seconds: float
    #: Kinds, or the families before their colons. Empty for all.
    only: Collection[str] = ()
    key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)


def check(command: Sequence[str], run_dir: Path, options: Options, say: Callable[[str], None]) -> Verdict:
    """`command` serves on any port, and records in `run_dir`."""
    with _serving(command, run_dir / "server.log", say) as (url, server):
        endpoint, control = Endpoint(url, options.key), Endpoint(url, options.admin_key or options.key)
        subjects = [
            Subject(process.info, partial(ask, process.info.agent or "", timeout=_AGENT_SECONDS))
            for process in open_run(run_dir).processes
        ]
        here = {subject.info.rank for subject in subjects if subject.info}
        elsewhere = {ledger["rank"] for ledger in endpoint.get("/memory")["ledgers"]} - here
        kinds, not_covered = _kinds(endpoint, control, options.only)
        not_covered += [f"rank {rank}, which is on another machine" for rank in sorted(elsewhere)]
        rest = partial(control.call, "/flush_cache?timeout=600")
        hunt = Hunt([*subjects, machine()], rest, options.horizon, options.seconds, say)
        doubts = []
        try:
            hunt.run(kinds)
        except OutOfTimeError as error:
            doubts.append(f"The time limit came during: {error}. Raise --time-limit, or narrow --only.")
        except (OSError, http.client.HTTPException, RefusedError) as error:
            with suppress(subprocess.TimeoutExpired):
                server.wait(8)
            doubts.append(f"The server failed: {error}. Its log is {run_dir / 'server.log'}.")
        _record(verdict_of(hunt, doubts=doubts), subjects)
    others = [finding for finding in analyse(open_run(run_dir)) if finding.kind not in _NOT_REPEATED]
    return verdict_of(hunt, others, doubts, not_covered)


def _kinds(endpoint: Endpoint, control: Endpoint, only: Collection[str]) -> tuple[list[Kind], list[str]]:
    """Those that the server takes, and why it does not take the others."""
    card = endpoint.get("/v1/models")["data"][0]
    traffic = Traffic(endpoint, card["id"], max(1, min(200, card["max_model_len"] - 64)))
    images = traffic.images() if endpoint.get("/get_model_info")["has_image_understanding"] else {}
    # Every reading follows a flush, so that comes first: its own leak is then known for what it is.
    alone: dict[str, Request] = {
        "flush": partial(control.call, "/flush_cache"),
        "pause": lambda: [control.call(f"/{x}_memory_occupation") for x in ("release", "resume")],
    }
    requests = {"flush": alone["flush"]} | traffic.generation() | images | traffic.memwatch_only() | alone
    families = {name: name.partition(":")[0] for name in requests}
    if unknown := set(only) - families.keys() - set(families.values()):
        raise MemwatchError(f"--only {min(unknown)}: this server's kinds are {', '.join(requests)}")
    kinds, not_covered = [], []
    for name, request in requests.items():
        if only and name not in only and families[name] not in only:
            continue
        try:
            control.call("/flush_cache?timeout=600")
            request()
        except RefusedError as error:
            not_covered.append(f"{name}: {error}")
        else:
            kinds.append(as_kind(name, request, 1) if name in alone else as_kind(name, request))
    if not any(kind.name not in alone for kind in kinds) and not (only and kinds):
        raise MemwatchError("the server takes none of the requests:\n" + "\n".join(not_covered))
    return kinds, not_covered


def _record(verdict: Verdict, subjects: list[Subject]) -> None:
    """So that `memwatch report` shows the verdict, and does not judge the census's own footprint."""
    for subject in subjects:
        ours = [asdict(x) for x in verdict.findings if subject.info and x.pid == subject.info.pid]
        with suppress(OSError):
            subject.ask("verdict", result=verdict.result, findings=ours)


@contextmanager
def _serving(
    command: Sequence[str], log: Path, say: Callable[[str], None]
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    # glibc counts what each thread has cached as in use, which would be noise of up to 240 KiB a thread.
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]))
    say(f"Starting the server; its log is {log}")
    with log.open("wb") as file:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env={**os.environ, "GLIBC_TUNABLES": tunables},
        )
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
