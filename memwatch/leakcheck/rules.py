"""The settings that say what a leak check counts as a leak."""

from __future__ import annotations

from dataclasses import dataclass

from memwatch.analysis import HORIZON

SETTLE_SECONDS = 10


@dataclass(frozen=True)
class CheckRules:
    """How long growth must go on, and how long it must stay, to be a leak."""

    #: Growth with no plateau within this many requests is a leak.
    horizon: int = HORIZON
    #: The growth must still be there after this many seconds in which nothing was sent or freed.
    settle_seconds: float = SETTLE_SECONDS
    #: Whether caches are flushed before each reading. If so, a prefix cache cannot explain growth.
    flushes: bool = False
