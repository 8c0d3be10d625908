"""Finds a run and reads all its processes."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from memwatch.errors import MemwatchError
from memwatch.recording.folders import DEFAULT_ROOT, recordings_in, runs_under
from memwatch.recording.reader import read_process
from memwatch.recording.records import Process, Run

ROWS, _LEAST_ROWS = 24_000, 200
_RECENT_SECONDS = 7 * 24 * 3600
_RECENT_RUNS = 10


def open_run(path: Path | None = None, rows: int | None = ROWS) -> Run:
    """Opens a run's folder, one process's file, or the newest run in a folder of runs.

    A run with more than about `rows` samples or steps is thinned as it is read. None reads them all.
    """
    given, path = path, path or DEFAULT_ROOT
    if path.is_file():
        return Run(path, [read_process(path, rows=rows)])
    if not path.is_dir():
        hint = "" if given else "; start `memwatch serve` here, or give a run's folder"
        raise MemwatchError(f"there is no recording at {path}{hint}")
    inside = sorted(runs_under(path), key=_started, reverse=True)
    if recordings_in(path):
        later = [f"A later run is inside this one's folder: memwatch report {inside[0]}"] if inside else []
        return _read_run(path, later + _notes_of_others(inside), rows)
    if not inside:
        raise MemwatchError(f"{path} holds no recording")
    return _read_run(inside[0], _notes_of_others(inside[1:]), rows)


def open_runs(paths: Sequence[Path | None], rows: int | None = ROWS) -> Run:
    """Merges the parts of one run that several machines recorded."""
    runs = [open_run(path, rows and rows // len(paths)) for path in paths]
    processes = {(p.info.host, p.info.pid, p.info.started): p for run in runs for p in run.processes}
    return Run(
        runs[0].path, sorted(processes.values(), key=_order), [note for run in runs for note in run.notes]
    )


def _order(process: Process) -> tuple[bool, int, float]:
    return process.info.rank is None, process.info.rank or 0, process.info.started


def _read_run(folder: Path, notes: list[str], rows: int | None) -> Run:
    processes, problems, files = [], [], recordings_in(folder)
    each = rows and max(_LEAST_ROWS, rows // len(files))
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:  # SQLite does most of it, without the GIL.
        for reading in [pool.submit(read_process, file, rows=each) for file in files]:
            try:
                processes.append(reading.result())
            except MemwatchError as error:
                problems.append(str(error))
    if not processes:
        raise MemwatchError("\n".join(problems + notes))
    processes.sort(key=_order)
    return Run(folder, processes, [f"Left out: {problem}" for problem in problems] + notes)


def _glance(folder: Path) -> list[Process]:
    processes = []
    for file in recordings_in(folder):
        with suppress(MemwatchError):
            processes.append(read_process(file, latest_only=True))
    return processes


def _started(folder: Path) -> float:
    """From the recording, because copying a run changes its files' times."""
    for file in recordings_in(folder):
        with suppress(MemwatchError):
            return read_process(file, latest_only=True).info.started
    return folder.stat().st_mtime


def _notes_of_others(newest_first: list[Path]) -> list[str]:
    """A supervisor restarts a dead server at once, so the newest run is often not the one to read."""
    recent = [(folder, process) for folder in newest_first[:_RECENT_RUNS] for process in _glance(folder)]
    crashes = [
        f"Another run crashed at {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(process.last_time))}: "
        f"memwatch report {folder}"
        for folder, process in recent
        if _crashed_lately(process)
    ]
    live = [
        f"Another run is still going: memwatch report {x}"
        for x, process in recent
        if process.status == "running"
    ]
    return crashes[:1] + live[:1]


def latest_crash(root: Path) -> Path | None:
    """Among the runs inside `root`."""
    newest_first = sorted(runs_under(root), key=_started, reverse=True)[:_RECENT_RUNS]
    return next((folder for folder in newest_first if any(map(_crashed_lately, _glance(folder)))), None)


def _crashed_lately(process: Process) -> bool:
    return process.status in ("killed", "failed") and time.time() - process.last_time < _RECENT_SECONDS
