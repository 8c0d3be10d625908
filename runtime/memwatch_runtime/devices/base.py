"""What the worker needs of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from memwatch.probes.machine import Amount
from memwatch_kernels.attention.base import Attention, AttentionShape
from memwatch_kernels.ops import Ops
from memwatch_runtime.ipc.messages import Tag
from memwatch_runtime.settings import BackendName, DtypeName

Region = Literal["weights", "kv", "logits", "graphs", "workspace", "vision/weights", "communication"]
#: What pausing each tag releases.
REGIONS: dict[Tag, tuple[Region, ...]] = {
    "weights": ("weights", "vision/weights"),
    "kv_cache": ("kv",),
    "cuda_graph": ("graphs", "logits", "workspace"),
}


@dataclass(frozen=True)
class Dtypes:
    #: None keeps each weight as it is stored.
    weights: torch.dtype | None
    compute: torch.dtype
    kv: torch.dtype


@dataclass(frozen=True)
class Defaults:
    max_running_requests: int
    chunked_prefill_size: int
    #: If set, and no budget was chosen, the KV pool is at most this, unless one whole context needs more,
    #: and at most half of what is left.
    kv_bytes: int | None
    graphs: bool
    #: How many of an image's tiles are encoded in one step.
    image_tiles: int
    #: Left unplanned, for libraries that load late and for the allocator's slack.
    headroom_bytes: int
    #: Whether Python's objects and the pixels count against the budget too.
    is_host: bool
    #: A tensor's size in the ledger is a multiple of this.
    alignment: int


class Device(Protocol):
    torch_device: torch.device
    description: str
    #: The `torch.distributed` back end for its tensors.
    collectives: str
    defaults: Defaults
    ops: Ops
    #: How many ranks use this device, and how many this machine's memory.
    sharers: int
    host_sharers: int
    #: Why `release` cannot work, if that is so.
    cannot_pause: str | None

    def dtypes(self, asked: DtypeName, stored: str) -> Dtypes: ...

    def allocate(self, region: Region, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros that live as long as the worker."""

    def staging_buffer(self, size: int) -> Tensor:
        """Host bytes from which this device can be uploaded to quickly."""

    def tensors(self, region: Region) -> list[Tensor]:
        """Tensors that between them cover all that the region has handed out."""

    def capacity(self) -> Amount: ...

    def available(self) -> Amount:
        """What all processes together could still take."""

    def held_bytes(self) -> int:
        """This process's total, which the budget caps."""

    def limit(self, budget: int) -> None:
        """Sets the budget. Where the allocator can enforce it, it does."""

    def room_bytes(self) -> int:
        """What is left under the budget, or less until `settle`. Cheap enough for every step."""

    def tagged_bytes(self, tag: Tag) -> int:
        """The most that the tag's regions can hold, and so what `restore` needs."""

    def release(self, tag: Tag) -> None:
        """Gives the tag's memory back. Its tensors keep their addresses, but must not be used."""

    def restore(self, tag: Tag) -> None:
        """Makes them usable again, as zeros. The caller has checked that there is room."""

    def discard(self, rows: Tensor) -> None:
        """Part of a region is no longer needed.

        A device that can, gives its memory back until it is written.
        """

    def attention(
        self, asked: BackendName, shapes: Sequence[AttentionShape], dtypes: Dtypes, max_batch: int
    ) -> tuple[str, list[Attention]]:
        """The back end's name, and an instance of it for each layer group."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that repeats `step`, which reads and writes only fixed tensors."""

    def forget_captures(self) -> None:
        """Frees the graphs' pool. No function that `capture` returned may be left."""

    def settle(self) -> None:
        """Waits for the device, and gives back the memory that its allocator has cached."""
