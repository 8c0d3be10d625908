"""Reads this machine's GPUs, and the other processes on them, through nvitop's API.

These figures are only displayed, by `memwatch top`. Ledgers use `memwatch.probes.nvml` instead.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from memwatch.probes.machine import OtherProcess

if TYPE_CHECKING:
    from nvitop.api import Device

_NO_LOG = logging.NullHandler()


@dataclass(frozen=True)
class GpuStatus:
    """The present state of one GPU. A figure that the driver does not give is None."""

    #: The GPU's number in nvidia-smi.
    index: int
    name: str | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    utilisation_percent: int | None = None
    #: The processes on it that are not in the run, largest first.
    others: list[OtherProcess] | None = None


def read_gpus(run_pids: Collection[int], run_pids_by_gpu: Mapping[int, Collection[int]]) -> list[GpuStatus]:
    """Returns the status of every GPU of this machine. The list is empty if there is no driver.

    `run_pids` are the run's processes, and `run_pids_by_gpu` those that are known to hold memory on each GPU.
    """
    # Without a handler, nvitop reports a missing driver on stderr, and LOGLEVEL=DEBUG makes it write a file.
    logging.getLogger("nvitop").addHandler(_NO_LOG)
    from nvitop.api import Device, NVMLError  # Imported here, since that is slow.

    try:
        count = Device.count()
    except NVMLError:
        return []
    gpus = []
    for index in range(count):
        try:
            gpus.append(_status(index, Device(index), run_pids, run_pids_by_gpu.get(index, ())))
        except NVMLError:
            gpus.append(GpuStatus(index))
    return gpus


def _status(index: int, device: Device, run_pids: Collection[int], expected: Collection[int]) -> GpuStatus:
    memory = device.memory_info()
    used, total = _number(memory.used), _number(memory.total)
    if total == psutil.virtual_memory().total:
        used = total = None  # nvitop substitutes the host's memory if the driver does not support the query.
    utilisation = _number(device.gpu_utilization())
    return GpuStatus(
        index, _text(device.name()), used, total, utilisation, _others(device, run_pids, expected)
    )


def _others(
    device: Device, run_pids: Collection[int], expected: Collection[int]
) -> list[OtherProcess] | None:
    """Returns the processes that are not in the run, or None if they cannot be told from the run's own."""
    from nvitop.api import NA, GpuProcess, libnvml

    listed = device.processes()
    # nvitop gives an empty table for a query that was denied.
    if not listed and libnvml.nvmlQuery("nvmlDeviceGetComputeRunningProcesses", device.handle) is NA:
        return None
    if any(pid not in listed for pid in expected):
        return None  # In a container, the driver may list every process under its PID on the host.
    with GpuProcess.failsafe():
        others = [
            OtherProcess(pid, _number(process.gpu_memory()), _text(process.name()))
            for pid, process in listed.items()
            if pid not in run_pids
        ]
    return sorted(others, key=lambda other: -(other.size or 0))


def _number(value: int | str) -> int | None:
    """Converts nvitop's `NA`, which is a string, to None."""
    return value if isinstance(value, int) else None


def _text(value: str) -> str | None:
    from nvitop.api import NA

    return None if value is NA else value
