"""Ends requests that have stopped making progress, and says why."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from memwatch import Recorder
from memwatch.recording.records import Finding
from memwatch.units import format_seconds
from memwatch_runtime.cluster.connections import WorkerConnections
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.request_table import RequestTable
from memwatch_runtime.ipc.messages import AskStatus, Status
from memwatch_runtime.ipc.node_messages import RankReport
from memwatch_runtime.settings import Topology

#: The longest time between two checks.
_CHECK_SECONDS = 1.0
_LOST_REPLY = "a lost reply"
#: The option to raise, for each kind of memory that a request can wait for.
_MEMORY_OPTIONS = {"pages": "--max-total-tokens", "the vision cache": "--vision-cache-mib"}


@dataclass(frozen=True)
class _Stall:
    """Requests of one leader that have stopped for the same reason, although the leader is alive."""

    leader: int
    waits_for: str
    request_ids: list[int]


class Watchdog:
    """Finds stalled requests, which it fails, and wedged ranks, which stop the server.

    It asks a leader for its status when one of its requests has had no token for `timeout` seconds, or when
    the leader has been quiet for a quarter of that. A leader answers between steps. If it does not answer,
    the watchdog asks the agents of the replica's ranks whether any is still moving from layer to layer.
    """

    def __init__(
        self,
        connections: WorkerConnections,
        topology: Topology,
        requests: RequestTable,
        inspect: Callable[[], list[RankReport]],
        recorder: Recorder,
        timeout: float,
        log: Callable[[str], None],
    ) -> None:
        self._connections, self._tp_size, self._requests = connections, topology.tp_size, requests
        self._inspect, self._recorder, self._timeout, self._log = inspect, recorder, timeout, log
        #: For each leader, when its replica last gave a sign of life.
        self._alive_at = dict.fromkeys(topology.leaders, time.monotonic())
        #: For each leader that has yet to give its status, when it was asked.
        self._asked_at: dict[int, float] = {}
        self._stalls: asyncio.Queue[_Stall] = asyncio.Queue()

    async def until_wedged(self) -> str:
        """Runs until a rank is stuck, and returns the finding's message."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_CHECK_SECONDS, self._timeout / 4)):
                    stall = await self._stalls.get()
                await self._fail_stalled(stall)
            if (message := await self._check()) is not None:
                return message

    def heard_from(self, rank: int) -> None:
        if rank in self._alive_at:
            self._alive_at[rank] = time.monotonic()

    def take_status(self, leader: int, status: Status) -> None:
        """Uses a leader's answer to tell its overdue requests that have stalled from those that are slow."""
        asked_at, stalled = self._asked_at.pop(leader), dict[str, list[int]]()
        for request_id, request in self._requests.at_workers.items():
            # Overdue is measured at the question, since a request that was sent later is not in the answer.
            if request.leader == leader and asked_at - request.progress_at > self._timeout:
                waiting = status.requests.get(request_id)
                if waiting is not None and waiting.seconds < self._timeout:
                    request.note_progress(seconds_ago=waiting.seconds)
                else:
                    request.note_progress()  # This keeps it from being reported twice.
                    stalled.setdefault(waiting.waits_for if waiting else _LOST_REPLY, []).append(request_id)
        for waits_for, request_ids in stalled.items():
            self._stalls.put_nowait(_Stall(leader, waits_for, request_ids))

    def report_lost_token(self, leader: int, request_id: int) -> None:
        """Fails a request that is missing a token, without waiting for the timeout."""
        self._stalls.put_nowait(_Stall(leader, _LOST_REPLY, [request_id]))

    async def _check(self) -> str | None:
        """Asks quiet leaders for their status. Returns the finding's message if a replica is wedged."""
        now, timeout = time.monotonic(), self._timeout
        overdue = {r.leader for r in self._requests.at_workers.values() if now - r.progress_at > timeout}
        for leader, alive_at in self._alive_at.items():
            # A leader with no overdue request is asked too, since clients often give up before the timeout.
            if leader not in self._asked_at and (leader in overdue or now - alive_at > timeout / 4):
                self._asked_at[leader] = now
                self._connections.send(leader, AskStatus())
        if unanswered := [leader for leader, at in self._asked_at.items() if now - at > timeout / 4]:
            reports = await asyncio.to_thread(self._inspect)
            for leader in unanswered:
                replica = reports[leader : leader + self._tp_size]
                if leader in self._asked_at and self._still_seconds(leader, replica) > timeout:
                    return self._report_wedged(replica)
        return None

    def _still_seconds(self, leader: int, replica: list[RankReport]) -> float:
        """Returns the time since any rank of the replica gave a sign of life.

        The latest sign is remembered, so that one missed answer from an agent does not count as a wedge.
        """
        now = time.monotonic()
        moved_at = (now - report.activity["still_seconds"] for report in replica if report.activity)
        self._alive_at[leader] = max([self._alive_at[leader], *moved_at])
        return now - self._alive_at[leader]

    async def _fail_stalled(self, stall: _Stall) -> None:
        report = (await asyncio.to_thread(self._inspect))[stall.leader]
        count = "A request" if len(stall.request_ids) == 1 else f"{len(stall.request_ids)} requests"
        why = "the rank itself is alive"
        if stall.waits_for == _LOST_REPLY:
            why = "a message between it and the front end never arrived"
        memory, remedy = "Memory is not the reason.", "Retry the request, and report this run."
        if stall.waits_for in _MEMORY_OPTIONS:
            memory, remedy = "Memory is the reason.", f"Raise {_MEMORY_OPTIONS[stall.waits_for]}."
        message = f"{count} on rank {stall.leader} stopped, waiting for {stall.waits_for}: {why}. {memory}"
        self._record(report, stall.waits_for, message, remedy)
        for request_id in stall.request_ids:
            self._requests.fail(request_id, ApiError(503, message, code="stall"))

    def _report_wedged(self, replica: list[RankReport]) -> str:
        """Records a finding about the rank that is stuck, and returns its message."""
        # The stuck rank is the silent one, or else the one that has entered the fewest collectives. The
        # stacks do not tell: NCCL returns at once, and the other ranks then wait for their GPUs further on.
        stuck = min(replica, key=_collectives_entered)
        waiting = [x.rank for x in replica if _collectives_entered(x) > _collectives_entered(stuck)]
        if stuck.activity is not None:
            doing = stuck.activity["doing"]
            state = f"has not moved in {doing} for {format_seconds(stuck.activity['still_seconds'])}"
        else:
            doing, phases = "a silent rank", stuck.process.phases if stuck.process else []
            last = (
                f"its last recorded phase was {phases[-1].name}" if phases else "no phase of it is on record"
            )
            state = f"gives no stack, because {stuck.silence}; {last}"
        others = f" Rank {', '.join(map(str, waiting))} waits for it in a collective." if waiting else ""
        message = (
            f"Requests stopped, waiting for {stuck.name}, which {state}.{others} "
            "Memory is not the reason: they wait for no pages."
        )
        remedy = "The server exits, to be restarted. If the work was only slow, raise --watchdog-timeout."
        self._record(stuck, "a rank in a collective" if waiting else doing, message, remedy)
        return message

    def _record(self, report: RankReport, trigger: str, message: str, remedy: str) -> None:
        stack = report.activity["stack"] if report.activity else []
        self._recorder.report(
            Finding("stall", report.pid, report.rank, message, remedy, trigger=trigger, stack=stack)
        )
        self._recorder.event("stall", trigger)
        self._log("\n  ".join([f"stall: {message}", *stack]))


def _collectives_entered(report: RankReport) -> int:
    """Returns how many collectives a rank has entered, or -1 if it is silent."""
    return int(report.activity["collectives"]) if report.activity else -1
