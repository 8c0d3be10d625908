"""Builds a rank, one measured step after another. Every rank of a replica takes the same steps."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec
import torch
from torch import Tensor

from memwatch import Recorder
from memwatch.errors import MemwatchError
from memwatch.units import MIB, format_bytes
from memwatch_kernels.attention.base import AttentionShape
from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS, pages_for
from memwatch_models.decoder import Decoder
from memwatch_models.layers import Kit
from memwatch_models.sharding import shard_of
from memwatch_models.vision import vision_family
from memwatch_models.vision.base import load_tower
from memwatch_models.weights import Checkpoint, Loader, RandomWeights, Source
from memwatch_runtime.devices.base import Device, Region
from memwatch_runtime.image_queue import ImageQueue
from memwatch_runtime.kv.pages import OWNERS
from memwatch_runtime.kv.pool import KvGroup, KvPool
from memwatch_runtime.messages import Load, Progress, Prompt, Ready, Sampling
from memwatch_runtime.request import Request
from memwatch_runtime.scheduler import Scheduler
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.batches import filler
from memwatch_runtime.worker.executor import Executor
from memwatch_runtime.worker.graphs import DecodeGraphs
from memwatch_runtime.worker.group import Group
from memwatch_runtime.worker.runner import Runner
from memwatch_runtime.worker.sampler import sample
from memwatch_runtime.worker.sizing import pool_pages
from memwatch_runtime.worker.vision import Vision


@dataclass(frozen=True)
class Rank:
    executor: Executor
    #: A follower uses only its pool's page states, which it copies from the leader's.
    scheduler: Scheduler
    ready: Ready


class Startup:
    def __init__(
        self,
        load: Load,
        folder: Path,
        device: Device,
        group: Group,
        recorder: Recorder,
        activity: Activity,
        report: Callable[[Progress], None],
    ) -> None:
        config, settings = load.config, load.settings
        self._config, self._settings, self._folder = config, settings, folder
        self._device, self._group, self._report = device, group, report
        self._recorder, self._activity = recorder, activity
        self._dtypes = device.dtypes(settings.dtype, config.dtype)
        self._max_running = settings.max_running_requests or device.defaults.max_running_requests
        self._chunk = settings.chunked_prefill_size or device.defaults.chunked_prefill_size
        self._context = settings.context_length or config.context_length
        self._shard = shard = shard_of(config, group.rank, group.size, group.all_reduce, group.all_gather)
        self._shapes = [
            AttentionShape(len(shard.heads), len(shard.kv_heads), config.head_size, g.window)
            for g in config.groups
        ]

    def run(self) -> Rank:
        device, config, settings = self._device, self._config, self._settings
        for region in get_args(Region):
            if region != "kv":  # Which is claimed page by page.
                self._recorder.own(region, partial(device.tensors, region))
        model, vision = self._load_weights()
        with self._step("attention", "workspace"):
            backend, backends = device.attention(
                settings.attention_backend, self._shapes, self._dtypes, self._max_running
            )
            logits = device.allocate("logits", (self._max_running, config.vocab_size), torch.float32)
        with self._step("kv", "baseline/model"):
            pool, tensors = self._create_pool()
        pool_tokens = pool.groups[0].pages * PAGE_TOKENS
        context = min(self._context, pool_tokens)
        runner, graphs = Runner(model, config.groups, backends, tensors, logits, self._activity), None
        with self._step("warm-up", "baseline/kernels"):
            self._warm_up(runner, vision)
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
        embedding_bytes = config.hidden_size * self._dtypes.compute.itemsize
        images = ImageQueue(settings.vision_cache_mib * MIB // embedding_bytes, device.defaults.image_pieces)
        scheduler = Scheduler(
            pool,
            images,
            self._max_running,
            self._chunk,
            lambda size: self._recorder.event("preemption", nbytes=size),
        )
        ready = Ready(context, self._max_running, pool_tokens, images.capacity, summary)
        return Rank(Executor(runner, graphs, vision, self._recorder, self._activity), scheduler, ready)

    @contextmanager
    def _step(self, name: str, owner: str) -> Iterator[None]:
        self._report(Progress(name))
        with self._recorder.startup(name, owner):
            yield
            self._device.settle()

    def _load_weights(self) -> tuple[Decoder, Vision | None]:
        config, device, dtypes, vision = self._config, self._device, self._dtypes, None
        source: Source
        with self._step("weights", "baseline/model"):
            if self._settings.load_format == "dummy":
                source = RandomWeights(getattr(torch, config.dtype))
            else:
                source = Checkpoint(self._folder, lambda *count: self._report(Progress("weights", *count)))
            load = Loader(source, partial(device.allocate, "weights"), dtypes.weights)
            model = Decoder(Kit(config, self._shard, device.ops, load), dtypes.compute)
        if config.vision is not None:
            with self._step("vision", "baseline/vision"):
                family = vision_family(self._folder, config.vision, self._settings.max_encoder_tokens)
                load = Loader(source, partial(device.allocate, "vision/weights"), dtypes.weights)
                tower = load_tower(family.build_tower, device.ops, load, dtypes.compute)
                vision = Vision(
                    family, tower, dtypes.compute, device, self._group, self._recorder, self._activity
                )
        source.check_all_used()
        return model, vision

    def _create_pool(self) -> tuple[KvPool, list[Tensor]]:
        """A page's layers lie together, so that a page is one range of memory with one owner."""
        device, groups, dtype = self._device, self._config.groups, self._dtypes.kv
        shapes = [(len(g.layers), *shape.page_shape()) for g, shape in zip(groups, self._shapes, strict=True)]
        sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        self._group.least(0)  # Ranks that share memory must all have their weights before any measures it.
        asked, available = self._settings.max_total_tokens, device.available_bytes()
        pages = self._group.least(
            pool_pages(asked, sum(sizes), available, self._context, self._max_running, device.defaults)
        )
        if pages * PAGE_TOKENS < (self._settings.context_length or 0):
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

    def _warm_up(self, runner: Runner, vision: Vision | None) -> None:
        """Loads the kernels that requests will need, so that their cost is not taken for growth."""
        groups = len(self._shapes)
        everything = Sampling(
            1, 1.0, 0.9, 5, 0.1, frequency_penalty=1, repetition_penalty=1.1, logit_bias={0: 1}, logprobs=1
        )
        for pieces in ([filler(groups, 2 * PAGE_TOKENS)], [filler(groups)] * min(2, self._max_running)):
            (logits,) = runner.run(pieces, {})
            sample(logits, [Request(-1, Prompt([0]), everything) for _ in pieces])
        if vision is not None:
            vision.warm_up()
