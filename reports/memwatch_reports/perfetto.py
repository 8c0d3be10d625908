"""Renders each process's counters, phases and events for ui.perfetto.dev, in the Trace Event format."""

import json
from collections.abc import Iterator
from typing import Any

from memwatch.ledger import UNATTRIBUTED
from memwatch.recording.records import Process, Run


def render(run: Run) -> str:
    # Processes are numbered from 1, because PIDs from different hosts can be equal.
    events = [
        event | {"pid": number, "tid": event.get("tid", 0)}
        for number, process in enumerate(run.processes, 1)
        for event in _events(process, run.started)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))


def _events(process: Process, origin: float) -> Iterator[dict[str, Any]]:
    def at(moment: float) -> int:
        return round((moment - origin) * 1e6)

    info = process.info
    yield {
        "ph": "M",
        "name": "process_name",
        "args": {"name": f"{info.name} (pid {info.pid} on {info.host})"},
    }
    tracks = {device: track for track, device in enumerate(process.devices, 1)}
    for device, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": f"phases, {device}"}}
        timeline = process.timeline(device)
        owners = dict.fromkeys((owner for sample in timeline for owner in sample.ledger.owners), 0)
        for sample in timeline:
            ledger = sample.ledger
            # A counter keeps its last value, so an owner that has gone must be set to zero.
            sizes = owners | ledger.owners | {UNATTRIBUTED: ledger.unattributed_bytes}
            sizes |= {"total": ledger.total_bytes, "budget": ledger.budget_bytes}
            known = {
                name: size for name, size in sizes.items() if size is not None and name not in ledger.unknown
            }
            yield {"ph": "C", "name": f"{device} bytes", "ts": at(sample.time), "args": known}
    for phase in process.phases:
        details = {"count": phase.count, "peak_bytes": phase.peak_bytes, "rise_bytes": phase.rise_bytes}
        # Merged steps did not run back to back, so they are drawn as an instant and not as a slice.
        kind = {"ph": "X", "dur": round(phase.seconds * 1e6)} if phase.count == 1 else {"ph": "i", "s": "t"}
        track = tracks.get(phase.device, 0)
        yield kind | {"name": phase.name, "tid": track, "ts": at(phase.time), "args": phase.shape | details}
    for event in process.events:
        about = {"count": event.count, "bytes": event.nbytes, "message": event.message}
        yield {"ph": "i", "s": "p", "name": event.kind, "ts": at(event.time), "args": about}
