"""What a worker's main thread is doing, for the watchdog, which asks through the agent's thread."""

import sys
import threading
import time
import traceback
from itertools import islice
from typing import Any


class PeerLostError(Exception):
    """A collective failed, which means that another rank has gone."""


class StrandedError(Exception):
    """This rank ran out of memory at a point from which it cannot follow the others through the step."""


class Activity:
    def __init__(self) -> None:
        self.doing = "start-up"
        #: How many it has entered. The ranks of a replica all enter the same ones, in the same order.
        self.collectives = 0
        self._moved_at = time.monotonic()

    def moved(self) -> None:
        """Called at every layer, so that a step that is slow can be told from one that is stuck."""
        self._moved_at = time.monotonic()

    def begin(self, doing: str) -> None:
        self.doing = doing
        self.moved()

    def describe(self) -> dict[str, Any]:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = islice(traceback.walk_stack(frame), 30)
        stack = [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames]
        return {
            "doing": self.doing,
            "collectives": self.collectives,
            "still_seconds": time.monotonic() - self._moved_at,
            "stack": stack,
        }
