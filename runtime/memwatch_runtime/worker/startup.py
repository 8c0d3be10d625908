"""Builds a rank, one measured step after another. Every rank of a replica takes the same steps."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

import msgspec
import torch
from torch import Tensor, nn

from memwatch import Recorder
from memwatch.analysis.oom import is_out_of_memory
from memwatch.errors import MemwatchError
from memwatch.ledger import ALLOCATOR_FREE
from memwatch.plans import HEADROOM
from memwatch.units import format_bytes
from memwatch_kernels.pages import NULL_PAGE, PAGE_TOKENS, pages_for
from memwatch_models.decoder import Decoder
from memwatch_models.layers import LayerContext
from memwatch_models.loader import Loader
from memwatch_models.sharding import shard_of
from memwatch_models.vision import vision_family
from memwatch_models.vision.base import Bounds, VisionFamily
from memwatch_models.vision.tower import load_tower
from memwatch_runtime.budget.encoder import USUAL_TOKENS, encoder_tokens
from memwatch_runtime.budget.estimate import estimate, with_slack
from memwatch_runtime.budget.layout import MemoryLayout, MemoryNeeds, divide, too_small
from memwatch_runtime.budget.limit import choose_budget
from memwatch_runtime.budget.shapes import Shapes
from memwatch_runtime.devices.base import Device, Region
from memwatch_runtime.ipc.messages import LoadModel, Progress, Ready
from memwatch_runtime.scheduler.encoder_cache import EncoderCacheManager
from memwatch_runtime.scheduler.kv import cross
from memwatch_runtime.scheduler.kv.pages import OWNERS
from memwatch_runtime.scheduler.kv.pool import KvGroup, KvPool
from memwatch_runtime.scheduler.scheduler import Scheduler
from memwatch_runtime.settings import MAX_IMAGES
from memwatch_runtime.worker import profile_run
from memwatch_runtime.worker.activity import Activity
from memwatch_runtime.worker.admission import NoRoomError, Peaks, StepAdmission, require
from memwatch_runtime.worker.control import ControlHandler
from memwatch_runtime.worker.executor import Executor
from memwatch_runtime.worker.graphs import DecodeGraphs
from memwatch_runtime.worker.model_runner import ModelRunner
from memwatch_runtime.worker.tp_group import TPGroup
from memwatch_runtime.worker.vision import VisionEncoder
from memwatch_runtime.worker.weights import Origin, Weights, open_source


@dataclass(frozen=True)
class Rank:
    executor: Executor
    #: A follower uses only its pool's page states, which it copies from the leader's.
    scheduler: Scheduler
    control_handler: ControlHandler
    ready: Ready
    overlaps: bool


class Startup:
    def __init__(
        self,
        load: LoadModel,
        folder: Path,
        device: Device,
        group: TPGroup,
        recorder: Recorder,
        activity: Activity,
        report: Callable[[Progress], None],
        agree: Callable[[int], int],
    ) -> None:
        """`agree` returns the least of what all the server's ranks give it."""
        config, settings = load.config, load.settings
        self._config, self._settings, self._folder = config, settings, folder
        self._device, self._group, self._report, self._agree = device, group, report, agree
        self._recorder, self._activity = recorder, activity
        shard = shard_of(config, group.rank, group.size, group.all_reduce, group.all_gather)
        self._shapes = Shapes(
            config, settings, shard, device.defaults, device.dtypes(settings.dtype, config.dtype)
        )
        self._ceiling = choose_budget(
            settings, device.capacity(), device.available(), device.held_bytes(), device.sharers
        )
        agree(0)  # Every rank has seen what is free before any takes its part.
        self._checkpoint = None if settings.load_format == "dummy" else folder
        self._encoder_tokens: int | None = None
        #: Of the image that is encoded as a trial. Attention over the largest could take minutes.
        self._tried: Bounds | None = None

    def run(self) -> Rank:
        device, config, family = self._device, self._config, None
        for region in get_args(Region):
            if region != "kv":  # Which is claimed page by page.
                self._recorder.own(region, partial(device.tensors, region))
        with self._step("estimate", "baseline/vision" if config.vision else "baseline/model"):
            if config.vision is not None:
                family_for = partial(vision_family, self._folder, config.vision)
                tokens = self._agree(encoder_tokens(self._ceiling, self._shapes, family_for))
                family, self._encoder_tokens = family_for(tokens), tokens
                self._tried = family_for(self._settings.max_encoder_tokens or USUAL_TOKENS).bounds()
            guess = estimate(self._shapes, family, open_source(self._checkpoint, config, lambda *_: None))
        device.limit(self._ceiling.size)
        try:
            # So that starting cannot itself pass the budget, and a hopeless start ends at once.
            require(
                device,
                sum(guess.items.get(x, 0) for x in ("weights", "vision/weights", "logits", "activations")),
            )
            return self._build(family, guess)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            baseline = max(guess.items["baseline"], self._holdings()["baseline"])
            needs = replace(guess, items=guess.items | {"baseline": baseline})
            finding = self._recorder.out_of_memory(error, "start-up")
            if isinstance(error, NoRoomError) or sum(needs.items.values()) > self._ceiling.size:
                raise too_small(self._ceiling, needs, self._shapes) from error
            raise MemwatchError(f"{finding.message} {finding.remedy}") from error

    def _build(self, family: VisionFamily | None, guess: MemoryNeeds) -> Rank:
        device, shapes, recorder = self._device, self._shapes, self._recorder
        model, tower, weights = self._load_weights(family)
        with self._step("attention", "workspace"):
            backend, backends = device.attention(
                self._settings.attention_backend, shapes.attention, shapes.dtypes, shapes.max_running
            )
            logits = device.allocate(
                "logits", (shapes.max_running, self._config.vocab_size), torch.float32
            ).zero_()
            if shapes.spare_bytes:
                self._group.spare = device.allocate(
                    "communication", (shapes.spare_bytes,), torch.uint8
                ).zero_()
            runner = ModelRunner(model, self._config, backends, logits, self._activity)
            self._attach_trial_pages(runner, logits)
        vision, image_scale = None, 1.0
        if family is not None and tower is not None and (tried := self._tried) is not None:
            compute, image_scale = shapes.dtypes.compute, family.bounds().tokens / tried.tokens
            vision = VisionEncoder(
                family, tried, tower, compute, runner, device, self._group, recorder, self._activity
            )
        with self._step("warm-up", "baseline/kernels"):
            peaks, estimated = self._try_steps(runner, vision, guess, grows_with_context=backend == "torch")
        graphs, graph_bytes = self._try_graphs(runner, guess) if shapes.graphs else (None, 0)

        items = self._holdings() + Counter(graphs=graph_bytes)
        items["activations"] = with_slack(max(peaks.step_bytes, int(peaks.encoder_bytes * image_scale)))
        if image_scale > 1:
            estimated = ["activations"]
        if "multimodal" in guess.items:
            items["multimodal"] = guess.items["multimodal"]
        division = divide(
            self._ceiling, MemoryNeeds(dict(items), estimated, guess.image_tokens), shapes, self._agree
        )
        with self._step("kv", "baseline/model"):
            pool, tensors = self._create_pool(division.pages)
            images = self._create_image_queue(division, guess.image_tokens, tensors)
            runner.attach(tensors)
        if graphs is not None:
            with self._step("graphs", "graphs"):
                graphs.capture()
        device.limit(self._ceiling.size)
        recorder.plan(str(device.torch_device), division.plan)

        scheduler = Scheduler(
            pool,
            images,
            shapes.max_running,
            shapes.chunk,
            lambda size: recorder.event("preemption", nbytes=size),
        )
        admission = StepAdmission(peaks, tensors, scheduler.page_states, device, recorder)
        executor = Executor(runner, graphs, vision, admission, device, self._group, recorder, self._activity)
        control_handler = ControlHandler(self._group.global_rank, weights, device, recorder)
        ready = self._describe(backend, division.pages, images.capacity)
        return Rank(executor, scheduler, control_handler, ready, not self._settings.disable_overlap_schedule)

    def _attach_trial_pages(self, runner: ModelRunner, like: torch.Tensor) -> None:
        """They are claimed, since the pool replaces them and a step's one-time cost is never refunded."""
        pages = [like.new_zeros((1, *page), dtype=self._shapes.dtypes.kv) for page in self._shapes.pages]
        for page in pages:
            self._recorder.own("workspace", page)
        runner.attach(pages)

    @contextmanager
    def _step(self, name: str, owner: str) -> Iterator[None]:
        self._report(Progress(name))
        with self._recorder.startup(name, owner):
            yield
            self._device.settle()

    def _load_weights(self, family: VisionFamily | None) -> tuple[Decoder, nn.Module | None, Weights]:
        device, dtypes, report, tower = self._device, self._shapes.dtypes, self._report, None
        with self._step("weights", "baseline/model"):
            source = open_source(self._checkpoint, self._config, lambda *n: report(Progress("weights", *n)))
            origin = Origin(self._checkpoint, source, source.version())
            loaders = [Loader(source, partial(device.allocate, "weights"), dtypes.weights)]
            values = self._shapes.expert_values
            workspace = device.allocate("workspace", (values,), dtypes.compute).zero_() if values else None
            kit = LayerContext(self._config, self._shapes.shard, device.ops, loaders[0], workspace)
            model = Decoder(kit, dtypes.compute)
            if family is not None:
                loaders.append(Loader(source, partial(device.allocate, "vision/weights"), dtypes.weights))
                tower = load_tower(family.build_tower, device.ops, loaders[1], dtypes.compute)
            source.check_all_used()
            tensors = [*device.tensors("weights"), *device.tensors("vision/weights")]
            return model, tower, Weights(loaders, tensors, origin, self._config, self._activity.moved)

    def _try_steps(
        self,
        runner: ModelRunner,
        vision: VisionEncoder | None,
        guess: MemoryNeeds,
        *,
        grows_with_context: bool,
    ) -> tuple[Peaks, list[str]]:
        """And the items that could only be estimated."""
        shapes = self._shapes
        measure = partial(profile_run.temporaries, device=self._device, recorder=self._recorder)
        profile_run.small_steps(runner, shapes)
        largest = partial(profile_run.largest_step, runner, shapes, guess.image_tokens * runner.cross)
        step = measure("largest step", partial(largest, at_end_of_context=grows_with_context))
        encoder = measure("largest encode", vision.encode_largest) if vision else 0
        scale = max(1, shapes.step_tokens / (profile_run.MOST_TRIED_TOKENS + shapes.max_running))
        estimated = ["activations"] if step is None or encoder is None or scale > 1 else []
        step_bytes = guess.items["activations"] if step is None else int(step * scale)
        encoder_bytes = guess.items["activations"] if encoder is None else encoder
        pixel_bytes = math.prod(vision.largest.image.shape) if vision else 1
        return Peaks(
            step_bytes, shapes.step_tokens, shapes.max_running, encoder_bytes, pixel_bytes
        ), estimated

    def _try_graphs(self, runner: ModelRunner, guess: MemoryNeeds) -> tuple[DecodeGraphs, int]:
        """Graphs hold the pool's addresses, so to learn their size first they are captured twice."""
        with self._step("trial graphs", "graphs"):
            widths = pages_for(self._shapes.context), MAX_IMAGES * pages_for(guess.image_tokens)
            graphs = DecodeGraphs(runner, self._device, *widths)
            graphs.capture()
            self._device.settle()
            held = self._device.held_bytes()
            graphs.drop()
            self._device.settle()
            return graphs, max(0, held - self._device.held_bytes())

    def _holdings(self) -> Counter[str]:
        """All that the rank holds now, as items of a plan. What has no owner must be left room too."""
        device, items = self._device, Counter[str]()
        ledger = self._recorder.ledger(str(device.torch_device))
        for owner, size in ledger.owners.items():
            if owner != ALLOCATOR_FREE:
                items[owner if owner.startswith("vision/") else owner.partition("/")[0]] += size
        items[HEADROOM] = max(0, device.held_bytes() - items.total())
        return items

    def _create_pool(self, pages: int) -> tuple[KvPool, list[Tensor]]:
        if pages * PAGE_TOKENS < (self._settings.context_length or 0):
            raise MemwatchError(
                f"--context-length {self._shapes.context} is over the KV pool's {pages * PAGE_TOKENS} "
                "tokens; "
                "lower it, or raise --max-total-tokens"
            )
        shapes, windows = self._shapes, (group.window for group in self._config.groups)
        pool = KvPool(list(map(KvGroup, shapes.page_counts(pages), shapes.page_bytes, windows)))
        self._recorder.gauges(pool.pages_by_state)
        pairs = zip(pool.allocators, shapes.pages, strict=False)
        return pool, [self._allocate_pages(allocator.states, page, OWNERS) for allocator, page in pairs]

    def _create_image_queue(
        self, division: MemoryLayout, image_tokens: int, pools: list[Tensor]
    ) -> EncoderCacheManager:
        """Adds any pool of cross-attention KV to `pools`."""
        pages = None
        if self._config.cross_layers:
            pages = cross.CrossPages(division.image_capacity // image_tokens * pages_for(image_tokens))
            pools.append(self._allocate_pages(pages.states, self._shapes.pages[-1], cross.OWNERS))
        return EncoderCacheManager(division.image_capacity, self._device.defaults.image_tiles, pages)

    def _allocate_pages(self, states: bytearray, page: tuple[int, ...], owners: tuple[str, ...]) -> Tensor:
        tensor = self._device.allocate("kv", (len(states), *page), self._shapes.dtypes.kv)
        tensor[NULL_PAGE].zero_()
        self._recorder.own_pool(tensor, owners, states.copy)
        return tensor

    def _describe(self, backend: str, pages: int, image_capacity: int) -> Ready:
        shapes, description, pool_tokens = self._shapes, self._device.description, pages * PAGE_TOKENS
        context = min(shapes.context, pool_tokens)
        self._recorder.describe(
            **msgspec.structs.asdict(self._settings)
            | {"device": description, "attention_backend": backend, "torch": str(torch.__version__)}
            | {"context_length": context, "max_total_tokens": pool_tokens}
            | {"max_running_requests": shapes.max_running, "chunked_prefill_size": shapes.chunk}
            | {"max_encoder_tokens": self._encoder_tokens}
        )
        summary = (
            f"{description}; {backend} attention; KV for {pool_tokens:,} tokens "
            f"({format_bytes(shapes.kv_bytes(pages) - shapes.kv_bytes(0))}); context {context:,}"
        )
        return Ready(context, shapes.max_running, pool_tokens, image_capacity, summary, self._encoder_tokens)
