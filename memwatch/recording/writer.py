"""Appends one process's records to its file."""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
import socket
import sqlite3
import threading
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from memwatch.recording import schema
from memwatch.recording.records import Batch, ProcessInfo
from memwatch.recording.schema import DEFAULT_MAX_BYTES as DEFAULT_MAX_BYTES
from memwatch.recording.thinning import thin

#: The longest that a write waits for a reader to release the file.
_BUSY_SECONDS = 2
_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


class Writer:
    """Writes one process's file, and thins it to stay under `max_bytes`. It is not thread-safe."""

    def __init__(self, folder: Path, info: ProcessInfo, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        rank = "" if info.rank is None else f"-{info.rank}"
        # The random part keeps files apart when PIDs repeat: across hosts, containers and restarts.
        self.path = folder.absolute() / f"{info.role}{rank}-{info.pid}-{os.urandom(3).hex()}{schema.SUFFIX}"
        self._max_bytes = max_bytes
        self._db: sqlite3.Connection | None = None
        self._info: ProcessInfo | None = None
        self._failure_mark: socket.socket | None = None
        #: Held around every call into SQLite, for `delay_forks`.
        self._in_sqlite = threading.RLock()

    def delay_forks(self) -> None:
        """Makes every fork of this process wait until a write in progress has ended.

        A child that was forked during a write could inherit one of SQLite's global mutexes locked, and would
        hang at its own first use of SQLite.
        """
        lock = self._in_sqlite
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def warn_once(self, error: OSError) -> None:
        """Warns that recording has stopped, unless another of the run's processes on this machine has."""
        if self._is_first_to_fail():
            logging.getLogger("memwatch").warning("memwatch has stopped recording: %s", error)

    def _is_first_to_fail(self) -> bool:
        """Tries to bind a socket name that stands for the run. Unlike a file, that works on a full disk."""
        try:
            self._failure_mark = socket.socket(socket.AF_UNIX)
            self._failure_mark.bind(f"\0memwatch-{hashlib.sha256(bytes(self.path.parent)).hexdigest()}")
        except OSError as error:
            return error.errno != errno.EADDRINUSE
        return True

    def write(self, batch: Batch, info: ProcessInfo) -> bool:
        """Stores all of a batch, or returns False if a reader holds the file. Raises `OSError`."""
        try:
            with self._in_sqlite, self._db or self._open() as db:
                db.execute("BEGIN")
                if info is not self._info:
                    db.execute("REPLACE INTO process VALUES (1, ?)", (_json(asdict(info)),))
                _insert(db, batch)
                if _used_bytes(db) > self._max_bytes * 0.9:
                    thin(db)
        except sqlite3.Error as error:
            if "locked" in str(error):  # Python 3.10 has no error codes.
                return False
            raise OSError(f"cannot write {self.path}: {error}") from error
        self._info = info
        return True

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        # A rollback journal, not WAL: each commit lands in the one file that people copy, and it works
        # on network file systems. No fsync: the page cache survives `kill -9`, whereas waiting for a
        # busy disk would lose the last seconds before one.
        db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -256;")
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            db.executescript(schema.CREATE)
        self._db = db
        return db

    def release_cache(self) -> None:
        """Frees SQLite's page cache."""
        if self._db is not None:
            with self._in_sqlite:
                self._db.execute("PRAGMA shrink_memory")

    def close(self) -> None:
        """Closes the file. A later `write` opens it again."""
        with self._in_sqlite:
            for opened in (self._db, self._failure_mark):
                if opened is not None:
                    opened.close()
        self._db = self._failure_mark = None


def amend(path: Path, info: ProcessInfo) -> None:
    """Replaces the `ProcessInfo` in the file of a process that has gone, when a watcher knows more.

    A file that cannot be changed stays as it is.
    """
    with suppress(sqlite3.Error), closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as db, db:
        db.execute("REPLACE INTO process VALUES (1, ?)", (_json(asdict(info)),))


def _insert(db: sqlite3.Connection, batch: Batch) -> None:
    for sample in batch.samples:
        ledger = sample.ledger
        stated = {name: value for name, value in vars(ledger).items() if value not in (None, {})}
        row = (sample.time, ledger.device, ledger.total_bytes, ledger.in_use_bytes, sample.phase)
        db.execute(
            "INSERT INTO samples VALUES (?,?,?,?,?,?,?)", (*row, _json(stated), _json(sample.counters))
        )
    db.executemany(
        "INSERT INTO phases VALUES (?,?,?,?,?,?,?,?,?)",
        [
            (
                p.time,
                p.name,
                p.device,
                p.seconds,
                p.count,
                p.peak_bytes,
                p.rise_bytes,
                p.startup,
                _json(p.shape),
            )
            for p in batch.phases
        ],
    )
    db.executemany(
        "INSERT INTO events VALUES (?,?,?,?,?)",
        [
            (e.time, e.kind, e.count, e.nbytes, e.message.encode(errors="replace").decode())
            for e in batch.events
        ],
    )


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
