"""Follows a tree of processes, and sees to it that each has a recording."""

from __future__ import annotations

import http.client
import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from memwatch.agent import names
from memwatch.agent.channel import ask
from memwatch.agent.recorder import SAMPLE_SECONDS
from memwatch.errors import MemwatchError
from memwatch.probes import identity
from memwatch.probes.machine import Machine
from memwatch.recording.folders import recordings_in
from memwatch.recording.reader import read_process
from memwatch.recording.records import ProcessInfo
from memwatch.tree.endings import Endings
from memwatch.tree.engine_metrics import scrape
from memwatch.tree.outside import Gpus, Outside

#: It looks for processes this often, unless that would take more than this share of the time.
_LOOK_SECONDS, _LOOK_SHARE = 0.1, 0.004
#: How long a Python process has to start its agent.
_AGENT_SECONDS = 2
_SCRAPE_SECONDS = 1
_log = logging.getLogger("memwatch")


@dataclass(eq=False)
class Member:
    process: psutil.Process
    seen: float
    #: These come with its recording, by its agent or from outside.
    info: ProcessInfo | None = None
    path: Path | None = None
    outside: Outside | None = None
    told: dict[str, int] | None = None

    def is_alive(self) -> bool:
        try:
            return self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class Watcher:
    def __init__(
        self, run_dir: Path, pid: int, metrics_url: str | None = None, *, started: bool = False
    ) -> None:
        """If we `started` it, its Python processes have agents, and its orphans become our children."""
        self._run_dir, self._root, self._started, self._metrics_url = run_dir, pid, started, metrics_url
        #: By PID, for whoever collects a process to fill in.
        self.statuses: dict[int, int] = {}
        #: Whether it is we who are ending them, so that no ending is a crash.
        self.stopping = False
        #: Whether the command has been told to stop. It may then kill its own children, as vLLM does.
        self.asked_to_stop = False
        #: vLLM's cores stand for ranks only until a worker is seen.
        self._has_workers = False
        self.gpus, self._endings = Gpus(), Endings()
        self._members: dict[int, Member] = {}
        self._files: set[Path] = set()
        self._counters: dict[str, int] = {}
        self._scrape_error: str | None = None
        self._machine, self._sampled = Machine(), 0.0
        self._oom_kills = self._machine.oom_kills() or 0
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=self._watch, daemon=True)]
        self._threads += [threading.Thread(target=self._scrape, daemon=True)] if metrics_url else []
        self._members[pid] = Member(require_process(pid), time.monotonic())

    def members(self, *, fresh: bool = True) -> list[Member]:
        if fresh:
            self._look()
        with self._lock:
            return [member for member in self._members.values() if member.is_alive()]

    def __enter__(self) -> Watcher:
        self._look()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._threads[0].join()
        status = 0 if self.stopping else self.statuses.get(self._root)
        self._look()
        for member in (member for member in self._members.values() if member.outside is not None):
            self._close(member, 0, for_memory=False)
        self._endings.command_ended(status)
        if self._endings.dropped:
            _log.warning("memwatch left out %d small processes that had ended", self._endings.dropped)
        if self._metrics_url and not self._counters:
            _log.warning("memwatch read no counts from --metrics-url: %s", self._scrape_error or "no answer")

    def _watch(self) -> None:
        took = 0.0
        while not self._stop.wait(min(SAMPLE_SECONDS, max(_LOOK_SECONDS, took / _LOOK_SHARE))):
            started = time.thread_time()
            self._look()
            took = time.thread_time() - started

    def _look(self) -> None:
        with self._lock:
            try:
                self._discover()
                self._take_up_agents()
                self._bury()
                for member in self._members.values():
                    with suppress(psutil.Error):
                        self._cover(member)
                if time.monotonic() - self._sampled >= SAMPLE_SECONDS - _LOOK_SECONDS:
                    self._sampled = time.monotonic()
                    self._name()
                    self._sample(list(self._members.values()))
            except OSError as error:
                if not self._stop.is_set():
                    _log.warning("memwatch has stopped recording: %s", error)
                self._stop.set()

    def _discover(self) -> None:
        """Without agents an orphan stays a member, and its children become members."""
        tops = [psutil.Process()] if self._started else [x.process for x in self._members.values()]
        covered = set() if self._started else {os.getpid()}
        for top in tops:
            with suppress(psutil.Error):
                for child in () if top.pid in covered else top.children(recursive=True):
                    covered.add(child.pid)
                    if child.pid != os.getpid() and (member := Member(child, time.monotonic())).is_alive():
                        self._members.setdefault(child.pid, member)

    def _take_up_agents(self) -> None:
        files, found = set(recordings_in(self._run_dir) if self._started else ()), []
        for path in files - self._files:
            with suppress(MemwatchError):  # It is not written yet.
                found.append((read_process(path, latest_only=True).info, path))
                self._files.add(path)
        self._files &= files
        found.sort(key=lambda each: each[0].started)
        latest = {(info.pid, info.start_ticks): path for info, path in found}
        for info, path in (each for each in found if each[0].watched == "agent"):
            member = self._members.get(info.pid)
            if member is None and identity.start_ticks(info.pid) == info.start_ticks:
                with suppress(psutil.Error):
                    member = self._members[info.pid] = Member(psutil.Process(info.pid), time.monotonic())
            if latest[info.pid, info.start_ticks] != path:
                self._endings.replaced(path)
            elif member is None:
                self._endings.gone(path, self.statuses.get(info.pid), for_memory=False)
            else:
                self._replace(member)
                member.info, member.path = info, path

    def _bury(self) -> None:
        gone = [
            member
            for member in self._members.values()
            if not member.is_alive() and self._is_collected(member)
        ]
        kills = (self._machine.oom_kills() or 0) - self._oom_kills if gone else 0
        # The kernel chooses the largest.
        for member in sorted(gone, key=lambda member: -_last_size(member) if kills else 0):
            pid = member.process.pid
            status = self.statuses.get(pid) if pid == self._root else self.statuses.pop(pid, None)
            is_orderly = self.stopping or (self.asked_to_stop and pid != self._root and kills <= 0)
            kills -= self._close(member, 0 if is_orderly else status, for_memory=kills > 0)
            del self._members[pid]
        self._oom_kills = self._machine.oom_kills() or 0

    def _is_collected(self, member: Member) -> bool:
        """Our own child's status is about to be known."""
        try:
            return member.process.pid in self.statuses or member.process.ppid() != os.getpid()
        except psutil.Error:
            return True

    def _cover(self, member: Member) -> None:
        """From outside, if it has no agent or has become a program that cannot have one."""
        if member.outside is not None:
            return
        process = member.process
        can_have_one = self._started and "python" in os.path.basename(_program(process))
        if can_have_one and (member.info is not None or time.monotonic() - member.seen < _AGENT_SECONDS):
            return
        if member.info is not None and _answers(member.info):  # Python is embedded in it.
            return
        self._replace(member)
        rank = _rank_of(process)
        info = identity.describe(process.pid, "other" if rank is None else "worker", rank)
        member.outside = Outside(self._run_dir, replace(info, title=names.title_of(process.cmdline())))
        member.info, member.path = member.outside.info, member.outside.path
        self._sample([member])

    def _name(self) -> None:
        """An engine's processes change their titles as they start."""
        titles = {}
        for pid, member in self._members.items():
            with suppress(psutil.Error):
                titles[pid] = names.title_of(member.process.cmdline())
        self._has_workers |= any(map(names.is_a_worker_s, titles.values()))
        ranks = names.ranks_by_title(titles)
        for pid, title in titles.items():
            member = self._members[pid]
            if (
                member.info is not None
                and (member.outside or names.is_an_engine_s(title))
                and member.is_alive()
            ):
                said: dict[str, Any] = {"title": title} | (
                    {"role": "worker", "rank": ranks[pid]} if pid in ranks else {}
                )
                if self._has_workers and title.startswith(names.CORE):
                    said |= {"role": "other", "rank": None}
                if any(getattr(member.info, name) != value for name, value in said.items()):
                    self._tell(member, said)

    def _sample(self, members: list[Member]) -> None:
        gpus = self.gpus.table() if any(member.outside for member in members) else {}
        for member in members:
            counters = self._counters
            if member.process.pid == self._root and "served" in counters:
                counters = counters | {"requests": counters["served"]}
            if member.outside is not None:
                member.outside.sample(gpus, counters)
            elif member.info is not None and counters and counters != member.told:
                self._tell(member, {}, counters)

    def _tell(self, member: Member, said: dict[str, Any], counters: dict[str, int] | None = None) -> None:
        """An agent that is busy is told the next time."""
        with suppress(OSError):
            if member.info is not None:
                if member.outside is None:
                    ask(member.info.agent or "", "tell", _LOOK_SECONDS, counters=counters, **said)
                member.info, member.told = replace(member.info, **said), counters or member.told
                if member.outside is not None:
                    member.outside.info = member.info

    def _replace(self, member: Member) -> None:
        if member.outside is not None:
            member.outside.close()
        if member.path is not None:
            self._endings.replaced(member.path)
        member.info = member.path = member.outside = member.told = None

    def _close(self, member: Member, status: int | None, *, for_memory: bool) -> bool:
        if member.outside is not None:
            member.outside.close()
        return member.path is not None and self._endings.gone(member.path, status, for_memory=for_memory)

    def _scrape(self) -> None:
        while self._metrics_url and not self._stop.wait(_SCRAPE_SECONDS):
            try:
                self._counters = scrape(self._metrics_url, 5)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._scrape_error = str(error)


def require_process(pid: int) -> psutil.Process:
    try:
        return psutil.Process(pid)
    except (psutil.Error, OverflowError) as error:
        raise MemwatchError(f"there is no process {pid}") from error


def _program(process: psutil.Process) -> str:
    """Not psutil's, which remembers the first. For one that has gone or is not ours to see, Python."""
    try:
        return os.readlink(f"/proc/{process.pid}/exe")
    except OSError:
        return "python"


def _answers(info: ProcessInfo) -> bool:
    try:
        ask(info.agent or "", "tell", _LOOK_SECONDS)
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)
    return True


def _rank_of(process: psutil.Process) -> int | None:
    """None if it has only inherited its parent's."""
    try:
        rank, parent = names.rank_in(process.environ()), process.parent()
        return None if parent is not None and names.rank_in(parent.environ()) == rank else rank
    except psutil.AccessDenied:
        return None


def _last_size(member: Member) -> int:
    with suppress(MemwatchError):
        if member.path is not None:
            return max(
                (x.ledger.total_bytes or 0 for x in read_process(member.path, latest_only=True).samples),
                default=0,
            )
    return 0
