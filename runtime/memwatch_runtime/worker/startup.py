"""Builds an engine, one measured step after another."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec
import torch
from torch import Tensor

from memwatch import Recorder
from memwatch.errors import MemwatchError
from memwatch.units import format_bytes
from memwatch_kernels.attention.base import AttentionShape
from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS, pages_for
from memwatch_models.decoder import Decoder
from memwatch_models.weights import Checkpoint, Loader, RandomWeights, Source
from memwatch_runtime.devices.base import Device, Dtypes, Region
from memwatch_runtime.kv.pages import OWNERS
from memwatch_runtime.kv.pool import KvGroup, KvPool
from memwatch_runtime.messages import Load, Progress, Ready, Sampling, StepPlan
from memwatch_runtime.scheduler import Request, Scheduler
from memwatch_runtime.worker.batches import filler
from memwatch_runtime.worker.engine import Engine
from memwatch_runtime.worker.graphs import DecodeGraphs
from memwatch_runtime.worker.runner import Runner
from memwatch_runtime.worker.sampler import sample
from memwatch_runtime.worker.sizing import pool_pages


class Startup:
    def __init__(
        self, load: Load, device: Device, recorder: Recorder, report: Callable[[Progress], None]
    ) -> None:
        self._load, self._device, self._recorder, self._report = load, device, recorder, report
        config, settings = load.config, load.settings
        self._dtypes: Dtypes = device.dtypes(settings.dtype, config.dtype)
        self._max_running = settings.max_running_requests or device.defaults.max_running_requests
        self._chunk = settings.chunked_prefill_size or device.defaults.chunked_prefill_size
        self._context = settings.context_length or config.context_length
        self._shapes = [
            AttentionShape(config.heads, config.kv_heads, config.head_size, group.window)
            for group in config.groups
        ]

    def run(self) -> tuple[Engine, Ready]:
        device, config, settings = self._device, self._load.config, self._load.settings
        for region in get_args(Region):
            if region != "kv":  # Which is claimed page by page.
                self._recorder.own(region, partial(device.tensors, region))
        with self._step("weights", "baseline/model"):
            model = self._load_model()
        with self._step("attention", "workspace"):
            backend, backends = device.attention(
                settings.attention_backend, self._shapes, self._dtypes, self._max_running
            )
            logits = device.allocate("logits", (self._max_running, config.vocab_size), torch.float32)
        with self._step("kv", "baseline/model"):
            pool, tensors = self._create_pool()
        pool_tokens = pool.groups[0].pages * PAGE_TOKENS
        context = min(self._context, pool_tokens)
        runner, graphs = Runner(model, config.groups, backends, tensors, logits), None
        with self._step("warm-up", "baseline/kernels"):
            self._warm_up(runner)
        if device.defaults.graphs and not settings.disable_cuda_graph:
            with self._step("graphs", "graphs"):
                graphs = DecodeGraphs(runner, device, pages_for(context))
        self._recorder.describe(
            **msgspec.structs.asdict(settings)
            | {"device": device.description, "attention_backend": backend, "torch": str(torch.__version__)}
            | {"context_length": context, "max_total_tokens": pool_tokens}
            | {"max_running_requests": self._max_running, "chunked_prefill_size": self._chunk}
        )
        summary = (
            f"{device.description}; {backend} attention; KV for {pool_tokens:,} tokens "
            f"({format_bytes(sum(tensor.nbytes for tensor in tensors))}); context {context:,}"
        )
        scheduler = Scheduler(
            pool, self._max_running, self._chunk, lambda size: self._recorder.event("preemption", nbytes=size)
        )
        return Engine(scheduler, runner, graphs, self._recorder), Ready(context, self._max_running, summary)

    @contextmanager
    def _step(self, name: str, owner: str) -> Iterator[None]:
        self._report(Progress(name))
        with self._recorder.startup(name, owner):
            yield
            self._device.settle()

    def _load_model(self) -> Decoder:
        load, dtypes = self._load, self._dtypes
        source: Source
        if load.settings.load_format == "dummy":
            source = RandomWeights(getattr(torch, load.config.dtype))
        else:
            source = Checkpoint(Path(load.folder), lambda *count: self._report(Progress("weights", *count)))
        loader = Loader(source, partial(self._device.allocate, "weights"), dtypes.weights)
        return Decoder(self._device.ops, loader, load.config, dtypes.compute)

    def _create_pool(self) -> tuple[KvPool, list[Tensor]]:
        """A page's layers lie together, so that a page is one range of memory with one owner."""
        device, groups, dtype = self._device, self._load.config.groups, self._dtypes.kv
        shapes = [(len(g.layers), *shape.page_shape()) for g, shape in zip(groups, self._shapes, strict=True)]
        sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        asked = self._load.settings.max_total_tokens
        pages = pool_pages(
            asked, sum(sizes), device.available_bytes(), self._context, self._max_running, device.defaults
        )
        if pages * PAGE_TOKENS < (self._load.settings.context_length or 0):
            raise MemwatchError(
                f"--context-length {self._context} is over the KV pool's {pages * PAGE_TOKENS} tokens; "
                "lower it, or raise --max-total-tokens"
            )
        pool = KvPool([KvGroup(pages, size, group.window) for size, group in zip(sizes, groups, strict=True)])
        tensors = [device.allocate("kv", (pages + 1, *shape), dtype) for shape in shapes]
        for tensor, allocator in zip(tensors, pool.allocators, strict=True):
            tensor[NULL_PAGE].zero_()
            self._recorder.own_pool(tensor, OWNERS, allocator.states.copy)
        return pool, tensors

    def _warm_up(self, runner: Runner) -> None:
        """Loads the kernels that requests will need, so that their cost is not taken for growth."""
        groups = len(self._shapes)
        everything = Sampling(
            1, 1.0, 0.9, 5, 0.1, frequency_penalty=1, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1
        )
        for pieces in ([filler(groups, 2 * PAGE_TOKENS)], [filler(groups)] * min(2, self._max_running)):
            sample(runner.run(StepPlan(pieces)), [Request(-1, [0, 0], 1, everything) for _ in pieces])
