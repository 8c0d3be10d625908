"""Tracks what a worker's main thread is doing, so that the watchdog can say where it has stalled."""

import sys
import threading
import time
import traceback
from itertools import islice
from typing import Any


class Activity:
    """The main thread's current task and last progress. The agent's thread reads them for the watchdog."""

    def __init__(self) -> None:
        self._doing = "start-up"
        #: How many collectives this rank has entered. A replica's ranks all enter the same ones in order.
        self.collectives = 0
        self._in_collective = False
        self._progressed_at = time.monotonic()

    def mark_progress(self) -> None:
        """Notes that the thread is alive. Every layer calls it, so a slow step is not taken for a stall."""
        self._progressed_at = time.monotonic()

    def begin(self, doing: str) -> None:
        """Notes the start of a task, in the words that a stall finding will use for it."""
        self._doing = doing
        self.mark_progress()

    def end(self) -> None:
        self._doing = "scheduling"

    def enter_collective(self) -> None:
        self.collectives += 1
        self._in_collective = True

    def leave_collective(self) -> None:
        self._in_collective = False

    def describe(self) -> dict[str, Any]:
        """Returns the task, the seconds since the last progress, and the main thread's stack."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = islice(traceback.walk_stack(frame), 30)
        stack = [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames]
        return {
            "doing": "a collective" if self._in_collective else self._doing,
            "collectives": self.collectives,
            "still_seconds": time.monotonic() - self._progressed_at,
            "stack": stack,
        }
