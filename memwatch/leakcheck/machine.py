"""Reads what a server can leak outside its own processes: files in /dev/shm, and further processes."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from memwatch.leakcheck.processes import WatchedProcess
from memwatch.probes.levels import PROCESSES, SEGMENTS
from memwatch.probes.sites import SHARED_MEMORY
from memwatch.probes.usage import ResourceUsage

#: The files in /dev/shm that are counted, as a glob.
SEGMENT_NAMES = "*"
_PROCESS_ROOM = 1000


def segment_sizes() -> dict[str, int]:
    """Returns the size of each of this user's files in /dev/shm."""
    sizes = {}
    for path in Path(SHARED_MEMORY).glob(SEGMENT_NAMES):
        with suppress(FileNotFoundError):
            if (found := path.lstat()).st_uid == os.geteuid():
                sizes[path.name] = max(found.st_size, found.st_blocks * 512)
    return sizes


def machine(count_processes: Callable[[], int] = lambda: 0) -> WatchedProcess:
    """Returns the machine, to be watched like a process.

    A segment that was closed and never unlinked is in no process's figures, so it shows only here.
    """

    def read_usage(**_: bool) -> ResourceUsage:
        levels = {SEGMENTS: sum(segment_sizes().values()), PROCESSES: count_processes()}
        room = {SEGMENTS: shutil.disk_usage(SHARED_MEMORY).free, PROCESSES: _PROCESS_ROOM}
        return ResourceUsage(levels, room=room)

    return WatchedProcess(None, read_usage)
