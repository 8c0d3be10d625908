"""Completes the recordings of processes that have ended, and limits how many are kept."""

from __future__ import annotations

import heapq
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from memwatch.agent.meters import host_usage
from memwatch.agent.oom_finding import oom_finding
from memwatch.analysis.findings import killed_for_memory
from memwatch.analysis.oom import is_out_of_memory
from memwatch.errors import MemwatchError
from memwatch.process_tree.agent_link import AgentLink
from memwatch.process_tree.external_recorder import ExternalRecorder, parse_status
from memwatch.recording.reader import read_process
from memwatch.recording.records import Finding
from memwatch.recording.writer import amend

#: Of the processes that ended well, this many are kept: those with the highest peaks.
KEPT = 200
#: Failed and suspect processes have their own limit, so that healthy ones cannot displace them.
_KEPT_FAILED = 1000
#: The statuses of a process that was asked to stop by a signal. They are not crashes.
_STOP_STATUSES = (-signal.SIGHUP, -signal.SIGINT, -signal.SIGTERM, -signal.SIGPIPE)
#: A program that calls exec within this time is taken for a wrapper, and its recording is deleted.
_BRIEF_SECONDS = 2


class ExitRecorder:
    """Writes how each process ended into its file, and deletes the smallest once there are too many."""

    def __init__(self) -> None:
        #: How many recordings have been deleted to stay within the limits.
        self.dropped = 0
        #: These two are heaps of each recording's peak and path.
        self._ended_well: list[tuple[int, Path]] = []
        self._failed: list[tuple[int, Path]] = []
        #: The recordings of Python processes that ended with neither an exit note nor a status.
        self._vanished: set[Path] = set()

    def finish(
        self,
        recording: ExternalRecorder,
        link: AgentLink | None,
        status: int | None,
        *,
        is_our_child: bool,
        may_be_oom_kill: bool,
    ) -> bool:
        """Closes the recording of a process that has ended. Returns whether the kernel killed it for memory.

        Unless it `is_our_child`, an exit code or SIGKILL is no failure: its parent gives those their meaning.
        """
        # multiprocessing gives status 1 for an uncaught exception, which it hides from the interpreter.
        has_raised = status == 1 and link is not None and "multiprocessing" in f"{link.origin} {link.title}"
        if link is not None and (note := link.exit_note) is not None:
            recording.add(note["time"], parse_status(note.get("status", b"")), link.counters)
            if not has_crashed(status):
                failure = note["failure"] or ("exit status 1" if has_raised else None)
                findings = recording.info.findings or _out_of_memory(recording, note)
                recording.update(
                    ended=max(note["time"], recording.sampled_at), failure=failure, findings=findings
                )
        recording.close()
        # A plain fork usually ends by os._exit, and so without a note. Any other Python should leave one.
        is_suspect = status == -signal.SIGKILL or (
            status is None and link is not None and link.origin != "fork"
        )
        if not is_our_child and status is not None and status > 0:
            status = 0 if link is not None else None
        elif not is_our_child and status == -signal.SIGKILL:
            status = None
        return self.complete(recording.path, status, may_be_oom_kill=may_be_oom_kill, is_suspect=is_suspect)

    def complete(
        self, path: Path, status: int | None, *, may_be_oom_kill: bool, is_suspect: bool = True
    ) -> bool:
        """Writes the outcome into a closed file. Returns whether the kernel killed the process for memory.

        `status` is None if it does not tell how the process fared. `is_suspect` then says whether a process
        that had ended well would have left a sign of it.
        """
        try:
            process = read_process(path, latest_only=True)
        except MemwatchError:  # It ended before its first record.
            path.unlink(missing_ok=True)
            return False
        info = process.info
        if info.ended is None:
            if may_be_oom_kill and status in (None, -signal.SIGKILL):
                amend(path, replace(info, findings=[*info.findings, killed_for_memory(process)]))
                return True
            # Otherwise it is left open, which is how a reader knows that it was killed.
            if status is None or status >= 0 or status in _STOP_STATUSES:
                failure = f"exit status {status}" if status is not None and status > 0 else None
                info = replace(info, ended=process.last_time, failure=failure, vanished=status is None)
                amend(path, info)
        is_suspect &= info.vanished
        if is_suspect and info.watched == "agent":
            self._vanished.add(path)
        ended_well = info.ended is not None and not (info.failure or info.findings or is_suspect)
        kept, limit = (self._ended_well, KEPT) if ended_well else (self._failed, _KEPT_FAILED)
        heapq.heappush(kept, (max((x.ledger.peak_bytes or 0 for x in process.samples), default=0), path))
        if len(kept) > limit:
            (least := heapq.heappop(kept)[1]).unlink(missing_ok=True)
            self._vanished.discard(least)
            self.dropped += 1
        return False

    def replaced(self, path: Path) -> None:
        """Completes the recording of a program that has called exec, or deletes it if that came at once."""
        with suppress(MemwatchError):
            process = read_process(path, latest_only=True)
            if process.last_time - process.info.started > _BRIEF_SECONDS:
                self.complete(path, 0, may_be_oom_kill=False)
                return
        path.unlink(missing_ok=True)

    def command_ended(self, status: int | None) -> None:
        """Takes the command's status. If it failed, the Python processes that vanished count as killed."""
        for path in self._vanished if status and status not in _STOP_STATUSES else ():
            with suppress(MemwatchError):
                amend(path, replace(read_process(path, latest_only=True).info, ended=None, vanished=False))


def has_crashed(status: int | None) -> bool:
    """Returns whether a signal such as SIGSEGV ended it. A parent may use SIGKILL on a healthy child."""
    return status is not None and status < 0 and status not in (*_STOP_STATUSES, -signal.SIGKILL)


def _out_of_memory(recording: ExternalRecorder, note: dict[str, Any]) -> list[Finding]:
    """Returns a finding if the exit note shows a failed allocation that no agent has reported.

    That happens when the agent had not started, or was left no memory to work with.
    """
    if "message" not in note:
        return []
    error = (MemoryError if note["is_memory_error"] else RuntimeError)(note["message"])
    if not is_out_of_memory(error) or "CUDA" in note["message"]:  # Only the host's ledger is known here.
        return []
    return [oom_finding(recording.info, error, "the program", {}, recording.ledger, host_usage(), {})]
