"""The two ways to see another server's memory: through its processes, or through its `/memory`."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from memwatch.leakcheck.deadline import Deadline
from memwatch.leakcheck.endpoint import Endpoint, RefusedError
from memwatch.leakcheck.own_server import agent_at
from memwatch.leakcheck.processes import WatchedProcess, machine
from memwatch.ledger import HOST, LIBRARIES, UNATTRIBUTED
from memwatch.probes.identity import cpu_ns
from memwatch.probes.levels import RESIDENT
from memwatch.process_tree import external_recorder
from memwatch.process_tree.watcher import TreeMember, Watcher
from memwatch.recording.records import ProcessInfo

#: It is at rest once its processes have used no more than a clock tick in a moment of this length.
_MOMENT_SECONDS, _TICK_SECONDS = 0.08, 0.011
_PATIENCE_SECONDS, _BUSY_PATIENCE_SECONDS = 20, 0.4
_MOST_SUBJECTS = 256


class ProcessTreeReader:
    def __init__(self, watcher: Watcher, deadline: Deadline) -> None:
        self._watcher, self._deadline, self._patience = watcher, deadline, 5.0
        self._known: set[tuple[TreeMember, str | None]] = set()

    def newcomers(self) -> list[WatchedProcess]:
        found = [] if self._known else [machine(lambda: len(self._watcher.members()))]
        for member in self._watcher.members():
            if (
                (info := member.info)
                and (member, info.agent) not in self._known
                and len(self._known) < _MOST_SUBJECTS
            ):
                self._known.add((member, info.agent))
                if info.agent is not None:
                    found.append(WatchedProcess(info, agent_at(info.agent, self._deadline), may_end=True))
                else:
                    found.append(
                        WatchedProcess(
                            info, partial(self._from_outside, info.pid), is_open=False, may_end=True
                        )
                    )
        return found

    def doubts(self) -> list[str]:
        if any(external_recorder.listens(member.process.pid) for member in self._watcher.members()):
            return []
        return ["None of these processes listens on a port, so the server is elsewhere: in a container, say."]

    def rest(self) -> None:
        """A server that spins, or has other clients, is never seen to rest, and gets a fixed time."""
        deadline, used = time.monotonic() + self._patience, self._cpu_seconds()
        while time.monotonic() < deadline:
            time.sleep(_MOMENT_SECONDS)
            earlier, used = used, self._cpu_seconds()
            if abs(used - earlier) <= _TICK_SECONDS:
                self._patience = _PATIENCE_SECONDS
                return
        self._patience = _BUSY_PATIENCE_SECONDS

    def _cpu_seconds(self) -> float:
        seconds = 0.0
        for member in self._watcher.members(fresh=False):
            with suppress(psutil.Error):
                seconds += sum(member.process.cpu_times()[:2])
        return seconds

    def _from_outside(self, pid: int, command: str, **_: bool) -> dict[str, Any]:
        vitals = external_recorder.vitals(pid, self._watcher.gpus.table())
        return vitals | {
            "hidden_bytes": vitals["levels"][RESIDENT],
            "cpu_ns": cpu_ns(pid),
        }


class MemoryRouteReader:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._ledgers, self._given = endpoint, list[dict[str, Any]](), False

    def exists(self) -> bool:
        try:
            self.rest()
            return all(
                {"pid", "role", "rank", "device", "unattributed_bytes"} <= x.keys() for x in self._ledgers
            )
        except RefusedError as error:
            if error.status in (401, 403):
                raise
        except (LookupError, TypeError, AttributeError):
            pass
        return False

    def newcomers(self) -> list[WatchedProcess]:
        processes = {} if self._given else {(x["pid"], x["rank"]): x for x in self._ledgers}
        self._given = True
        return [
            WatchedProcess(
                ProcessInfo(pid, x["role"], rank, "", 0), partial(self._vitals, pid, rank), is_open=False
            )
            for (pid, rank), x in processes.items()
        ]

    def doubts(self) -> list[str]:
        return []

    def rest(self) -> None:
        time.sleep(2 * _MOMENT_SECONDS)
        self._ledgers = self._endpoint.get("/memory")["ledgers"]

    def _vitals(self, pid: int, rank: int | None, command: str, **_: bool) -> dict[str, Any]:
        ours = [ledger for ledger in self._ledgers if (ledger["pid"], ledger["rank"]) == (pid, rank)]
        unknown = {"descriptors, threads, lines and holders": "only its ledger was read"}
        if not ours or any(ledger["unattributed_bytes"] is None for ledger in ours):
            raise RefusedError("/memory", 200, f"it has no figures for pid {pid}")
        room = [x["budget_bytes"] - x["total_bytes"] for x in ours if x.get("budget_bytes")]
        levels = {UNATTRIBUTED: sum(ledger["unattributed_bytes"] for ledger in ours)}
        # Memory that was charged at start-up, or to no owner, may since have been freed and used again.
        hidden = sum(
            size
            for ledger in ours
            for owner, size in [
                *ledger.get("owners", {}).items(),
                (UNATTRIBUTED, ledger["unattributed_bytes"]),
            ]
            if ledger["device"] == HOST
            and owner.startswith(("baseline/", UNATTRIBUTED))
            and owner != LIBRARIES
        )
        vitals = {"levels": levels, "unknown": unknown, "room": {HOST: min(room)} if room else {}}
        return vitals | {"hidden_bytes": max(0, hidden)}
