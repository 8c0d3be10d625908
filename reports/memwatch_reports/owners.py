"""The order and colours in which every view shows owners."""

import zlib
from collections.abc import Iterable

from memwatch.ledger import ALLOCATOR_FREE, UNATTRIBUTED

# From the bottom of a stack up: what never changes, then what does, then what nobody claims.
# Each family has one hue, and every colour reads on both a light and a dark background.
_COLOURS = {
    "baseline": "#737e90",
    "baseline/interpreter": "#5b6575",
    "baseline/libraries": "#737e90",
    "baseline/imports": "#8d98a9",
    "baseline/context": "#a3adbc",
    "baseline/tokenizer": "#b4bcc9",
    "baseline/model": "#6a7486",
    "baseline/http": "#6a7486",
    "baseline/vision": "#b4bcc9",
    "baseline/kernels": "#c2c9d4",
    "weights": "#3f76d6",
    "vision/weights": "#7fa8ee",
    "workspace": "#8a63d2",
    "communication": "#6b49ab",
    "graphs": "#b595ec",
    "kv": "#0d8f6f",
    "kv/active": "#0d8f6f",
    "kv/cached": "#4cc3a0",
    "kv/free": "#a9e2d0",
    "kv/cross": "#5f9a1f",
    "kv/cross/active": "#5f9a1f",
    "kv/cross/cached": "#93c45a",
    "kv/cross/free": "#cbe3ad",
    "vision/cache": "#2aa7c7",
    "multimodal": "#5bbbd6",
    "multimodal/broadcast": "#86d0e3",
    "multimodal/pixels": "#5bbbd6",
    "profiler": "#a9744f",
    "logits": "#d9772b",
    "activations": "#f2ac3c",
    "vision/activations": "#f6cd7a",
}
_LAST = {ALLOCATOR_FREE: "#d3c7a8", UNATTRIBUTED: "#e5484d"}
_SPARE = {"headroom": "#d3c7a8", "not needed": "#c2c9d4"}
_FOR_OTHERS = ("#c2579a", "#8aa63a", "#2aa7c7", "#a9744f", "#6b49ab", "#e08fb9", "#4f8a5b")


def in_order(owners: Iterable[str]) -> list[str]:
    known, last = list(_COLOURS), list(_LAST)

    def place(owner: str) -> tuple[bool, int, str]:
        index = (
            known.index(owner)
            if owner in known
            else len(known) + (1 + last.index(owner) if owner in last else 0)
        )
        return not owner.startswith("baseline"), index, owner

    return sorted(set(owners), key=place)


def colour(owner: str) -> str:
    return (_COLOURS | _LAST | _SPARE).get(owner) or _FOR_OTHERS[
        zlib.crc32(owner.encode()) % len(_FOR_OTHERS)
    ]
