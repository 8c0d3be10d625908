"""Lets a step begin only if its predicted peak is within the budget."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from memwatch import Recorder
from memwatch.units import MIB
from memwatch_kernels.pages import PAGE_TOKENS
from memwatch_runtime.devices.base import Device
from memwatch_runtime.ipc.messages import EncoderStep, StepPlan
from memwatch_runtime.scheduler.kv.pages import FREE

_HUGE_PAGE_BYTES = 2 * MIB
_FREE_RUN = re.compile(bytes([FREE]) + b"+")


@dataclass(frozen=True)
class Peaks:
    """The temporaries of the largest steps, and what those were."""

    step_bytes: int
    tokens: int
    rows: int
    encoder_bytes: int = 0
    pixel_bytes: int = 1


class NoRoomError(MemoryError):
    """On the worker's own device. A plain `MemoryError` is the host's."""


def require(device: Device, size: int) -> None:
    """Raises `NoRoomError`, in the words of PyTorch's allocators, unless the budget has this much room."""
    if device.room_bytes() < size:
        raise NoRoomError(f"the budget has no room: tried to allocate {size} bytes")


class StepAdmission:
    """The plan leaves room for the largest step, so this refuses one only once something unplanned has
    grown.
    """

    def __init__(
        self,
        peaks: Peaks,
        pools: Sequence[Tensor],
        states: Sequence[bytearray],
        device: Device,
        recorder: Recorder,
    ) -> None:
        self._peaks, self._pools, self._states = peaks, pools, states
        self._device, self._recorder = device, recorder
        #: What a page adds to the total when it is first written. A GPU's pool is all there from the start.
        self._page_bytes = sum(pool[0].nbytes for pool in pools) * device.defaults.is_host

    def admit_step(self, plan: StepPlan) -> None:
        peaks, tokens = self._peaks, plan.token_count
        rows = sum(piece.samples + piece.scored[1] - piece.scored[0] for piece in plan.requests)
        share = max(tokens / peaks.tokens, min(1, rows / peaks.rows))
        pages = tokens // PAGE_TOKENS + len(plan.requests)
        rounding = _HUGE_PAGE_BYTES * len(self._pools) * bool(self._page_bytes)
        self._admit(int(peaks.step_bytes * share), pages * self._page_bytes + rounding)

    def admit_encoding(self, work: EncoderStep) -> None:
        pixel_bytes = math.prod(work.image.shape) // work.image.tiles * work.count
        kv_bytes = len(work.pages) * self._pools[-1][0].nbytes * self._device.defaults.is_host
        self._admit(self._peaks.encoder_bytes * pixel_bytes // self._peaks.pixel_bytes, kv_bytes)

    def relieve(self) -> None:
        """Gives back the free pages of the pool, on a device that can."""
        for pool, states in zip(self._pools, self._states, strict=True):
            for run in _FREE_RUN.finditer(states):
                self._device.discard(pool[run.start() : run.end()])
        self._device.settle()

    def _admit(self, temporaries: int, kv_bytes: int) -> None:
        if self._device.room_bytes() >= temporaries + kv_bytes:
            return
        # That counted the allocator's cache, and pages that are in the
        # total already. This is exact, but slow.
        self._device.settle()
        ledger = self._recorder.ledger(str(self._device.torch_device))
        held = sum(size for owner, size in ledger.owners.items() if owner.startswith("kv/"))
        require(self._device, temporaries + min(kv_bytes, sum(pool.nbytes for pool in self._pools) - held))
