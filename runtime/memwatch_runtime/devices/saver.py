"""A guard around torch-memory-saver, the library that unmaps GPU memory and keeps its addresses."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memwatch_runtime.devices.preload import OBSTACLE_VARIABLE, SAVER
from memwatch_runtime.ipc.messages import Tag


class MemorySaver:
    """Allocates, pauses and resumes tagged GPU memory, and tracks each tag's size and state.

    The library ends the process on a second pause, on resuming what is not paused, and on resuming without
    enough memory, and it ignores a misspelt tag. This class therefore skips repeated calls, and its callers
    check for room before they resume.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._library: Any = None
        #: The reason why nothing can be paused, or None. With a reason, the server runs without the library.
        self.obstacle = None
        if SAVER in os.environ.get("LD_PRELOAD", ""):
            from torch_memory_saver import torch_memory_saver

            self._library = torch_memory_saver
        else:
            self.obstacle = os.environ.get(OBSTACLE_VARIABLE, "torch-memory-saver was not preloaded")
        #: The size of each tag's segments.
        self.reserved: Counter[Tag] = Counter()
        self.paused: set[Tag] = set()

    @contextmanager
    def region(self, tag: Tag) -> Iterator[None]:
        """Tags what the block allocates. Allocate no temporary in it: its pool never frees a block."""
        if self._library is None:
            yield
            return
        if tag in self.paused:
            raise RuntimeError(f"{tag} is paused, and PyTorch could hand out one of its unmapped blocks")
        with self._library.region(tag=tag), self._counting(tag):
            yield

    @contextmanager
    def capture(self, graph: Any, pool: Any, stream: Any) -> Iterator[None]:
        """Captures the block into `graph`, and tags the graph's memory as "cuda_graph"."""
        # The mode is "thread_local" because the recorder's thread reads the allocator during a capture.
        options = {"pool": pool, "stream": stream, "capture_error_mode": "thread_local"}
        if self._library is None:
            capturing = torch.cuda.graph(graph, **options)
        else:
            capturing = self._library.cuda_graph(graph, **options, tag="cuda_graph")
        # Counting starts second, since beginning a capture empties the allocator's cache.
        with capturing, self._counting("cuda_graph"):
            yield

    def pause(self, tag: Tag) -> None:
        if tag not in self.paused:
            torch.cuda.synchronize(self._index)  # The library would otherwise unmap under running kernels.
            self._library.pause(tag)
            self.paused.add(tag)

    def resume(self, tag: Tag) -> None:
        if tag in self.paused:
            self._library.resume(tag)
            self.paused.remove(tag)

    @contextmanager
    def _counting(self, tag: Tag) -> Iterator[None]:
        before = torch.cuda.memory_reserved(self._index)
        yield
        self.reserved[tag] += torch.cuda.memory_reserved(self._index) - before
