"""A stand-in for `torch` on a machine with GPUs: a caching allocator whose growth NVML's stand-in sees."""

import ctypes
import os
from types import SimpleNamespace

from memwatch.units import MIB

CONTEXT_BYTES = 520 * MIB
UNAVAILABLE = 2**64 - 1


class Tensor:
    """Its own storage, too."""

    def __init__(self, machine, size):
        self._machine, self._size, self.device = machine, size, "cuda:0"
        machine.next_address += size + 4096
        self._address = machine.next_address - size

    def untyped_storage(self):
        return self

    def data_ptr(self):
        return self._address

    def nbytes(self):
        return self._size

    def __del__(self):
        self._machine.allocated -= self._size


class Machine:
    """One visible device, cuda:0, which is the driver's GPU 5."""

    GPU = 5

    def __init__(self, nvml):
        self._nvml = nvml
        self.listed_pid = os.getpid()
        self.neighbours = []
        self.hide_sizes = False
        self.allocated = self.peak = self.reserved = self.outside = self.pool_free = 0
        self.next_address = 1 << 40
        self.on_growth = lambda size: None
        self.deny(processes=False, memory=False)
        self.torch = SimpleNamespace(Tensor=Tensor, uint8=None, empty=lambda size, **_: self.allocate(size))
        self.torch.cuda = SimpleNamespace(
            is_initialized=lambda: self.outside > 0,
            device_count=lambda: 1,
            get_device_properties=lambda index: SimpleNamespace(
                uuid=f"00000000-0000-0000-0000-{self.GPU:012}"
            ),
            memory_stats_as_nested_dict=self._stats,
            memory_reserved=lambda index: self.reserved,
            reset_peak_memory_stats=lambda index: setattr(self, "peak", self.allocated),
            get_allocator_backend=lambda: "native",
            memory_snapshot=lambda: [
                {"device": 0, "segment_pool_id": (0, 1), "total_size": self.pool_free, "allocated_size": 0}
            ],
            empty_cache=self._empty_cache,
        )
        self.publish()

    def deny(self, processes, memory):
        ctypes.c_int.in_dll(self._nvml, "deny_processes").value = processes
        ctypes.c_int.in_dll(self._nvml, "deny_memory").value = memory

    def allocate(self, size):
        self.outside = self.outside or CONTEXT_BYTES
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        growth = max(0, _segments(self.allocated) + self.pool_free - self.reserved)
        self.reserved += growth
        self.on_growth(growth)
        self.publish()
        return Tensor(self, size)

    def take_outside(self, size):
        self.outside += size
        self.publish()

    def capture_graph(self, size):
        self.pool_free += size
        self.reserved += size
        self.publish()

    def publish(self):
        ours = [(self.listed_pid, self.outside + self.reserved)] if self.outside else []
        entries = [*self.neighbours, *ours]
        pids = (ctypes.c_uint32 * 16 * 8).in_dll(self._nvml, "pids")[self.GPU]
        sizes = (ctypes.c_uint64 * 16 * 8).in_dll(self._nvml, "sizes")[self.GPU]
        for slot, (pid, size) in enumerate([*entries, (0, 0)]):
            pids[slot], sizes[slot] = pid, UNAVAILABLE if self.hide_sizes else size
        (ctypes.c_uint64 * 8).in_dll(self._nvml, "used")[self.GPU] = sum(size for _, size in entries)

    def _stats(self, index):
        allocated = {"all": {"current": self.allocated, "peak": self.peak}}
        return {"allocated_bytes": allocated, "reserved_bytes": {"all": {"current": self.reserved}}}

    def _empty_cache(self):
        self.reserved = _segments(self.allocated) + self.pool_free
        self.publish()


def _segments(size):
    return -(-size // (2 * MIB)) * 2 * MIB
