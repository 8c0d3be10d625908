"""Reads one process's file, without ever changing it."""

from __future__ import annotations

import json
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from memwatch.errors import MemwatchError
from memwatch.ledger import Ledger
from memwatch.probes import identity
from memwatch.recording import schema
from memwatch.recording.records import Event, Phase, Process, ProcessInfo, Sample, Status

# A process that cannot be looked up, on another host say, counts as dead after this much silence.
_SILENT_SECONDS = 10
_SAMPLES = "SELECT time, ledger, counters, phase FROM samples"


def read_process(path: Path, *, latest_only: bool = False) -> Process:
    """With `latest_only`, just the last phase, and sample of each device. Raises `MemwatchError`."""
    try:
        with _snapshot(path) as db:
            _check_format(db, path)
            info = _info(db, path)
            if latest_only:
                latest = "WHERE rowid IN (SELECT MAX(rowid) FROM samples GROUP BY device)"
                rows = db.execute(f"{_SAMPLES} {latest}").fetchall()
                phase_rows = db.execute("SELECT * FROM phases ORDER BY rowid DESC LIMIT 1").fetchall()
            else:
                rows = db.execute(_SAMPLES).fetchall()
                phase_rows = db.execute("SELECT * FROM phases").fetchall()
            event_rows = db.execute("SELECT * FROM events").fetchall()
        # Parsed only now that the lock is released, because the writer waits for it.
        samples = sorted((_sample(*row) for row in rows), key=lambda sample: sample.time)
        phases = sorted((_phase(*row) for row in phase_rows), key=lambda phase: phase.time)
        events = sorted((Event(*row) for row in event_rows), key=lambda event: event.time)
        return Process(info, _status(info, samples), samples, phases, events)
    except OSError as error:
        raise MemwatchError(f"{path} cannot be read: {error.strerror}") from error
    except (sqlite3.Error, ValueError, TypeError, KeyError, AttributeError) as error:
        raise MemwatchError(f"{path} is damaged: {error}") from error


@contextmanager
def _snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    if path.stat().st_size == 0:
        raise MemwatchError(f"{path} is empty: its process ended before its first record")
    with ExitStack() as stack:
        db = stack.enter_context(
            closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=0.25))
        )
        try:
            db.execute("BEGIN")
            db.execute("SELECT COUNT(*) FROM sqlite_master").fetchone()
        except sqlite3.OperationalError:
            # The writer was killed or stopped in the middle of a commit. Rolling that back means
            # writing, so it is done on a copy.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "copy"
            shutil.copyfile(path, copy)
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}-journal", f"{copy}-journal")
            db = stack.enter_context(closing(sqlite3.connect(copy)))
        yield db


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != schema.APPLICATION_ID:
        raise MemwatchError(f"{path} is not a memwatch recording")
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > schema.FORMAT:
        raise MemwatchError(
            f"{path} has format {version}, and this memwatch reads up to {schema.FORMAT}; upgrade memwatch"
        )


def _info(db: sqlite3.Connection, path: Path) -> ProcessInfo:
    row = db.execute("SELECT info FROM process").fetchone()
    if row is None:
        raise MemwatchError(f"{path} is empty: its process ended before its first record")
    return ProcessInfo.from_json(json.loads(row[0]))


def _sample(at: float, ledger: str, counters: str, phase: str | None) -> Sample:
    read = Ledger.from_json({"total_bytes": None, "owners": {}, **json.loads(ledger)})
    if not all(isinstance(size, int) for size in (read.total_bytes or 0, *read.owners.values())):
        raise ValueError("a size is not an integer")
    return Sample(float(at), read, dict(json.loads(counters)), phase)


def _phase(
    at: float,
    name: str,
    device: str,
    seconds: float,
    count: int,
    peak: int,
    rise: int,
    startup: int,
    shape: str,
) -> Phase:
    return Phase(
        float(at), name, device, float(seconds), int(count), peak, rise, bool(startup), json.loads(shape)
    )


def _status(info: ProcessInfo, samples: list[Sample]) -> Status:
    if info.ended is not None:
        return "finished" if info.failure is None else "failed"
    if info.pid_space is not None and info.pid_space == identity.pid_space():
        alive = identity.start_ticks(info.pid) == info.start_ticks
    else:
        alive = time.time() - (samples[-1].time if samples else info.started) < _SILENT_SECONDS
    return "running" if alive else "killed"
