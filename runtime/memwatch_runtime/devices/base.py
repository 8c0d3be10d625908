"""What the worker needs of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from memwatch_kernels.attention.base import Attention, AttentionShape
from memwatch_kernels.ops import Ops
from memwatch_runtime.settings import BackendName, DtypeName

Region = Literal["weights", "kv", "logits", "graphs", "workspace", "vision/weights"]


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
    #: The share of the available memory, after the weights, that the KV pool may take by default.
    kv_share: float
    #: And its limit in bytes, if any, unless one whole context needs more.
    kv_bytes: int | None
    graphs: bool
    #: How many of an image's tiles are encoded in one step.
    image_pieces: int


class Device(Protocol):
    torch_device: torch.device
    description: str
    #: The `torch.distributed` back end for its tensors.
    collectives: str
    defaults: Defaults
    ops: Ops

    def dtypes(self, asked: DtypeName, stored: str) -> Dtypes: ...

    def allocate(self, region: Region, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros that live as long as the worker."""

    def staging_buffer(self, size: int) -> Tensor:
        """Host bytes from which this device can be uploaded to quickly."""

    def tensors(self, region: Region) -> list[Tensor]:
        """Tensors that between them cover all that the region has handed out."""

    def available_bytes(self) -> int:
        """What could still be allocated without harm to this process or its neighbours."""

    def attention(
        self, asked: BackendName, shapes: Sequence[AttentionShape], dtypes: Dtypes, max_batch: int
    ) -> tuple[str, list[Attention]]:
        """The back end's name, and an instance of it for each layer group."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that repeats `step`, which reads and writes only fixed tensors."""

    def settle(self) -> None:
        """Waits for the device, and gives back the memory that start-up freed."""
