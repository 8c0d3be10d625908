"""Reads GPU memory from the NVIDIA driver.

This uses pynvml rather than nvitop's wrapper, which answers a denied process query with an empty table and an
unsupported memory query with the host's RAM. Both must stay unknown here.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from memwatch.errors import UnreadableError
from memwatch.units import MIB


def all_gpus() -> list[NvmlProbe]:
    """Returns a probe for each GPU, in the driver's order. The list is empty if there is no driver."""
    try:
        return [NvmlProbe(index) for index in range(NvmlProbe(0)._call("nvmlDeviceGetCount"))]
    except UnreadableError:
        return []


class NvmlProbe:
    """Reads one GPU, which is given by its UUID or by the driver's index."""

    def __init__(self, device: str | int) -> None:
        try:
            # The package is optional for the library. An injected agent imports the watcher's copy.
            self._nvml: Any = import_module("pynvml")
        except ImportError as error:
            raise UnreadableError("nvidia-ml-py is not installed in this environment") from error
        self._call("nvmlInit")
        self._handle = self._call(
            f"nvmlDeviceGetHandleBy{'UUID' if isinstance(device, str) else 'Index'}", device
        )

    def _call(self, name: str, *args: Any, **options: Any) -> Any:
        try:
            return getattr(self._nvml, name)(*args, **options)
        except self._nvml.NVMLError as error:
            raise UnreadableError(f"{name}: {error}") from error

    def index(self) -> int:
        return int(self._call("nvmlDeviceGetIndex", self._handle))

    def used_bytes(self) -> int:
        """Returns what all processes use together, without the driver's reserve, as nvidia-smi shows it."""
        return int(self._memory().used)

    def capacity_and_free_bytes(self) -> tuple[int, int]:
        memory = self._memory()
        return memory.total - memory.reserved, memory.free

    def _memory(self) -> Any:
        return self._call("nvmlDeviceGetMemoryInfo", self._handle, version=self._nvml.nvmlMemory_v2)

    def processes(self) -> list[tuple[int, int | None]]:
        """Returns each process's PID and bytes. In a container the PIDs may be the host's."""
        listed = self._call("nvmlDeviceGetComputeRunningProcesses", self._handle)
        return [(process.pid, process.usedGpuMemory) for process in listed]

    def process_bytes(self, pid: int) -> int:
        sizes = [size for listed, size in self.processes() if listed == pid]
        if not sizes:
            raise UnreadableError(f"NVML does not list PID {pid}; in a container it may list host PIDs")
        if len(sizes) > 1:
            raise UnreadableError(f"NVML lists PID {pid} {len(sizes)} times")
        if sizes[0] is None:
            raise UnreadableError("the driver gives no per-process figure")
        return sizes[0]

    def find_own_pid(self, hold: Callable[[int], AbstractContextManager[int]]) -> int:
        """Returns the PID under which the driver lists this process, which must already have a context.

        `hold(size)` takes device memory and yields the exact amount. Our entry is the one that grows by that
        amount in two attempts. The sizes are random, so that ranks which start together differ.
        """
        matches: dict[int, int] = {}
        for blocks in sorted(range(11, 64), key=lambda _: os.urandom(4))[:5]:
            before = dict(self.processes())
            with hold(blocks * 2 * MIB) as taken:
                for pid, size in self.processes():
                    earlier = before.get(pid)
                    if taken and size is not None and earlier is not None and size - earlier == taken:
                        matches[pid] = matches.get(pid, 0) + 1
            leaders = [pid for pid, count in matches.items() if count >= 2]
            if len(leaders) == 1:
                return leaders[0]
        raise UnreadableError(f"no entry in NVML's process list follows the allocations of PID {os.getpid()}")
