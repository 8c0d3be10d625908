"""Completes the recordings of processes that have gone, and keeps their number down."""

from __future__ import annotations

import heapq
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from memwatch.analysis.findings import killed_for_memory
from memwatch.errors import MemwatchError
from memwatch.recording.reader import read_process
from memwatch.recording.writer import amend

#: Of the processes that ended well, this many are kept: those with the highest peaks.
KEPT = 200
#: The others have a limit of their own, so that no number of healthy ones can displace them.
_KEPT_OF_THE_REST = 1000
ASKED_TO_STOP = (-signal.SIGHUP, -signal.SIGINT, -signal.SIGTERM, -signal.SIGPIPE)
_BRIEF_SECONDS = 2


class ExitRecorder:
    def __init__(self) -> None:
        self.dropped = 0
        self._ended_well: list[tuple[int, Path]] = []
        self._the_rest: list[tuple[int, Path]] = []
        self._vanished: set[Path] = set()

    def gone(self, path: Path, status: int | None, *, for_memory: bool, is_suspect: bool = True) -> bool:
        """`status` is None if it does not tell how the process fared. `is_suspect` is then whether one that
        had ended well would have said so.

        Returns whether it was the one killed for memory.
        """
        try:
            process = read_process(path, latest_only=True)
        except MemwatchError:  # It ended before its first record.
            path.unlink(missing_ok=True)
            return False
        info = process.info
        if info.ended is None:
            if for_memory and status in (None, -signal.SIGKILL):
                amend(path, replace(info, findings=[*info.findings, killed_for_memory(process)]))
                return True
            # Otherwise it is left open, which is how a reader knows that it was killed.
            if status is None or status >= 0 or status in ASKED_TO_STOP:
                failure = f"exit status {status}" if status is not None and status > 0 else None
                info = replace(info, ended=process.last_time, failure=failure, vanished=status is None)
                amend(path, info)
        is_suspect &= info.vanished
        if is_suspect and info.watched == "agent":
            self._vanished.add(path)
        ended_well = info.ended is not None and not (info.failure or info.findings or is_suspect)
        kept, limit = (self._ended_well, KEPT) if ended_well else (self._the_rest, _KEPT_OF_THE_REST)
        heapq.heappush(kept, (max((x.ledger.peak_bytes or 0 for x in process.samples), default=0), path))
        if len(kept) > limit:
            (least := heapq.heappop(kept)[1]).unlink(missing_ok=True)
            self._vanished.discard(least)
            self.dropped += 1
        return False

    def replaced(self, path: Path) -> None:
        """By another program in the same process. A wrapper that did little else leaves nothing."""
        with suppress(MemwatchError):
            process = read_process(path, latest_only=True)
            if process.last_time - process.info.started > _BRIEF_SECONDS:
                self.gone(path, 0, for_memory=False)
                return
        path.unlink(missing_ok=True)

    def command_ended(self, status: int | None) -> None:
        """If it failed, the Python processes that ended without a word count as killed."""
        for path in self._vanished if status and status not in ASKED_TO_STOP else ():
            with suppress(MemwatchError):
                amend(path, replace(read_process(path, latest_only=True).info, ended=None, vanished=False))
