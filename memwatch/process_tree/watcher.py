"""Follows a tree of processes, and writes a recording of each."""

from __future__ import annotations

import http.client
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from memwatch.agent.recorder import SAMPLE_SECONDS
from memwatch.errors import MemwatchError
from memwatch.ledger import HOST
from memwatch.probes import identity, process_names
from memwatch.probes.machine import Machine
from memwatch.process_tree import registration
from memwatch.process_tree.agent_link import AgentLink
from memwatch.process_tree.engine_metrics import scrape
from memwatch.process_tree.exit_recorder import ExitRecorder
from memwatch.process_tree.external_recorder import ExternalRecorder, Gpus
from memwatch.process_tree.member import TreeMember, begin_recording, end_recording, has_crashed, is_alive
from memwatch.recording.live import describe_process

__all__ = ["TreeMember", "Watcher", "require_process"]

#: It looks for processes this often, unless that would take more than this share of the time.
_LOOK_SECONDS, _LOOK_SHARE = 0.1, 0.004
#: How long a Python process has to hand over its mailbox.
_ARRIVAL_SECONDS = 1
_SCRAPE_SECONDS = 1
_log = logging.getLogger("memwatch")


class Watcher:
    def __init__(
        self,
        run_dir: Path,
        pid: int,
        metrics_url: str | None = None,
        *,
        started: bool = False,
        ignored: int | None = None,
    ) -> None:
        """If `launch` has `started` it, its Python processes get agents, and its orphans become our children.

        `ignored` is a child of ours that is no part of the tree.
        """
        self._run_dir, self._root, self._metrics_url, self._ignored = run_dir, pid, metrics_url, ignored
        self._lobby = registration.unclaimed.pop(run_dir) if started else None
        self._is_ancestor = started
        #: By PID, for whoever collects a process to fill in.
        self.statuses: dict[int, int] = {}
        #: Whether it is we who are ending them, so that no ending is a crash.
        self.stopping = False
        #: Whether the command has been told to stop. It may then kill its own children, as vLLM does.
        self.asked_to_stop = False
        #: vLLM's cores stand for ranks only until a worker is seen.
        self._has_workers = False
        self.gpus, self._endings = Gpus(), ExitRecorder()
        self._members = {pid: TreeMember(require_process(pid))}
        #: The latest arrivals. One may have ended by the time that its child's is taken up.
        self._recent: deque[AgentLink] = deque(maxlen=256)
        self._counters: dict[str, int] = {}
        self._scrape_error: str | None = None
        self._machine, self._sampled = Machine(), 0.0
        self._oom_kills = self._machine.oom_kills() or 0
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._has_failed = False

    def members(self, *, fresh: bool = True) -> list[TreeMember]:
        if fresh:
            self._look()
        with self._lock:
            return [member for member in self._members.values() if member.is_alive()]

    def has_agents(self) -> bool:
        return any(member.link is not None for member in self.members())

    def __enter__(self) -> Watcher:
        try:
            self.resume()
        except BaseException:  # After Ctrl-C, a recording that was left open would read as a crash.
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def resume(self, *, is_ancestor: bool = True) -> None:
        """Starts the threads. A fork of the process that started the command is not its ancestor."""
        self._is_ancestor &= is_ancestor
        self._stop = threading.Event()
        with _uninterrupted():
            for member in self._members.values():
                if member.link is not None and member.recording is not None:
                    member.link.resume(member.recording)
            if self._lobby is not None:
                self._lobby.resume()
            self._look()
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()
            if self._metrics_url:
                threading.Thread(target=self._scrape, args=[self._stop], daemon=True).start()

    def suspend(self) -> None:
        """Ends the threads and closes the files, so that this process can fork."""
        self._stop_looking()
        self._endings.command_ended(0 if self.stopping else self.statuses.get(self._root))
        for member in self._members.values():
            if member.link is not None:
                member.link.suspend()
            if member.recording is not None:
                member.recording.close()

    def hand_to(self, successor: int) -> None:
        """After `suspend` and a fork, tells the agents which process watches them now."""
        for member in self._members.values():
            if member.link is not None:
                member.link.hand_to(successor)

    def close(self) -> None:
        with _uninterrupted():
            self.suspend()
            for member in self._members.values():
                if member.recording is not None:
                    with suppress(OSError):
                        member.recording.update(ended=time.time(), detached=member.is_alive())
                member.release()
                member.exit.close()
            self._members.clear()
            if self._lobby is not None:
                self._lobby.close()
                self._lobby = None
        if self._endings.dropped:
            _log.warning("memwatch left out %d small processes that had ended", self._endings.dropped)
        if self._metrics_url and not self._counters:
            _log.warning("memwatch read no counts from --metrics-url: %s", self._scrape_error or "no answer")

    def _stop_looking(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join()
        if self._lobby is not None:
            self._lobby.suspend()
        self._look()

    def _watch(self) -> None:
        due = 0.0
        while not self._stop.wait(_LOOK_SECONDS):
            if time.monotonic() >= due or (self._lobby is not None and self._lobby.arrivals):
                began, used = time.monotonic(), time.thread_time()
                self._look()
                pause = min(SAMPLE_SECONDS, (time.thread_time() - used) / _LOOK_SHARE)
                due = began + pause - _LOOK_SECONDS / 2

    def _look(self) -> None:
        with _uninterrupted(), self._lock:
            self._discover()
            # Those that have gone are listed first, so that the arrival of each is taken up before its end.
            gone = [x for x in self._members.values() if not x.is_alive() and self._is_collected(x)]
            self._take_up_arrivals()
            self._bury(gone)
            with self._writing():
                for member in self._members.values():
                    with suppress(psutil.Error):
                        self._cover(member)
                if time.monotonic() - self._sampled >= SAMPLE_SECONDS - _LOOK_SECONDS:
                    self._sampled = time.monotonic()
                    self._name()
                    self._sample(list(self._members.values()))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A disk that fails costs the recording, and never the program."""
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                _log.warning("memwatch has stopped recording: %s", error)
            self._has_failed = True

    def _discover(self) -> None:
        """Unless we are its ancestor, an orphan stays a member, and its children become members."""
        tops = [psutil.Process()] if self._is_ancestor else [x.process for x in self._members.values()]
        covered = set() if self._is_ancestor else {os.getpid()}
        for top in tops:
            with suppress(psutil.Error):
                for child in () if top.pid in covered else top.children(recursive=True):
                    covered.add(child.pid)
                    is_known = child.pid in self._members or child.pid in (os.getpid(), self._ignored)
                    if not is_known and is_alive(child):
                        self._members[child.pid] = TreeMember(child)

    def _take_up_arrivals(self) -> None:
        if self._lobby is None:
            return
        self._lobby.admit()
        links = [self._lobby.arrivals.popleft() for _ in range(len(self._lobby.arrivals))]
        latest = {link.pid: link for link in links}
        for link in links:
            self._recent.append(link)
            if link.pid not in self._members:
                with suppress(psutil.Error):
                    if is_alive(process := psutil.Process(link.pid)):
                        self._members[link.pid] = TreeMember(process)
            member = self._members.get(link.pid)
            with self._writing():
                if latest[link.pid] is link and member is not None:
                    self._replace(member)
                    member.recording = begin_recording(self._run_dir, link, self._own_rank(link))
                    member.link = link
                    link.resume(member.recording)
                elif latest[link.pid] is link:
                    self._record_brief_life(link)
            if member is None or member.link is not link:
                link.close()

    def _record_brief_life(self, link: AgentLink) -> None:
        """For a process that came and went between two looks. Of a bare fork, nothing is known by then."""
        is_ours = link.pid in self.statuses
        status = self.statuses.pop(link.pid) if is_ours else link.exit.status()
        if link.origin != "fork" or link.note is not None or has_crashed(status):
            recording = begin_recording(self._run_dir, link, self._own_rank(link))
            status = 0 if self.stopping or self.asked_to_stop else status
            end_recording(self._endings, recording, link, status, is_ours=is_ours, for_memory=False)

    def _own_rank(self, link: AgentLink) -> int | None:
        """None if it has only inherited the rank of the nearest Python process above it."""
        if link.first_rank is None:
            return None
        above = [link.parent]
        with suppress(psutil.Error):
            above += [process.pid for process in psutil.Process(link.parent).parents()]
        links = {
            x.pid: x for x in (*self._recent, *(x.link for x in self._members.values())) if x is not None
        }
        nearest = next((links[pid] for pid in above if pid in links), None)
        is_inherited = nearest is not None and link.first_rank in (nearest.first_rank, nearest.rank)
        return None if is_inherited else link.first_rank

    def _bury(self, gone: list[TreeMember]) -> None:
        kills = (self._machine.oom_kills() or 0) - self._oom_kills if gone else 0
        # The kernel chooses the largest.
        for member in sorted(gone, key=lambda x: -((x.recording and x.recording.ledger.total_bytes) or 0)):
            pid = member.process.pid
            is_ours = pid in self.statuses
            status = self.statuses[pid] if is_ours else member.exit.status()
            if self.stopping or (self.asked_to_stop and pid != self._root and kills <= 0):
                status = 0
            if member.link is not None:
                member.link.suspend()
            if member.recording is not None:
                with self._writing():
                    kills -= end_recording(
                        self._endings,
                        member.recording,
                        member.link,
                        status,
                        is_ours=is_ours,
                        for_memory=kills > 0,
                    )
            member.release()
            member.exit.close()
            del self._members[pid]
            if pid != self._root:
                self.statuses.pop(pid, None)
        if gone or all(member.is_alive() for member in self._members.values()):
            self._oom_kills = self._machine.oom_kills() or 0

    def _is_collected(self, member: TreeMember) -> bool:
        """Our own child's status is about to be known."""
        try:
            is_last_look = self._stop.is_set()
            return is_last_look or member.process.pid in self.statuses or member.process.ppid() != os.getpid()
        except psutil.Error:
            return True

    def _cover(self, member: TreeMember) -> None:
        """From outside, if it has no agent or has become a program that cannot have one."""
        if member.link is not None and member.link.has_been_replaced():
            self._replace(member)
            member.seen = time.monotonic()
        if member.recording and member.link and member.link.has_outlived_its_agent():
            member.recording.lose_agent("its agent had ended")
        if member.recording is not None or not member.is_alive():
            return
        process = member.process
        can_have_one = self._lobby is not None and "python" in os.path.basename(_program(process))
        if can_have_one and time.monotonic() - member.seen < _ARRIVAL_SECONDS:
            return
        rank = _rank_of(process)
        info = describe_process(process.pid, "other" if rank is None else "worker", rank)
        member.recording = ExternalRecorder(
            self._run_dir, replace(info, title=process_names.title_of(process.cmdline()))
        )
        self._sample([member])

    def _name(self) -> None:
        """An engine's processes change their titles as they start, and a program may set its own rank."""
        titles = {}
        for pid, member in self._members.items():
            with suppress(psutil.Error):
                titles[pid] = process_names.title_of(member.process.cmdline())
        self._has_workers |= any(map(process_names.is_a_worker_s, titles.values()))
        ranks = process_names.ranks_by_title(titles)
        for pid, title in titles.items():
            link, recording = self._members[pid].link, self._members[pid].recording
            if recording is None or not self._members[pid].is_alive():
                continue
            said: dict[str, Any] = (
                {"title": title} if link is None or process_names.is_an_engine_s(title) else {}
            )
            if self._has_workers and title.startswith(process_names.CORE):
                said |= {"role": "other", "rank": None}
            elif pid in ranks:
                said |= {"role": "worker", "rank": ranks[pid]}
            elif (
                link is not None and recording.info.rank is None and link.rank not in (None, link.first_rank)
            ):
                said |= {"role": "worker", "rank": link.rank}
            if any(getattr(recording.info, name) != value for name, value in said.items()):
                recording.update(**said)

    def _sample(self, members: list[TreeMember]) -> None:
        gpus = self.gpus.table() if any(x.recording and not x.recording.has_agent for x in members) else {}
        room = {}
        with suppress(OSError, LookupError, ValueError):  # It tells how long a growing process has left.
            room[f"available_bytes/{HOST}"] = self._machine.available().size
        for member in members:
            counters = self._counters | room
            if member.process.pid == self._root and "served" in counters:
                counters = counters | {"requests": counters["served"]}
            if member.link is not None:
                member.link.counters = counters
            if member.recording is not None:
                with suppress(OSError):
                    counters = counters | {"cpu_ns": identity.cpu_ns(member.process.pid)}
                member.recording.sample(gpus, counters)
                if member.link is not None and member.link.is_late():
                    member.recording.sample_in_the_agent_s_place(counters)

    def _replace(self, member: TreeMember) -> None:
        recording = member.recording
        member.release()
        if recording is not None:
            self._endings.replaced(recording.path)

    def _scrape(self, stop: threading.Event) -> None:
        while self._metrics_url and not stop.wait(_SCRAPE_SECONDS):
            try:
                self._counters = scrape(self._metrics_url, 5)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._scrape_error = str(error)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back a request to stop until the block has ended. Threads that start in it never get one."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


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


def _rank_of(process: psutil.Process) -> int | None:
    """None if it has only inherited its parent's."""
    try:
        rank, parent = process_names.rank_in(process.environ()), process.parent()
        return None if parent is not None and process_names.rank_in(parent.environ()) == rank else rank
    except psutil.AccessDenied:
        return None
