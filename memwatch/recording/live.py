"""Reads a running process through its agent."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from memwatch.agent.channel import ask
from memwatch.errors import MemwatchError
from memwatch.ledger import Ledger
from memwatch.recording.reader import read_process
from memwatch.recording.records import Event, Process, ProcessInfo, Sample


def read_live(address: str, path: Path | None, timeout: float = 1.0) -> Process:
    """A fresh reading or, from a silent process, the last one in its file. Raises `MemwatchError`."""
    try:
        return process_from_reading(ask(address, "read", timeout))
    except OSError as error:
        if path is None:
            raise MemwatchError(f"it did not answer ({error}), and is not being recorded") from error
        return read_process(path, latest_only=True)


def process_from_reading(reading: dict[str, Any]) -> Process:
    """From the result of `Recorder.reading`."""
    samples = [Sample(reading["time"], Ledger.from_json(x), reading["counters"]) for x in reading["ledgers"]]
    events = [Event(**event) for event in reading["events"]]
    return Process(ProcessInfo(**reading["info"]), "running", samples, events=events)


def unreachable(info: ProcessInfo, devices: list[str], reason: str) -> Process:
    """A process of which nothing can be read, so that it is shown as unknown instead of left out."""
    unknown = dict.fromkeys(("total_bytes", "peak_bytes", "unattributed_bytes"), reason)
    return Process(
        info, "running", [Sample(time.time(), Ledger(d, None, {}, unknown=unknown)) for d in devices]
    )
