"""Lists the program's pending timers, which may be about to free what looks like a leak."""

from __future__ import annotations

import sys
import time
from typing import Any

from memwatch.probes.objects import tracked_objects

_LOOP_TIMERS = ("asyncio.events", "uvloop.loop")
_MOST_LISTED = 100_000


def seconds_until_due() -> list[float]:
    """Returns the seconds left on each asyncio timer, and the whole interval of each `threading.Timer`."""
    handles: set[Any] = {getattr(sys.modules.get(name), "TimerHandle", None) for name in _LOOP_TIMERS}
    thread_timer = getattr(sys.modules.get("threading"), "Timer", None)
    now, left = time.monotonic(), []
    for timer in tracked_objects((handles | {thread_timer}).__contains__)[:_MOST_LISTED]:
        if type(timer) is thread_timer:
            left += [float(timer.interval)] if timer.is_alive() else []
        elif not timer.cancelled() and timer.when() > now:
            left.append(timer.when() - now)
    return sorted(left)
