"""Collects garbage before a reading, but only the garbage that the program's own collector would free."""

from __future__ import annotations

import gc
from collections.abc import Callable
from itertools import accumulate
from operator import mul

from memwatch.units import MIB

#: With Python's own thresholds, each generation is collected after at most this many new objects.
_USUAL_PERIODS = (2000, 20_000, 200_000)
#: A generation whose garbage would pile up beyond this between two collections is starved.
_MOST_GARBAGE_BYTES = 256 * MIB


def thresholds_are_raised() -> bool:
    """Returns whether the program collects some generation less often than Python does by default."""
    return any(period > usual for period, usual in zip(_periods(), _USUAL_PERIODS, strict=True))


class Collector:
    """Runs the garbage collector, but not on a starved generation.

    That generation's garbage then shows as growth, as it does in production.
    """

    def __init__(self, heap_bytes: Callable[[], int]) -> None:
        self._heap_bytes = heap_bytes
        self._generations = len(_USUAL_PERIODS)

    def collect(self) -> None:
        if not gc.isenabled() or not gc.get_threshold()[0]:
            return
        if not thresholds_are_raised():
            gc.collect()
            return
        for generation, period in enumerate(_periods()[: self._generations]):
            before = self._heap_bytes()
            objects = gc.collect(generation)
            would_pile_up = (before - self._heap_bytes()) * period // objects if objects else 0
            if period > _USUAL_PERIODS[generation] and would_pile_up > _MOST_GARBAGE_BYTES:
                self._generations = generation
                return


def _periods() -> list[int]:
    """Returns after how many new objects each generation is collected."""
    return list(accumulate(gc.get_threshold(), mul))
