"""A process under inspection, and what one window of requests did to it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import Any

from memwatch.agent.census import Holder
from memwatch.agent.inspector import (
    DESCRIPTORS,
    GPU,
    GPU_OUTSIDE,
    HEAP,
    HEAP_FREE,
    MAPPINGS,
    PINNED,
    SHARED,
    THREADS,
)
from memwatch.agent.recorder import Recorder
from memwatch.ledger import HOST, UNATTRIBUTED
from memwatch.probes.identity import start_ticks
from memwatch.probes.sites import SHARED_MEMORY
from memwatch.recording.records import ProcessInfo
from memwatch.units import GIB

#: They belong to no process.
SEGMENTS, PROCESSES = "files in /dev/shm", "processes"
COUNTED = (DESCRIPTORS, THREADS, PROCESSES)
#: The levels that are read from outside, or from a ledger.
RESIDENT, ON_GPUS = "resident memory", "GPU memory"
COARSE_LEVELS = (RESIDENT, ON_GPUS, UNATTRIBUTED)
HOST_PARTS = (HEAP, MAPPINGS, SHARED, PINNED)
#: However large the machine is, since others may be using it.
_HOST_ROOM, _PROCESS_ROOM = 6 * GIB, 1000


@dataclass(eq=False)
class Subject:
    #: None for the machine itself.
    info: ProcessInfo | None
    #: Runs one of `Inspector`'s methods there.
    ask: Callable[..., Any]
    #: Whether it can take a census.
    is_open: bool = True
    #: Whether its end is no failure of the hunt, and whether it has come.
    may_end: bool = False
    has_ended: bool = False
    vitals: dict[str, Any] = field(default_factory=dict)
    first_vitals: dict[str, Any] = field(default_factory=dict)

    def call(self, command: str, **arguments: Any) -> Any:
        """None once it has ended."""
        try:
            return None if self.has_ended else self.ask(command, **arguments)
        except OSError:
            if not self.may_end or self.info is None or start_ticks(self.info.pid) == self.info.start_ticks:
                raise
            self.has_ended = True
            return None

    def read(self) -> None:
        """One that has ended keeps its last levels."""
        self.vitals = self.call("vitals") or self.vitals or {"levels": {}}
        self.first_vitals = self.first_vitals or self.vitals

    def share(self, level: str, size: int) -> float:
        """Of what a hunt may let it take, which is half the room that it began with."""
        rooms = self.first_vitals.get("room", {})
        if level in (*HOST_PARTS, *COARSE_LEVELS):
            room = min(rooms.get(HOST, _HOST_ROOM), _HOST_ROOM)
        elif level in (GPU, GPU_OUTSIDE):
            room = min((size for device, size in rooms.items() if device.startswith("cuda")), default=None)
        else:
            room = rooms.get(level)
        return 0 if room is None else 2 * size / max(1, room)

    @property
    def spent(self) -> float:
        growth = Change.between(self.first_vitals, self.vitals, 1).growth if self.vitals else {}
        on_host = self.share(HEAP, sum(growth.get(part, 0) for part in HOST_PARTS))
        return max([on_host, *starmap(self.share, growth.items())])

    @property
    def name(self) -> str:
        return "the machine" if self.info is None else f"{self.info.name} (pid {self.info.pid})"


def this_process(recorder: Recorder) -> Subject:
    info = ProcessInfo.from_json(recorder.reading()["info"])
    return Subject(info, lambda command, **arguments: getattr(recorder.inspector, command)(**arguments))


def machine(processes: Callable[[], int] = int) -> Subject:
    """A segment that was closed and never unlinked is in no process's figures."""

    def vitals(command: str) -> dict[str, Any]:
        size = 0
        for path in Path(SHARED_MEMORY).glob("*"):
            with suppress(FileNotFoundError):
                found = path.lstat()
                size += max(found.st_size, found.st_blocks * 512) * (found.st_uid == os.geteuid())
        room = {SEGMENTS: shutil.disk_usage(SHARED_MEMORY).free, PROCESSES: _PROCESS_ROOM}
        return {"levels": {SEGMENTS: size, PROCESSES: processes()}, "room": room}

    return Subject(None, vitals, is_open=False)


@dataclass(frozen=True)
class Change:
    """Over one window, in one subject."""

    requests: int
    growth: dict[str, int]
    holders: list[Holder] = field(default_factory=list)

    @classmethod
    def between(cls, before: dict[str, Any], after: dict[str, Any], sent: int) -> Change:
        """Where a process counts the requests that reached it, it is those that the growth is over."""
        then, now = before["levels"], after["levels"]
        served = after.get("served", 0) - before.get("served", 0)
        return cls(served or sent, {name: now[name] - then[name] for name in now.keys() & then.keys()})

    def levels(self, explained: list[Holder]) -> dict[str, int]:
        """The growth that is judged, less that of the `explained` holders."""
        levels = {name: size for name, size in self.growth.items() if name != HEAP_FREE}
        # An allocator rounds up, and a list keeps spare room.
        taken = sum((x.size - x.gpu_bytes) * 9 // 8 + x.slack_bytes for x in explained)
        for part in sorted(levels.keys() & HOST_PARTS, key=lambda part: -levels[part]):
            share = max(0, min(taken, levels[part]))
            levels[part], taken = levels[part] - share, taken - share
        if GPU in levels:
            levels[GPU] -= sum(x.gpu_bytes + x.slack_bytes for x in explained if x.gpu_bytes)
        return levels
