"""Measures the peak of each phase, and gives its temporaries to the phase's owner."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from memwatch.agent.books import Books
from memwatch.errors import UnreadableError
from memwatch.ledger import ALLOCATOR_FREE, Ledger

# A whole ledger is read at the end of a phase only when its peak beats the last such reading by
# this factor, so that a run takes few of them however many steps it has.
_NEW_HIGH = 1.01


@dataclass(eq=False)
class OpenPhase:
    owner: str | None
    #: By device. A device whose peak cannot be read is absent.
    start_bytes: dict[str, int] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    start_in_use_bytes: dict[str, int] = field(default_factory=dict)


class Phases:
    """A device has one high-water mark, so it is folded into every open phase before a reset."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._open: list[OpenPhase] = []
        self._highs: dict[str, int] = {}

    def begin(self, owner: str | None) -> OpenPhase:
        phase = OpenPhase(owner)
        for device, (level, peak) in self._fold().items():
            meter = self._books.meters[device]
            try:
                if peak > level:
                    meter.reset_peak()
                phase.start_bytes[device] = phase.peak_bytes[device] = level
                if owner is not None:
                    phase.start_in_use_bytes[device] = meter.in_use_bytes()
            except UnreadableError:
                continue
        self._open.append(phase)
        return phase

    def end(self, phase: OpenPhase) -> list[Ledger]:
        """Returns the ledger at the phase's peak, for each device on which it set a new high."""
        levels = self._fold()
        given_back = {}
        for device, peak in phase.peak_bytes.items():
            if device in levels and peak > self._highs.get(device, 0) * _NEW_HIGH:
                self._highs[device] = peak
                given_back[device] = peak - levels[device][0]
        try:
            return [
                self._at_peak(ledger, phase.owner, given_back[ledger.device])
                for ledger in (self.read() if given_back else ())
                if ledger.device in given_back
            ]
        finally:
            self._open.remove(phase)

    def read(self) -> list[Ledger]:
        """The ledgers now. The allocator's growth since a phase began goes to that phase's owner."""
        ledgers = self._books.read()
        for phase in reversed(self._open):
            ledgers = [self._with_temporaries(ledger, phase) for ledger in ledgers]
        return ledgers

    def _fold(self) -> dict[str, tuple[int, int]]:
        levels = {}
        for device, meter in self._books.meters.items():
            try:
                levels[device] = _, peak = meter.gauge()
            except UnreadableError:
                continue
            if meter.gauge_is_total:
                self._books.note_peak(device, peak)
            for phase in self._open:
                if peak > phase.peak_bytes.get(device, peak):
                    phase.peak_bytes[device] = peak
        return levels

    def _with_temporaries(self, ledger: Ledger, phase: OpenPhase) -> Ledger:
        if phase.owner is None or ledger.device not in phase.start_in_use_bytes:
            return ledger
        growth = self._books.meters[ledger.device].in_use_bytes() - phase.start_in_use_bytes[ledger.device]
        # Growth that is claimed already, or not yet resident, is not the phase's to count.
        inside = ledger.unattributed_inside_bytes
        size = min(growth, (ledger.unattributed_bytes if inside is None else inside) or 0)
        if size <= 0:
            return ledger
        owners = {**ledger.owners, phase.owner: ledger.owners.get(phase.owner, 0) + size}
        return replace(ledger, owners=owners, unattributed_inside_bytes=inside and inside - size)

    def _at_peak(self, ledger: Ledger, owner: str | None, given_back: int) -> Ledger:
        """Puts back what the phase had freed again by its end."""
        owners, inside = Counter(ledger.owners), ledger.unattributed_inside_bytes
        cached = 0
        if not self._books.meters[ledger.device].gauge_is_total:
            cached = min(given_back, owners[ALLOCATOR_FREE])
            owners[ALLOCATOR_FREE] -= cached
        if owner is not None:
            owners[owner] += given_back
        elif inside is not None:
            inside += given_back
        ledger = replace(ledger, owners=dict(owners), unattributed_inside_bytes=inside)
        if ledger.total_bytes is None:
            return ledger
        total = ledger.total_bytes + given_back - cached
        self._books.note_peak(ledger.device, total)
        return replace(ledger, total_bytes=total, peak_bytes=max(total, ledger.peak_bytes or 0))
