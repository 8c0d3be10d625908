"""Ends requests that have stopped making progress, and says why."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from memwatch import Recorder
from memwatch.recording.records import Finding
from memwatch.units import format_seconds
from memwatch_runtime.frontend.dispatcher import Dispatcher
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.ipc.messages import AskStatus, Status
from memwatch_runtime.ipc.node_messages import RankReport

_LOST = "a lost reply"
_FOR_MEMORY = {"pages": "--max-total-tokens", "the vision cache": "--vision-cache-mib"}


class Watchdog:
    """A token is progress. Of a request that has had none for the timeout, its leader is asked;
    and so is a leader that has been quiet for a while.

    The leader answers between steps. If it does not, the replica's ranks are asked, through their
    agents, whether any is still moving from layer to layer.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        inspect: Callable[[], list[RankReport]],
        recorder: Recorder,
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self._dispatcher, self._inspect, self._recorder = dispatcher, inspect, recorder
        self._timeout, self._say = timeout, say
        #: For each leader that has yet to answer, when it was asked.
        self._asked_at: dict[int, float] = {}
        self._stalled: asyncio.Queue[tuple[int, str, list[int]]] = asyncio.Queue()
        dispatcher.on_status, dispatcher.on_lost_token = self._on_status, self._on_lost_token

    async def until_wedged(self) -> str:
        """Returns once a rank is stuck, with the finding's message."""
        interval = min(1.0, self._timeout / 4)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    stalled = await self._stalled.get()
                await self._end(*stalled)
            now, timeout = time.monotonic(), self._timeout
            overdue = {r.leader for r in self._dispatcher.at_workers.values() if now - r.moved_at > timeout}
            for leader, alive_at in self._dispatcher.alive_at.items():
                # Also with no request overdue: clients often give up long before the timeout.
                if leader not in self._asked_at and (leader in overdue or now - alive_at > timeout / 4):
                    self._asked_at[leader] = now
                    self._dispatcher.connections.send(leader, AskStatus())
            if unanswered := [leader for leader, at in self._asked_at.items() if now - at > timeout / 4]:
                reports = await asyncio.to_thread(self._inspect)
                for leader in unanswered:
                    replica = reports[leader : leader + self._dispatcher.leaders.step]
                    if leader in self._asked_at and self._still_seconds(leader, replica) > timeout:
                        return self._wedged(replica)

    def _still_seconds(self, leader: int, replica: list[RankReport]) -> float:
        """Since any sign of life. One is remembered, so that a single missed answer proves nothing."""
        now, alive_at = time.monotonic(), self._dispatcher.alive_at
        moved = (now - report.activity["still_seconds"] for report in replica if report.activity)
        alive_at[leader] = max([alive_at[leader], *moved])
        return now - alive_at[leader]

    def _on_status(self, leader: int, status: Status) -> None:
        asked_at, stalled = self._asked_at.pop(leader), dict[str, list[int]]()
        for request_id, request in self._dispatcher.at_workers.items():
            # One that was sent after the question is not in the answer.
            if request.leader == leader and asked_at - request.moved_at > self._timeout:
                waiting = status.requests.get(request_id)
                if waiting is not None and waiting.seconds < self._timeout:
                    request.moved_at = time.monotonic() - waiting.seconds
                else:
                    request.moved_at = time.monotonic()
                    stalled.setdefault(waiting.waits_for if waiting else _LOST, []).append(request_id)
        for wait, requests in stalled.items():
            self._stalled.put_nowait((leader, wait, requests))

    def _on_lost_token(self, request_id: int) -> None:
        request = self._dispatcher.open[request_id]
        if request.next_index >= 0:
            request.next_index = -1  # Its later tokens are dropped too.
            self._stalled.put_nowait((request.leader, _LOST, [request_id]))

    async def _end(self, leader: int, wait: str, requests: list[int]) -> None:
        report = (await asyncio.to_thread(self._inspect))[leader]
        count = "A request" if len(requests) == 1 else f"{len(requests)} requests"
        why = (
            "a message between it and the front end never arrived"
            if wait == _LOST
            else "the rank itself is alive"
        )
        memory = "Memory is the reason." if wait in _FOR_MEMORY else "Memory is not the reason."
        message = f"{count} on rank {leader} stopped, waiting for {wait}: {why}. {memory}"
        remedy = (
            f"Raise {_FOR_MEMORY[wait]}."
            if wait in _FOR_MEMORY
            else "Retry the request, and report this run."
        )
        self._record(report, wait, message, remedy)
        for request_id in requests:
            self._dispatcher.fail(request_id, ApiError(503, message, code="stall"))

    def _wedged(self, replica: list[RankReport]) -> str:
        # The culprit is silent, or else has entered the fewest collectives. What the others are doing is
        # no guide: NCCL returns at once, and they then wait for their GPU somewhere later.
        def entered(report: RankReport) -> int:
            return int(report.activity["collectives"]) if report.activity else -1

        stuck = min(replica, key=entered)
        waiting = [report.rank for report in replica if entered(report) > entered(stuck)]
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

    def _record(self, report: RankReport, wait: str, message: str, remedy: str) -> None:
        stack = report.activity["stack"] if report.activity else []
        self._recorder.report(
            Finding("stall", report.pid, report.rank, message, remedy, trigger=wait, stack=stack)
        )
        self._recorder.event("stall", wait)
        self._say("\n  ".join([f"stall: {message}", *stack]))
