"""Holds records until the sampler thread writes them, so that no step waits for the disk."""

from __future__ import annotations

from dataclasses import replace

from memwatch.agent.phases import Measurement
from memwatch.recording.records import Batch, Event, Phase, Sample

# Thinning keeps a row for each name, so a file's size is bounded only if the number of names is.
_MAX_NAMES = 256
MAX_NAME_LENGTH = 80
_MAX_TEXT = 300
_MAX_PENDING = 4096


class RecordBuffer:
    """The samples, phases and events that have not been written yet. It is not thread-safe."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._measurements: list[Measurement] = []
        self._phases: list[Phase] = []
        self._events: dict[str, Event] = {}
        self._names: set[str] = set()
        #: One event of each kind, summed over the life of the process.
        self.event_totals: dict[str, Event] = {}

    def bounded_name(self, name: str) -> str:
        """Returns the name to store: cut to length, or "other" once there are too many names."""
        name = name[:MAX_NAME_LENGTH]
        if len(self._names) < _MAX_NAMES:
            self._names.add(name)
        return name if name in self._names else "other"

    def add_sample(self, sample: Sample) -> None:
        self._samples.append(sample)

    def add_measurement(self, measurement: Measurement) -> None:
        """Adds a phase. Phases become records later in bulk, which is far cheaper than at each step."""
        self._measurements.append(measurement)
        if len(self._measurements) >= _MAX_PENDING:
            self._convert()

    def add_event(self, event: Event) -> None:
        """Adds an event. Events of one kind between two writes become one record."""
        event = replace(event, kind=self.bounded_name(event.kind), message=event.message[:_MAX_TEXT])
        for events in (self._events, self.event_totals):
            events[event.kind] = events[event.kind].merge(event) if event.kind in events else event

    def drain(self) -> Batch:
        """Returns all buffered records, and empties the buffer."""
        self._convert()
        batch = Batch(self._samples, self._phases, list(self._events.values()))
        self._samples, self._phases, self._events = [], [], {}
        return batch

    def restore(self, batch: Batch) -> None:
        """Takes back a batch that could not be written yet."""
        self._samples = [*batch.samples, *self._samples][-_MAX_PENDING:]
        self._phases = [*batch.phases, *self._phases]
        for event in batch.events:
            later = self._events.get(event.kind)
            self._events[event.kind] = event.merge(later) if later else event

    def _convert(self) -> None:
        for measurement in self._measurements:
            self._phases += measurement.records(self.bounded_name(measurement.name))
        self._measurements = []
        if len(self._phases) >= _MAX_PENDING:
            merged: dict[tuple[str, str], Phase] = {}
            for phase in self._phases:
                key = phase.name, phase.device
                merged[key] = merged[key].merge(phase) if key in merged else phase
            self._phases = list(merged.values())
