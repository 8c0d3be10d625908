"""Divides a ceiling: first what the worker needs, then headroom, and the rest to the caches."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field

from memwatch import Plan
from memwatch.errors import MemwatchError
from memwatch.plans import HEADROOM
from memwatch.units import MIB, format_bytes
from memwatch_kernels.pages import PAGE_TOKENS, pages_for
from memwatch_runtime.budget.limit import Budget
from memwatch_runtime.budget.shapes import Shapes
from memwatch_runtime.settings import MAX_IMAGES, queued_tokens

_VISION_CACHE_BYTES, _VISION_CACHE_SHARE = 256 * MIB, 1 / 32
# Cross-attention KV is held for as long as its request runs, so it gets far more.
_CROSS_SHARE = 1 / 3
# A pool of fewer tokens than the first is refused, and the advice is for one of the second.
_USELESS_TOKENS, _USEFUL_TOKENS = 256, 4096
# What Python takes for each page in the prefix cache, and for each token of a request (with M-RoPE).
_PAGE_RECORD_BYTES, _TOKEN_BYTES, _MROPE_TOKEN_BYTES = 1536, 64, 200
_SHRINKS = {
    "activations": "--chunked-prefill-size",
    "logits": "--max-running-requests",
    "graphs": "--disable-cuda-graph",
    "vision/cache": "--vision-cache-mib",
    "kv/cross": "--vision-cache-mib",
}


@dataclass(frozen=True)
class MemoryNeeds:
    """All that a rank holds, or may hold, apart from its caches."""

    items: dict[str, int]
    estimated: list[str] = field(default_factory=list)
    #: The most embeddings that one image can have. 0 for a text model.
    image_tokens: int = 0


@dataclass(frozen=True)
class MemoryLayout:
    pages: int
    #: How many embeddings the vision cache holds.
    image_capacity: int
    plan: Plan


def divide(
    ceiling: Budget, needs: MemoryNeeds, shapes: Shapes, agree: Callable[[int], int] = lambda offer: offer
) -> MemoryLayout:
    """`agree` returns the least of all the ranks' offers.

    Raises `MemwatchError` if the ceiling is too low.
    """
    settings, defaults = shapes.settings, shapes.defaults
    images = _least_images(needs, shapes)
    if needs.image_tokens:
        ample = _ample_images(ceiling, needs, shapes) if settings.vision_cache_mib is None else 0
        images = agree(max(images, ample))
    fitting = bisect_right(
        range(1, ceiling.size),
        ceiling.size,
        key=lambda pages: sum(_items(needs, shapes, pages, images).values()),
    )
    whole_context, least = pages_for(shapes.context), _least_pages(shapes, _USELESS_TOKENS)
    if fitting < least:
        raise too_small(ceiling, needs, shapes, fitting * PAGE_TOKENS)
    pages = min(fitting, shapes.max_running * whole_context)
    if settings.max_total_tokens is not None:
        pages = least
    elif not ceiling.chosen and defaults.kv_bytes is not None:
        usual = bisect_right(range(1, pages + 1), defaults.kv_bytes, key=shapes.kv_bytes) + 1
        pages = max(least, min(pages, fitting // 2, max(usual, whole_context)))
    pages = agree(pages)
    plan = Plan(ceiling.size, ceiling.source, _items(needs, shapes, pages, images), needs.estimated)
    return MemoryLayout(pages, images, plan)


def least_bytes(needs: MemoryNeeds, shapes: Shapes) -> int:
    """Returns the ceiling under which a rank would have the smallest caches that are useful."""
    pages = _least_pages(shapes, _USEFUL_TOKENS)
    return sum(_items(needs, shapes, pages, _least_images(needs, shapes)).values())


def too_small(ceiling: Budget, needs: MemoryNeeds, shapes: Shapes, room_tokens: int = 0) -> MemwatchError:
    """Says what needs how much, and what would make it fit."""
    settings, pages = shapes.settings, _least_pages(shapes, _USEFUL_TOKENS)
    items = _items(needs, shapes, pages, _least_images(needs, shapes))
    notes = {item: f"less with {flag}" for item, flag in _SHRINKS.items()}
    notes |= {"weights": "less with more ranks in --tp-size", "kv": f"{pages * PAGE_TOKENS:,} tokens"}
    if needs.image_tokens:
        notes["activations"] += " or, for Qwen's or Kimi's encoder, --max-encoder-tokens"
    sizes = {
        item: "~" * (item in needs.estimated) + format_bytes(size) for item, size in items.items() if size
    }
    lines = [
        f"  {item:<16}{sizes[item]:>12}  {notes.get(item, '')}".rstrip()
        for item in sorted(sizes, key=lambda item: -items[item])
    ]
    # Rounded up generously, since the next start will not measure exactly the same.
    enough = math.ceil(sum(items.values()) * (1.1 if needs.estimated else 1.02) / (32 * MIB)) * 32 * MIB
    advice = f"It would fit in --memory-budget {enough // MIB}MiB"
    if enough > ceiling.capacity:
        advice = f"That takes about {format_bytes(enough)}, but a rank has {format_bytes(ceiling.capacity)}"
    elif settings.mem_fraction_static is not None:
        advice += f", or --mem-fraction-static {math.ceil(enough / ceiling.capacity * 100) / 100:g}"
    elif not ceiling.chosen:
        advice += ", if that much is free"
    flag = "--max-total-tokens" if settings.max_total_tokens else "--context-length"
    if room_tokens and (settings.max_total_tokens or settings.context_length):
        advice += f". This one has room for {room_tokens} tokens of KV; see {flag}"
    head = f"the budget of {format_bytes(ceiling.size)} ({ceiling.source}) is too small. A rank needs:"
    return MemwatchError("\n".join([head, *lines, f"{advice}."]))


def _least_pages(shapes: Shapes, tokens: int) -> int:
    """What the options ask for, or else `tokens`."""
    settings = shapes.settings
    return pages_for(settings.max_total_tokens or settings.context_length or min(shapes.context, tokens))


def _least_images(needs: MemoryNeeds, shapes: Shapes) -> int:
    asked = shapes.settings.vision_cache_mib
    return _rows_in(asked * MIB, needs, shapes) if asked and needs.image_tokens else needs.image_tokens


def _ample_images(ceiling: Budget, needs: MemoryNeeds, shapes: Shapes) -> int:
    room = ceiling.size - sum(_items(needs, shapes, _least_pages(shapes, _USELESS_TOKENS), 0).values())
    if not shapes.config.cross_layers:
        return _rows_in(min(_VISION_CACHE_BYTES, int(room * _VISION_CACHE_SHARE)), needs, shapes)
    size = int(room * _CROSS_SHARE)
    if not ceiling.chosen:
        size = min(size, shapes.defaults.kv_bytes or size)
    return min(_rows_in(size, needs, shapes), max(MAX_IMAGES, 2 * shapes.max_running) * needs.image_tokens)


def _rows_in(size: int, needs: MemoryNeeds, shapes: Shapes) -> int:
    """Cross-attention KV is for whole images."""
    if not shapes.config.cross_layers:
        return size // shapes.embedding_bytes
    return size // (pages_for(needs.image_tokens) * shapes.page_bytes[-1]) * needs.image_tokens


def _items(needs: MemoryNeeds, shapes: Shapes, pages: int, images: int) -> dict[str, int]:
    items = needs.items | {"kv": shapes.kv_bytes(pages)}
    if needs.image_tokens:
        cache = "kv/cross" if shapes.config.cross_layers else "vision/cache"
        items[cache] = shapes.image_bytes(needs.image_tokens, images)
    slack = shapes.defaults.headroom_bytes + sum(needs.items.values()) // 100
    headroom = items.pop(HEADROOM, 0) + slack + _records(shapes, pages)
    return items | {HEADROOM: headroom}


def _records(shapes: Shapes, pages: int) -> int:
    """The scheduler's own objects, where they count against the budget."""
    if not shapes.defaults.is_host:
        return 0
    token_bytes = _MROPE_TOKEN_BYTES if shapes.config.rope.mrope_section else _TOKEN_BYTES
    return pages * _PAGE_RECORD_BYTES + queued_tokens(pages * PAGE_TOKENS) * token_bytes
