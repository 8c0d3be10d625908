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
from typing import Any

from memwatch.errors import MemwatchError
from memwatch.ledger import Ledger
from memwatch.probes import identity
from memwatch.recording import schema
from memwatch.recording.checks import checked
from memwatch.recording.records import Event, Phase, Process, ProcessInfo, Sample, Status

# A process that cannot be looked up, on another host say, counts as dead after this much silence.
_SILENT_SECONDS = 10
_SAMPLES = "SELECT time, ledger, counters, phase FROM samples"
_LATEST_ONLY_EVENTS = 200
_WHOLE = {"samples": _SAMPLES, "phases": "SELECT * FROM phases", "events": "SELECT * FROM events"}
# Beside a lone MAX or MIN, SQLite takes a group's other columns from that row.
_WINDOW = "CAST((time - :first) / :seconds AS INTEGER)"
_THINNED = {
    # These are each window's highest and lowest sample, the latest phase peaks, and the run's start and end.
    "samples": f"""
        WITH narrow AS (SELECT rowid AS id, time, device, total_bytes, in_use_bytes, phase FROM samples)
        {_SAMPLES} WHERE rowid IN (
            SELECT id FROM (
                SELECT id, MAX(IFNULL(total_bytes, 0) + in_use_bytes / 1e15)
                FROM narrow GROUP BY device, {_WINDOW}
            )
            UNION SELECT id FROM (SELECT id, MIN(in_use_bytes) FROM narrow GROUP BY device, {_WINDOW})
            UNION SELECT id FROM (SELECT id FROM narrow WHERE phase IS NOT NULL ORDER BY id DESC LIMIT :few)
            UNION SELECT id FROM (SELECT id FROM narrow ORDER BY id LIMIT :few)
            UNION SELECT id FROM (SELECT id FROM narrow ORDER BY id DESC LIMIT :few / 2)
            UNION SELECT MAX(id) FROM narrow GROUP BY device
        )""",
    # These are one row for each kind of step, and the last row, which tells what a process died in.
    "phases": """
        SELECT time, name, device, seconds, count, peak, rise, startup, shape FROM (
            SELECT name, device, SUM(seconds) AS seconds, SUM(count) AS count, MAX(rise_bytes) AS rise
            FROM phases WHERE rowid < :last GROUP BY name, device
        ) JOIN (
            SELECT time, name, device, MAX(peak_bytes) AS peak, startup, shape
            FROM phases WHERE rowid < :last GROUP BY name, device
        ) USING (name, device) UNION ALL SELECT * FROM phases WHERE rowid = :last""",
    "events": f"""
        SELECT MIN(time), kind, SUM(count), SUM(nbytes), message FROM events GROUP BY kind, {_WINDOW}""",
}


def read_process(path: Path, *, latest_only: bool = False, rows: int | None = None) -> Process:
    """Reads one file. Raises `MemwatchError` if it is missing, damaged or of a newer format.

    `latest_only` reads just the last phase and each device's last sample. `rows` thins each table to about
    that many rows.
    """
    try:
        with _snapshot(path) as db:
            _check_format(db, path)
            info = _info(db, path)
            if latest_only:
                latest = "WHERE rowid IN (SELECT MAX(rowid) FROM samples GROUP BY device)"
                sample_rows = db.execute(f"{_SAMPLES} {latest}").fetchall()
                phase_rows = db.execute("SELECT * FROM phases ORDER BY rowid DESC LIMIT 1").fetchall()
            else:
                sample_rows, phase_rows = (_at_most(db, table, rows) for table in ("samples", "phases"))
            event_rows = _at_most(db, "events", _LATEST_ONLY_EVENTS if latest_only else rows)
        # The rows are parsed only after the lock is released, because the writer waits for that lock.
        samples = sorted((checked(_sample(*row)) for row in sample_rows), key=lambda sample: sample.time)
        phases = sorted((checked(_phase(*row)) for row in phase_rows), key=lambda phase: phase.time)
        events = sorted(
            (checked(_event(*row)) for row in event_rows),
            key=lambda event: event.time,
        )
        return Process(info, _status(info, samples), samples, phases, events)
    except OSError as error:
        raise MemwatchError(f"{path} cannot be read: {error.strerror}") from error
    except (
        sqlite3.Error,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise MemwatchError(f"{path} is damaged: {error}") from error


def _at_most(db: sqlite3.Connection, table: str, rows: int | None) -> list[Any]:
    """Returns a table's rows, thinned to about `rows` if it has more."""
    # Rows are only appended, and thinning writes them afresh, so the last rowid is the number of rows.
    (last,) = db.execute(f"SELECT MAX(rowid) FROM {table}").fetchone()
    if rows is None or (last or 0) <= rows:
        return db.execute(_WHOLE[table]).fetchall()
    first, end = (
        db.execute(f"SELECT time FROM {table} ORDER BY rowid {x} LIMIT 1").fetchone()[0]
        for x in ("ASC", "DESC")
    )
    bounds = {
        "first": first,
        "seconds": max(abs(end - first), 1e-6) / (rows // 3),
        "few": rows // 8,
        "last": last,
    }
    return db.execute(_THINNED[table], bounds).fetchall()


@contextmanager
def _snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """Yields a consistent view of the file, even if it is being written."""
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
    stored = json.loads(row[0])
    return checked(ProcessInfo.from_json(stored | {"rank": _integer(stored["rank"])}))


def _integer(given: Any) -> int | None:
    """Converts what a program gave its recorder as an integer. NumPy's are stored as text or as bytes."""
    with suppress(TypeError, ValueError, OverflowError):
        number = int.from_bytes(given, "little") if isinstance(given, bytes) else int(given)
        return number if abs(number) < 2**60 else None
    return None


def _sample(at: float, ledger: str, counters: str, phase: str | None) -> Sample:
    stored = {"total_bytes": None, "owners": {}, **json.loads(ledger)}
    read = Ledger.from_json(stored | {"budget_bytes": _integer(stored.get("budget_bytes"))})
    counts = {name: count for name, x in json.loads(counters).items() if (count := _integer(x)) is not None}
    if not all(isinstance(size, int) for size in (read.total_bytes or 0, *read.owners.values())):
        raise ValueError("a size is not an integer")
    return Sample(float(at), read, counts, phase)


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


def _event(at: float, kind: str, count: int, nbytes: Any, message: str) -> Event:
    return Event(at, kind, count, _integer(nbytes), message)


def _status(info: ProcessInfo, samples: list[Sample]) -> Status:
    if info.detached:
        return "detached"
    if info.ended is not None:
        return "ended" if info.vanished else "finished" if info.failure is None else "failed"
    if info.pid_space is not None and info.pid_space == identity.pid_space():
        alive = identity.start_ticks(info.pid) == info.start_ticks
    else:
        alive = time.time() - (samples[-1].time if samples else info.started) < _SILENT_SECONDS
    return "running" if alive else "killed"
