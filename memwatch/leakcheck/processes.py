"""A process under inspection, and what one window of requests did to it."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import Any

from memwatch.agent.census import Holder
from memwatch.agent.recorder import Recorder
from memwatch.analysis.growth import Noise
from memwatch.errors import NoRoomError
from memwatch.ledger import HOST, UNATTRIBUTED
from memwatch.probes.identity import start_ticks
from memwatch.probes.levels import (
    DESCRIPTORS,
    GPU,
    GPU_OUTSIDE,
    GPU_POOLS,
    HEAP,
    HEAP_FREE,
    MAPPINGS,
    ON_GPUS,
    PINNED,
    PROCESSES,
    RESIDENT,
    SEGMENTS,
    SHARED,
    THREADS,
)
from memwatch.probes.sites import SHARED_MEMORY
from memwatch.recording.records import ProcessInfo
from memwatch.units import GIB, KIB

COUNTED = (DESCRIPTORS, THREADS, PROCESSES)
COARSE_LEVELS = (RESIDENT, ON_GPUS, UNATTRIBUTED)
HOST_PARTS = (HEAP, MAPPINGS, SHARED, PINNED)
#: However large the machine is, since others may be using it.
_HOST_ROOM, _PROCESS_ROOM = 6 * GIB, 1000
BYTES, COUNT = Noise(512, 8 * KIB), Noise(1 / 16, 2)
#: For a resident set or a driver's total, which move in pages and with an allocator's caches.
_COARSE = Noise(KIB, 128 * KIB)


def noise_of(key: str) -> Noise:
    """Returns how much a level or a holder may grow without that counting."""
    return COUNT if key in COUNTED else _COARSE if key in COARSE_LEVELS else BYTES


class ProbeError(Exception):
    """memwatch could not read a process that is still running. That is no failure of the process."""


@dataclass(eq=False)
class WatchedProcess:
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
    #: For each kind of allocation that was planted in it, the smallest that was found, or None.
    control: dict[str, int | None] = field(default_factory=dict)
    #: Why its last census failed, if it did.
    census_failure: str | None = None

    def call(self, command: str, **arguments: Any) -> Any:
        """Returns None once it has ended, if it may. Raises `ProbeError`, or `OSError` if it has died."""
        try:
            return None if self.has_ended else self.ask(command, **arguments)
        except OSError as error:
            if self.info is None or not _ends_shortly(self.info):
                raise ProbeError(f"memwatch could not read {self.name}: {error}") from error
            if not self.may_end:
                raise ProcessLookupError(f"{self.name} has ended") from error
            self.has_ended = True
            return None

    def read(self, **options: bool) -> None:
        """Takes the options of `Inspector.vitals`. One that has ended keeps its last levels."""
        self.vitals = self.call("vitals", **options) or self.vitals or {"levels": {}}
        self.first_vitals = self.first_vitals or self.vitals
        self.control = self.vitals.get("control", self.control)

    def census(self) -> dict[str, Any] | None:
        """Returns None if it was refused or failed. The check then goes on by levels alone."""
        try:
            census: dict[str, Any] | None = self.call("census")
        except ProbeError as error:
            if type(error.__cause__) is not ConnectionError:  # The agent did not answer at all.
                raise
            self.census_failure = str(error.__cause__).removeprefix("NoRoomError: ")
            self.call("forget")  # The next would be compared with a census from before this window.
            return None
        return census

    def share(self, level: str, size: int) -> float:
        """Of what a hunt may let it take, which is half the room that it began with."""
        rooms = self.first_vitals.get("room", {})
        if level in (*HOST_PARTS, *COARSE_LEVELS):
            room = min(rooms.get(HOST, _HOST_ROOM), _HOST_ROOM)
        elif level in (GPU, GPU_OUTSIDE, GPU_POOLS):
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


def _ends_shortly(info: ProcessInfo) -> bool:
    """A process stops answering a moment before it has gone."""
    until = time.monotonic() + 1
    while (is_there := start_ticks(info.pid) == info.start_ticks) and time.monotonic() < until:
        time.sleep(0.05)
    return not is_there


def this_process(recorder: Recorder) -> WatchedProcess:
    def ask(command: str, **arguments: Any) -> Any:
        try:
            return getattr(recorder.inspector, command)(**arguments)
        except NoRoomError as error:  # As an agent's channel reports it.
            raise ConnectionError(str(error)) from error

    return WatchedProcess(ProcessInfo.from_json(recorder.reading()["info"]), ask)


def segment_sizes() -> dict[str, int]:
    """Returns the size of each of this user's files in /dev/shm."""
    sizes = {}
    for path in Path(SHARED_MEMORY).glob("*"):
        with suppress(FileNotFoundError):
            if (found := path.lstat()).st_uid == os.geteuid():
                sizes[path.name] = max(found.st_size, found.st_blocks * 512)
    return sizes


def machine(processes: Callable[[], int] = int) -> WatchedProcess:
    """A segment that was closed and never unlinked is in no process's figures."""

    def vitals(command: str, **_: bool) -> dict[str, Any]:
        size = sum(segment_sizes().values())
        room = {SEGMENTS: shutil.disk_usage(SHARED_MEMORY).free, PROCESSES: _PROCESS_ROOM}
        return {"levels": {SEGMENTS: size, PROCESSES: processes()}, "room": room}

    return WatchedProcess(None, vitals, is_open=False)


@dataclass(frozen=True)
class Change:
    """Over one window, in one subject."""

    requests: int
    growth: dict[str, int]
    holders: list[Holder] = field(default_factory=list)
    #: By level, what was freed during the wait at the window's end. `growth` is net of it.
    given_back: dict[str, int] = field(default_factory=dict)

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
