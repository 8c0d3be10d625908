"""The collectives among the ranks of one replica, on `torch.distributed`."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, PrefixStore, TCPStore  # type: ignore[attr-defined]

from memwatch.analysis.oom import is_out_of_memory
from memwatch_models.sharding import Collective
from memwatch_runtime.devices.base import Device
from memwatch_runtime.settings import Topology
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.errors import PeerLostError, UnrecoverableOomError

# Followers wait in a collective for as long as the server is idle. Stalls are the watchdog's job.
_TIMEOUT = timedelta(days=3650)
# Most messages fit in this many bytes together with their length, and so take one broadcast.
_HEAD_BYTES = 4096
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed in torch 2.13.


class TPGroup:
    """One replica's tensor-parallel group.

    The model's tensors go over the device's own back end. Plans, pixels and votes are host bytes, and go over
    `host_group`, which always uses gloo.
    """

    def __init__(self, global_rank: int, size: int, activity: Activity, host_group: Any = None) -> None:
        self.global_rank, self.rank, self.size = global_rank, global_rank % size, size
        self._activity, self._host_group = activity, host_group

    @classmethod
    def join(
        cls,
        rank: int,
        topology: Topology,
        address: str | None,
        listener: int | None,
        device: Device,
        activity: Activity,
    ) -> "TPGroup":
        """Meets the replica's other ranks at `address`, which is a file's path or HOST:PORT.

        `listener` is the socket on which this rank serves the store at HOST:PORT, if it is the one that does.
        """
        replica, tp_rank = divmod(rank, topology.tp_size)
        if address is None:
            return cls(rank, topology.tp_size, activity)
        store: FileStore | TCPStore
        if topology.nodes == 1:
            store = FileStore(address)
        else:
            host, _, port = address.rpartition(":")
            serves = listener is not None
            store = TCPStore(host, int(port), None, serves, wait_for_workers=False, master_listen_fd=listener)
        store.set_timeout(_TIMEOUT)
        _call(
            activity,
            dist.init_process_group,
            device.collectives,
            store=PrefixStore(f"replica{replica}", store),
            rank=tp_rank,
            world_size=topology.tp_size,
            timeout=_TIMEOUT,
            device_id=device.torch_device if device.collectives == "nccl" else None,
        )
        host_group = _call(activity, dist.new_group, backend="gloo", timeout=_TIMEOUT)
        group = cls(rank, topology.tp_size, activity, host_group)
        group.all_reduce(torch.zeros(1, device=device.torch_device))  # NCCL allocates at its first use.
        return group

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place, and returns it."""
        if self.size > 1:
            _call(self._activity, dist.all_reduce, x)
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Returns every rank's `x`, in order of rank."""
        parts = x.new_empty(self.size, *x.shape)
        _call(self._activity, _all_gather, parts.view(-1), x.view(-1))
        return list(parts)

    def join_without_data(self, collectives: Iterable[Collective], buffer: Tensor) -> None:
        """Takes part in these collectives without allocating, for a rank that has run out of memory.

        `buffer` has bytes enough for the largest: on the host for broadcasts, and otherwise on the device.
        What the other ranks compute from the results must be thrown away.
        """
        for kind, values, dtype in collectives:
            if kind == "broadcast":
                self.broadcast(buffer[:values])
                continue
            typed = buffer.view(dtype)
            ours = typed.narrow(0, 0, values).zero_()
            if kind == "all_reduce":
                self.all_reduce(ours)
            else:
                _call(self._activity, _all_gather, typed.narrow(0, values, self.size * values), ours)

    def all_reduce_min(self, value: int) -> int:
        """Returns the minimum of the ranks' values."""
        values = torch.tensor([int(value)])
        if self.size > 1:
            _call(self._activity, dist.all_reduce, values, dist.ReduceOp.MIN, self._host_group)
        return int(values)

    def broadcast(self, host_bytes: Tensor) -> None:
        """Overwrites every follower's tensor with the leader's."""
        if self.size > 1:
            _call(self._activity, dist.broadcast, host_bytes, 0, self._host_group)

    def send(self, data: bytes) -> None:
        """Broadcasts a message of any length from the leader. Every follower must call `receive`."""
        whole = bytearray((len(data).to_bytes(4) + data).ljust(_HEAD_BYTES))
        first, rest = torch.frombuffer(whole, dtype=torch.uint8).tensor_split([_HEAD_BYTES])
        self.broadcast(first)
        if len(rest):
            self.broadcast(rest)

    def receive(self) -> bytes:
        """Waits for the leader's next `send`, and returns its message."""
        first = bytearray(_HEAD_BYTES)
        self.broadcast(torch.frombuffer(first, dtype=torch.uint8))
        end = 4 + int.from_bytes(first[:4])
        if rest := bytearray(max(0, end - _HEAD_BYTES)):
            self.broadcast(torch.frombuffer(rest, dtype=torch.uint8))
        return bytes(first[4:end] + rest)


def _call(activity: Activity, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Runs a collective where the watchdog can see it, and turns its failure into one of our errors."""
    activity.enter_collective()
    try:
        return collective(*arguments, **options)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UnrecoverableOomError(str(error)) from error
        raise PeerLostError(str(error).partition("\n")[0]) from error
    finally:
        activity.leave_collective()
