"""Predicts a server's memory layout for `memwatch plan`, on a device that need not be present."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from memwatch import MemwatchError
from memwatch.probes.machine import Amount, Machine
from memwatch_kernels.pages import PAGE_TOKENS, pages_for
from memwatch_models.families import read_config
from memwatch_models.hub import locate
from memwatch_models.sharding import shard_of
from memwatch_models.vision import vision_family
from memwatch_reports.forecast import Forecast
from memwatch_runtime.budget.encoder import encoder_tokens
from memwatch_runtime.budget.estimate import estimate
from memwatch_runtime.budget.frontend import FrontEndLimits
from memwatch_runtime.budget.layout import plan_layout
from memwatch_runtime.budget.limit import choose_budget
from memwatch_runtime.budget.shapes import Shapes
from memwatch_runtime.devices import cpu, cuda
from memwatch_runtime.settings import EngineSettings, ServerSettings, check_fits


def forecast(server: ServerSettings, device_bytes: int | None) -> Forecast:
    """Plans for the front end, and for a replica's first rank, which has the largest shard.

    The device is taken to be empty. `device_bytes` is its size, if that is not this machine's.
    """
    model, settings, topology = server.model, server.engine, server.topology
    folder = locate(model, weights=False)
    config = read_config(folder)
    check_fits(settings, topology, config)
    on_cuda = settings.device == "cuda" or (
        settings.device == "auto" and (device_bytes is not None or torch.cuda.is_available())
    )
    device_module: Any = cuda if on_cuda else cpu
    capacity = _capacity(on_cuda, device_bytes, settings)
    budget = choose_budget(settings, capacity, capacity, 0, 1 if on_cuda else topology.ranks_per_node)
    shard = shard_of(config, 0, topology.tp_size)
    dtypes = device_module.dtypes(settings.dtype, config.dtype)
    shapes = Shapes(config, settings, shard, device_module.DEFAULTS, dtypes)
    family, tokens = None, None
    if config.vision is not None:
        family_for = partial(vision_family, _with_processor(folder), config.vision)
        tokens = encoder_tokens(budget, shapes, family_for)
        family = family_for(tokens)
        tokens = tokens if family.bounds() != family_for(None).bounds() else None
    needs = estimate(shapes, family)
    layout = plan_layout(budget, needs, shapes)
    groups = list(zip(shapes.page_bytes, config.groups, strict=False))
    context = min(shapes.context, layout.pages * PAGE_TOKENS)
    cross_pages = pages_for(needs.image_tokens) if config.cross_layers else 0
    return Forecast(
        model=model,
        device="cuda" if on_cuda else "cpu",
        tp_size=topology.tp_size,
        dp_size=topology.dp_size,
        plan=layout.plan,
        frontend_plan=FrontEndLimits.of(server, family, context, shapes.max_running).estimated_plan(),
        images_scaled_to=tokens,
        kv_bytes_per_token=sum(size for size, _ in groups) // PAGE_TOKENS,
        window_bytes_per_token=sum(size for size, group in groups if group.window) // PAGE_TOKENS,
        window=max((group.window for _, group in groups if group.window), default=None),
        cross_bytes_per_image=cross_pages * shapes.page_bytes[-1],
        kv_tokens=layout.pages * PAGE_TOKENS,
        context_length=context,
        concurrent_requests=min(shapes.max_running, layout.pages // _pages_held(shapes, context)),
    )


def _capacity(on_cuda: bool, given: int | None, settings: EngineSettings) -> Amount:
    if given is not None:
        return Amount(given, "--device-memory")
    if not on_cuda:
        return Machine().capacity()
    if settings.memory_budget is not None:
        return Amount(settings.memory_budget, "--memory-budget")
    if not torch.cuda.is_available():
        raise MemwatchError("there is no GPU here to plan for; give its size, as in --device-memory 80GiB")
    return Amount(torch.cuda.get_device_properties(0).total_memory, "this machine's GPU")


def _with_processor(folder: Path) -> Path | None:
    """Returns the folder if it has an image processor's config, and otherwise None."""
    return folder if any(folder.glob("*processor_config.json")) else None


def _pages_held(shapes: Shapes, context: int) -> int:
    """Returns the pages that a request of full length holds, in the layer group where it holds most."""
    windows = [group.window or context for group in shapes.config.groups]
    return min(pages_for(context), pages_for(max(windows)) + 1)
