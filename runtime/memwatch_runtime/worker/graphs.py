"""Decode steps as captured graphs: one for each of a few batch sizes, all over the same buffers."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from memwatch_kernels.attention.base import PagedBatch
from memwatch_runtime.budget.shapes import graph_sizes
from memwatch_runtime.devices.base import Device
from memwatch_runtime.ipc.messages import ScheduledRequest, StepPlan
from memwatch_runtime.worker.batches import Inputs, filler, host_inputs
from memwatch_runtime.worker.model_runner import ModelRunner


class DecodeGraphs:
    def __init__(self, runner: ModelRunner, device: Device, max_pages: int, max_cross_pages: int) -> None:
        """Those are the longest page tables that a request can have."""
        self._runner, self._device, self.sizes = runner, device, graph_sizes(len(runner.logits))
        largest = self.sizes[-1]

        def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
            return device.allocate("graphs", shape, dtype)

        longs, ints = partial(buffer, torch.int64, largest), partial(buffer, torch.int32)

        def batch(width: int, fills: bool) -> PagedBatch:
            table, starts, counts = (
                ints(largest, width),
                ints(largest + 1),
                ints(largest, width if fills else 1),
            )
            return PagedBatch(starts, ints(largest), table, longs(), longs(), ints(largest), counts)

        self._groups = len(runner.backends) - runner.cross
        batches = [batch(max_pages, False) for _ in range(self._groups)]
        batches += [batch(max_cross_pages, True)] if runner.cross else []
        self._buffers = Inputs(longs(), longs(3), buffer(torch.bool, largest, 1), batches)
        self._replays: dict[int, Callable[[], None]] = {}

    def capture(self) -> None:
        """Over the runner's present KV pool."""
        # Largest first: the graphs share a pool, and the smaller ones then fit in blocks that it has.
        for size in reversed(self.sizes):
            self._replays[size] = self._device.capture(partial(self._runner.decode, self._load([], size)))

    def drop(self) -> None:
        self._replays.clear()
        self._device.forget_captures()

    def covers(self, plan: StepPlan) -> bool:
        return plan.is_decode and len(plan.requests) <= self.sizes[-1]

    def run(self, plan: StepPlan, tokens: Tensor | None = None) -> Tensor:
        """`tokens`, which are on the device, take the place of the plan's."""
        size = self.sizes[bisect_left(self.sizes, len(plan.requests))]
        inputs = self._load(plan.requests, size)
        if tokens is not None:
            inputs.tokens[: len(tokens)] = tokens
        self._replays[size]()
        return self._runner.logits[: len(plan.requests)]

    def _load(self, pieces: list[ScheduledRequest], size: int) -> Inputs:
        """Fills the buffers' first `size` rows, padding the batch, and plans attention over them."""
        host = host_inputs(pieces + [filler(self._groups)] * (size - len(pieces)), self._runner.cross)
        resident = Inputs(
            _fill(self._buffers.tokens, host.tokens),
            _fill(self._buffers.positions, host.positions),
            _fill(self._buffers.after_image, host.after_image),
            [
                PagedBatch(*map(_fill, *pair))
                for pair in zip(self._buffers.batches, host.batches, strict=True)
            ],
        )
        self._runner.prepare(host, resident, graph=True)
        return resident


def _fill(buffer: Tensor, values: Tensor) -> Tensor:
    """Returns the rows that were written, at the buffer's full width. Stale columns are never read."""
    buffer[tuple(map(slice, values.shape))].copy_(
        values.pin_memory() if buffer.is_cuda else values, non_blocking=True
    )
    return buffer[: len(values)]
