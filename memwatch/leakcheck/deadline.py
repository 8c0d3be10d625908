"""The one time limit of a check, which bounds every wait in it."""

from __future__ import annotations

import time


class OutOfTimeError(Exception):
    """The time limit has come. The message says what the check was doing."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self._end

    def timeout(self, most: float, least: float = 2) -> float:
        """Returns how long one call may wait. It gets `least` even at the end, so that it can clean up."""
        return max(least, min(most, self._end - time.monotonic()))

    def check(self, doing: str) -> None:
        if self.has_passed:
            raise OutOfTimeError(doing)
