"""The ranks of one replica, on `torch.distributed`."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, PrefixStore, TCPStore  # type: ignore[attr-defined]

from memwatch_runtime.devices.base import Device
from memwatch_runtime.settings import Topology
from memwatch_runtime.worker.activity import Activity, PeerLostError

# Followers wait in a collective for as long as the server is idle. Stalls are the watchdog's job.
_PATIENCE = timedelta(days=3650)
# Most orders fit in this, with their length, and so take one broadcast.
_FIRST_BYTES = 4096


class Group:
    """Control always goes as host bytes over gloo; tensors go over the device's own back end."""

    def __init__(self, rank: int, size: int, activity: Activity) -> None:
        self.rank, self.size, self._activity = rank, size, activity
        self._control: Any = None

    @classmethod
    def join(
        cls,
        rank: int,
        topology: Topology,
        address: str | None,
        listener: int | None,
        device: Device,
        activity: Activity,
    ) -> "Group":
        """`listener` is the socket on which this rank is to serve a store at a HOST:PORT `address`."""
        replica, tp_rank = divmod(rank, topology.tp_size)
        group = cls(tp_rank, topology.tp_size, activity)
        if address is None:
            return group
        store: FileStore | TCPStore
        if topology.nodes == 1:
            store = FileStore(address)
        else:
            host, _, port = address.rpartition(":")
            serves = listener is not None
            store = TCPStore(host, int(port), None, serves, wait_for_workers=False, master_listen_fd=listener)
        store.set_timeout(_PATIENCE)
        group._call(
            dist.init_process_group,
            device.collectives,
            store=PrefixStore(f"replica{replica}", store),
            rank=tp_rank,
            world_size=group.size,
            timeout=_PATIENCE,
            device_id=device.torch_device if device.collectives == "nccl" else None,
        )
        group._control = group._call(dist.new_group, backend="gloo", timeout=_PATIENCE)
        group.all_reduce(torch.zeros(1, device=device.torch_device))  # NCCL allocates at its first use.
        return group

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            self._call(dist.all_reduce, x)
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size, *x.shape))
        self._call(dist.all_gather, parts, x)
        return parts

    def least(self, value: int) -> int:
        values = torch.tensor([value])
        if self.size > 1:
            self._call(dist.all_reduce, values, dist.ReduceOp.MIN, self._control)
        return int(values)

    def share(self, host_bytes: Tensor) -> None:
        """Overwrites every follower's tensor with the leader's."""
        if self.size > 1:
            self._call(dist.broadcast, host_bytes, 0, self._control)

    def send(self, data: bytes) -> None:
        whole = bytearray((len(data).to_bytes(4) + data).ljust(_FIRST_BYTES))
        first, rest = torch.frombuffer(whole, dtype=torch.uint8).tensor_split([_FIRST_BYTES])
        self.share(first)
        if len(rest):
            self.share(rest)

    def receive(self) -> bytes:
        first = bytearray(_FIRST_BYTES)
        self.share(torch.frombuffer(first, dtype=torch.uint8))
        end = 4 + int.from_bytes(first[:4])
        if rest := bytearray(max(0, end - _FIRST_BYTES)):
            self.share(torch.frombuffer(rest, dtype=torch.uint8))
        return bytes(first[4:end] + rest)

    def _call(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        before, self._activity.doing = self._activity.doing, "a collective"
        self._activity.collectives += 1
        try:
            return collective(*arguments, **options)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerLostError(str(error).partition("\n")[0]) from error
        finally:
            self._activity.doing = before
