"""A process as the kernel and the GPU's driver show it to another."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from memwatch.agent.inspector import DESCRIPTORS, THREADS
from memwatch.errors import UnreadableError
from memwatch.leaks.subjects import ON_GPUS, RESIDENT
from memwatch.ledger import ALLOCATOR_FREE, HOST, LIBRARIES, Ledger
from memwatch.probes.machine import Machine
from memwatch.probes.nvml import all_gpus
from memwatch.recording.records import Batch, ProcessInfo, Sample
from memwatch.recording.writer import Writer

UNSEEN = "from outside, freed memory cannot be told from live, and no owner, line or holder can be seen"
_FIGURES = re.compile(rb"\n(VmRSS|VmHWM|RssFile|Threads):\s+(\d+)")
#: By PID and then by the driver's index. None where the driver gives no figure.
GpuTable = Mapping[int, Mapping[int, int | None]]


class Gpus:
    def __init__(self) -> None:
        self._probes = all_gpus()

    def table(self) -> GpuTable:
        table: dict[int, dict[int, int | None]] = {}
        for index, probe in enumerate(self._probes):
            with suppress(UnreadableError):
                for pid, size in probe.processes():
                    table.setdefault(pid, {})[index] = size
        return table


class Outside:
    """Writes the recording that the process cannot."""

    def __init__(self, run_dir: Path, info: ProcessInfo) -> None:
        self.info = replace(info, watched="outside")
        self._writer, self._peaks = Writer(run_dir, self.info), dict[int, int]()
        self.path = self._writer.path

    def sample(self, gpus: GpuTable, counters: dict[str, int]) -> None:
        """Raises `OSError` if it cannot be written. A process that has just gone adds nothing."""
        with suppress(FileNotFoundError, ProcessLookupError, KeyError):
            figures, now = _figures(self.info.pid), time.time()
            owners = {LIBRARIES: figures["RssFile"]} if "RssFile" in figures else {}
            ledgers = [
                Ledger(HOST, figures["VmRSS"], owners, figures.get("VmHWM"), unknown={ALLOCATOR_FREE: UNSEEN})
            ]
            ledgers += [self._on_gpu(index, size) for index, size in gpus.get(self.info.pid, {}).items()]
            self._writer.write(
                Batch([Sample(now, ledger, counters) for ledger in ledgers], [], []), self.info
            )

    def close(self) -> None:
        self._writer.close()

    def _on_gpu(self, index: int, size: int | None) -> Ledger:
        unknown = {ALLOCATOR_FREE: UNSEEN}
        if size is None:
            unknown["total_bytes"] = "the driver gives no per-process figure"
        else:
            self._peaks[index] = max(size, self._peaks.get(index, 0))
        return Ledger(f"cuda:{index}", size, {}, self._peaks.get(index), unknown=unknown, driver_index=index)


def vitals(pid: int, gpus: GpuTable) -> dict[str, Any]:
    """In the shape of an agent's. Raises `OSError` once it has gone."""
    if "VmRSS" not in (figures := _figures(pid)):
        raise ProcessLookupError(pid)
    levels = {RESIDENT: figures["VmRSS"] - figures.get("RssFile", 0), THREADS: figures["Threads"]}
    unknown = {"a leak that fits in memory that it had freed": UNSEEN}
    if pid in gpus:
        levels[ON_GPUS] = sum(size or 0 for size in gpus[pid].values())
    try:
        levels[DESCRIPTORS] = len(os.listdir(f"/proc/{pid}/fd"))
    except PermissionError:
        unknown[DESCRIPTORS] = "it is another user's"
    return {"levels": levels, "unknown": unknown, "room": {HOST: Machine().available().size}}


def listens(pid: int) -> bool:
    """On any TCP port, in whatever network namespace it has. True if that cannot be seen."""
    try:
        sockets = set()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                sockets.add(os.readlink(descriptor))
        rows = (
            row.split() for x in Path(f"/proc/{pid}/net").glob("tcp*") for row in x.read_text().splitlines()
        )
        return any(row[3] == "0A" and f"socket:[{row[9]}]" in sockets for row in rows)
    except OSError as error:
        return isinstance(error, PermissionError)


def _figures(pid: int) -> dict[str, int]:
    found = _FIGURES.findall(Path(f"/proc/{pid}/status").read_bytes())
    return {name.decode(): int(value) * (1 if name == b"Threads" else 1024) for name, value in found}
