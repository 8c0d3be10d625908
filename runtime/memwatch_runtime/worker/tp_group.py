"""The ranks of one replica, on `torch.distributed`."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, PrefixStore, TCPStore  # type: ignore[attr-defined]

from memwatch.analysis.oom import is_out_of_memory
from memwatch_models.sharding import Exchange
from memwatch_runtime.devices.base import Device
from memwatch_runtime.settings import Topology
from memwatch_runtime.worker.activity import Activity, PeerLostError, StrandedError

# Followers wait in a collective for as long as the server is idle. Stalls are the watchdog's job.
_PATIENCE = timedelta(days=3650)
# Most orders fit in this, with their length, and so take one broadcast.
_FIRST_BYTES = 4096
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed in torch 2.13.


class TPGroup:
    """Control always goes as host bytes over gloo; tensors go over the device's own back end."""

    def __init__(self, global_rank: int, size: int, activity: Activity) -> None:
        self.global_rank, self.rank, self.size, self._activity = (
            global_rank,
            global_rank % size,
            size,
            activity,
        )
        #: Bytes on the device, and on the host, with which this rank can always take part in a collective.
        self.spare = self.staging = torch.empty(0, dtype=torch.uint8)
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
    ) -> "TPGroup":
        """`listener` is the socket on which this rank is to serve a store at a HOST:PORT `address`."""
        replica, tp_rank = divmod(rank, topology.tp_size)
        group = cls(rank, topology.tp_size, activity)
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
        parts = x.new_empty(self.size, *x.shape)
        self._call(_all_gather, parts.view(-1), x.view(-1))
        return list(parts)

    def stand_in(self, exchanges: Iterable[Exchange]) -> None:
        """Takes part with zeros, allocating nothing.

        What the others compute from them must be thrown away.
        """
        for kind, values, dtype in exchanges:
            if kind == "share":
                self.share(self.staging[:values])
                continue
            spare = self.spare.view(dtype)
            ours = spare.narrow(0, 0, values).zero_()
            if kind == "all_reduce":
                self.all_reduce(ours)
            else:
                self._call(_all_gather, spare.narrow(0, values, self.size * values), ours)

    def least(self, value: int) -> int:
        values = torch.tensor([int(value)])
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
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise StrandedError(str(error)) from error
            raise PeerLostError(str(error).partition("\n")[0]) from error
        finally:
            self._activity.doing = before
