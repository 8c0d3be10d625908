"""A refusal by PyTorch's allocator: its figures, and the cause that they show."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from memwatch.ledger import ALLOCATOR_FREE, Ledger
from memwatch.oom import USUAL_OUTSIDE_BYTES
from memwatch.units import GIB, MIB, format_bytes

SIZE = r"(\d{1,20}(?:\.\d{1,6})?(?:bytes|[kmgte]i?b))"
TENSORS, CACHED, POOLS, OUTSIDE = (
    "PyTorch's tensors",
    "cached by PyTorch",
    "free in graph pools",
    "outside PyTorch",
)
OTHERS, CONTEXTS, UNSEEN, FREE = (
    "other processes",
    "other ranks' contexts",
    "outside PyTorch, or others'",
    "free",
)
#: Each figure, as the current, the older, cudaMallocAsync's and MPS's forms give it in a passage.
_FIGURES = {
    "requested": (f"toallocate(?:morethan)?{SIZE}", f"requested:?{SIZE}"),
    "capacity": (
        f"totalcapaci?tyof{SIZE}",
        f";{SIZE}totalcapacity",
        f"devicelimit:{SIZE}",
        f"maxallowed:?{SIZE}",
    ),
    "free": (f"ofwhich{SIZE}isfree", f";{SIZE}free", rf"accordingtocuda\):{SIZE}"),
    "own": (f"thisprocesshas{SIZE}",),
    "allowed": (f"[.;]{SIZE}allowed",),
    "allocated": (
        f"memory{SIZE}isallocated",
        f";{SIZE}alreadyallocated",
        f"(?:currently|mps)allocated:?{SIZE}",
    ),
    "pooled": (f"with{SIZE}allocatedinprivate",),
    "cached": (f"and{SIZE}isreserved", f";{SIZE}cached"),
    "reserved": (f";{SIZE}reserved",),
    "beside": (f"otherallocations:?{SIZE}",),
}
_PATTERNS = {name: re.compile("|".join(forms)) for name, forms in _FIGURES.items()}
_PROCESS = re.compile(rf"process(\d{{1,9}})has{SIZE}")
_DEVICE = re.compile(r"(?:gpu|ondevice)(\d{1,3})(?:has|;|would)")
_ABSURD = 1 << 44
_CONTEXT_BYTES = range(200 * MIB, 1200 * MIB)
#: A part is a cause only from this share of the device.
_NOTABLE, _NOTABLE_CACHE = 0.05, 0.03


def size_of(text: str) -> int:
    """PyTorch means powers of two, even where it writes GB."""
    number, unit = re.findall(r"[\d.]+|[a-z]", text)[:2]
    return round(float(number) * (1 << 10 * "bkmgtpe".index(unit)))


@dataclass
class Figures:
    """Each is None where the message lacks it, or gives what cannot be."""

    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    own: int | None = None
    allowed: int | None = None
    allocated: int | None = None
    pooled: int | None = None
    cached: int | None = None
    device: int | None = None
    others: list[tuple[int, int]] = field(default_factory=list)
    #: What was wrong with them, as sentences.
    oddities: list[str] = field(default_factory=list)

    @property
    def reserved(self) -> int | None:
        return None if self.allocated is None else self.allocated + (self.cached or 0)

    def ledger(self, device: str) -> Ledger:
        owners = {} if self.cached is None else {ALLOCATOR_FREE: self.cached}
        absent = {"total_bytes": self.own, ALLOCATOR_FREE: self.cached}
        unknown = {name: "the message does not give it" for name, size in absent.items() if size is None}
        inside = None if self.cached is None else self.allocated
        return Ledger(device, self.own, owners, unattributed_inside_bytes=inside, unknown=unknown)


def read_figures(text: str) -> Figures:
    said = {
        name: size_of(x[x.lastindex or 0])
        for name, pattern in _PATTERNS.items()
        if (x := pattern.search(text))
    }
    listed = [(int(pid), size_of(size)) for pid, size in _PROCESS.findall(text)]
    reserved, beside = said.pop("reserved", None), said.pop("beside", None)
    figures = Figures(**{name: size for name, size in said.items() if size < _ABSURD or name == "requested"})  # type: ignore[arg-type]
    figures.device = int(found[1]) if (found := _DEVICE.search(text)) else None
    if reserved is not None and figures.allocated is not None:
        figures.cached = max(0, reserved - figures.allocated)
    if beside is not None and figures.allocated is not None and figures.capacity is not None:
        figures.own, figures.cached = figures.allocated + beside, 0
        figures.free = max(0, figures.capacity - figures.own)
    least, most = 0.99 * (figures.reserved or 0), 1.01 * (figures.capacity or _ABSURD)
    figures.others = sorted((each for each in listed if each[1] <= most), key=lambda each: -each[1])
    # In a container the driver lists it under its host PID, as if it were another.
    if figures.own is None and figures.reserved and (ours := [x for x in figures.others if x[1] >= least]):
        figures.own = ours[-1][1]
        figures.others.remove(ours[-1])
    wrong = figures.own is not None and not least <= figures.own <= most
    if least > most:
        figures.oddities.append(
            "PyTorch counts more than the device has, as it does when memory is paused or spills to the host."
        )
        figures.allocated = figures.cached = figures.pooled = None
    elif wrong or (figures.own is None and ("own" in said or any(size > most for _, size in listed))):
        figures.oddities.append("The driver's figure for the process is impossible, and is left out.")
        figures.own = None
    return figures


class Cause(NamedTuple):
    #: A key of the remedies.
    situation: str
    kind: str
    reason: str
    size: int | None = None


def parts_of(figures: Figures) -> dict[str, int]:
    """Empty without PyTorch's own share."""
    if figures.allocated is None or (reserved := figures.reserved) is None:
        return {}
    pooled = min(figures.pooled or 0, figures.allocated)
    parts = {TENSORS: figures.allocated - pooled, POOLS: pooled, CACHED: figures.cached or 0}
    # With the cached part cut off, what lies outside PyTorch cannot be told.
    known = figures.own is not None and figures.cached is not None
    parts[OUTSIDE] = max(0, (figures.own or 0) - reserved) if known else 0
    contexts = [size for _, size in figures.others if size in _CONTEXT_BYTES]
    alike = [size for size in contexts if sum(abs(size - other) < size / 8 for other in contexts) > 1]
    parts |= {CONTEXTS: sum(alike), OTHERS: sum(size for _, size in figures.others) - sum(alike)}
    if figures.capacity is not None and figures.free is not None:
        rest = figures.capacity - figures.free - sum(parts.values())
        if rest > figures.capacity / 200:  # Each figure is rounded.
            parts[OTHERS if known else UNSEEN] = parts.get(OTHERS if known else UNSEEN, 0) + rest
    return {name: size for name, size in (parts | {FREE: figures.free or 0}).items() if size}


def cause_of(figures: Figures) -> Cause:
    asked, parts = figures.requested, parts_of(figures)
    limit = min(filter(None, (figures.capacity, figures.allowed)), default=None)
    whole = "its allowance" if limit == figures.allowed else "the whole device"
    if asked is not None and asked > (limit or 1024 * GIB):
        reason = (
            "That one request is more than "
            f"{f'{whole}, {format_bytes(limit)}' if limit else 'any device has'}."
        )
        return Cause("oversized", "oversized_allocation", reason, asked)
    if not parts or asked is None or (limit is None and figures.free is None):
        return Cause("unsettled", "out_of_memory", "The figures that it gives cannot settle why.", asked)
    whole_size, short = limit or sum(parts.values()), asked - (figures.free or 0)
    if short < -32 * MIB:
        if figures.allowed is None:
            reason = f"The device had {format_bytes(figures.free)} free, so the figures do not settle why."
            return Cause("unsettled", "out_of_memory", reason, asked)
        if parts.get(CACHED, 0) < max(asked, _NOTABLE_CACHE * whole_size):
            reason = f"The device had room, but the process is allowed only {format_bytes(figures.allowed)}."
            return Cause("allowance", "over_budget", reason, asked)
        parts = {CACHED: parts[CACHED]}
    floors = {
        OUTSIDE: max(USUAL_OUTSIDE_BYTES, _NOTABLE * whole_size),
        UNSEEN: max(USUAL_OUTSIDE_BYTES, _NOTABLE * whole_size),
        OTHERS: max(512 * MIB, _NOTABLE * whole_size),
        CONTEXTS: 0,
        CACHED: _NOTABLE_CACHE * whole_size,
        POOLS: _NOTABLE * whole_size,
    }
    # A part is a cause if it is large, and without it the request would have fitted.
    if causes := [name for name, floor in floors.items() if parts.get(name, 0) > max(floor, short, 0)]:
        return _blame(max(causes, key=lambda name: parts[name]), parts, figures)
    if asked >= whole_size / 3:
        reason = f"That one request is {asked / whole_size:.0%} of {whole}."
        return Cause("oversized", "oversized_allocation", reason, asked)
    return Cause(
        "full",
        "capacity",
        f"The device is simply full: tensors hold {format_bytes(parts.get(TENSORS, 0))}.",
        asked,
    )


def _blame(part: str, parts: dict[str, int], figures: Figures) -> Cause:
    size, shown = parts[part], format_bytes(parts[part])
    pids = ", ".join(str(pid) for pid, _ in figures.others[:8])
    return {
        OUTSIDE: Cause(
            "outside",
            "outside_allocator",
            f"Of its {format_bytes(figures.own)}, {shown} is outside PyTorch's allocator.",
        ),
        OTHERS: Cause(
            "neighbour", "other_process", f"Other processes hold {shown}{f': pid {pids}' * bool(pids)}."
        ),
        CONTEXTS: Cause(
            "contexts",
            "wrong_device",
            f"Small processes of like size hold {shown} (pid {pids}), as ranks "
            "with a stray context here would.",
        ),
        CACHED: Cause(
            "fragments", "fragmentation", f"PyTorch has {shown} free, but in no block that is large enough."
        ),
        POOLS: Cause(
            "graphs", "fragmentation", f"CUDA graphs' pools have {shown} free, which nothing else can use."
        ),
        UNSEEN: Cause(
            "unsettled",
            "out_of_memory",
            f"{shown} is not PyTorch's, and the figures cannot tell whether it is "
            "this process's or another's.",
        ),
    }[part]._replace(size=size)
