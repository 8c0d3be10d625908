"""The low points of a ledger over a run of any length, in a fixed amount of memory."""

from __future__ import annotations

from array import array

from memwatch.recording.records import Low, Sample

_SLOTS, _FIELDS = 64, len(Low._fields)
_EMPTY = array("d", [0] * _FIELDS)


class Lows:
    """Each slot has the lowest sample of a stretch of requests. When they run out, the stretches double."""

    def __init__(self) -> None:
        self._slots, self._stretch = _EMPTY * _SLOTS, 1

    def add(self, sample: Sample) -> None:
        ledger, requests = sample.ledger, sample.requests
        if (
            requests
            and sample.phase is None
            and ledger.unattributed_bytes is not None
            and not ledger.estimated
        ):
            cached = ledger.owners.get("kv/cached", 0)
            while requests >= _SLOTS * self._stretch:
                points, self._slots, self._stretch = self.points(), _EMPTY * _SLOTS, 2 * self._stretch
                for point in points:
                    self._keep(point)
            self._keep(Low(sample.time, requests, ledger.unattributed_bytes, cached))

    def points(self) -> list[Low]:
        rows = (self._slots[at : at + _FIELDS] for at in range(0, len(self._slots), _FIELDS))
        return [Low(row[0], *map(int, row[1:])) for row in rows if row[1]]

    def _keep(self, point: Low) -> None:
        at = point.requests // self._stretch * _FIELDS
        if not self._slots[at + 1] or point.unattributed_bytes < self._slots[at + 2]:
            self._slots[at : at + _FIELDS] = array("d", point)
