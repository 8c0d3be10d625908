"""Reads a process that has no agent, from /proc and from the GPU's driver."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from memwatch.ledger import HOST
from memwatch.probes.identity import cpu_ns
from memwatch.probes.levels import DESCRIPTORS, ON_GPUS, RESIDENT, THREADS
from memwatch.probes.machine import Machine
from memwatch.probes.usage import ResourceUsage
from memwatch.process_tree.external_recorder import UNSEEN, GpuTable, anonymous_bytes, read_status

#: The state of a listening socket in /proc/net/tcp.
_LISTENING = "0A"


def read_usage(pid: int, gpus: GpuTable) -> ResourceUsage:
    """Returns the process's totals. Raises `OSError` if it has gone."""
    if "VmRSS" not in (status := read_status(pid)):
        raise ProcessLookupError(pid)
    levels = {RESIDENT: anonymous_bytes(status), THREADS: status["Threads"]}
    unknown = {"a leak that fits in memory that it had freed": UNSEEN}
    if pid in gpus:
        levels[ON_GPUS] = sum(size or 0 for size in gpus[pid].values())
    try:
        levels[DESCRIPTORS] = len(os.listdir(f"/proc/{pid}/fd"))
    except PermissionError:
        unknown[DESCRIPTORS] = "the process is another user's"
    room = {HOST: Machine().available().size}
    return ResourceUsage(levels, unknown, room, hidden_bytes=levels[RESIDENT], cpu_ns=cpu_ns(pid))


def listens(pid: int) -> bool:
    """Returns whether the process listens on a TCP port in its network namespace. Unknown counts as yes."""
    try:
        sockets = set()
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                sockets.add(os.readlink(descriptor))
        tables = Path(f"/proc/{pid}/net").glob("tcp*")
        rows = (row.split() for table in tables for row in table.read_text().splitlines())
        return any(row[3] == _LISTENING and f"socket:[{row[9]}]" in sockets for row in rows)
    except OSError as error:
        return isinstance(error, PermissionError)
