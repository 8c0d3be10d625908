"""What owners have claimed, resolved to address ranges that do not overlap."""

from __future__ import annotations

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from memwatch.ledger import ALLOCATOR_FREE, LIBRARIES, UNATTRIBUTED
from memwatch.probes.tensors import extent, is_tensor

_NAME = re.compile(r"[\w.-]+(/[\w.-]+)*")
_RUN_OF_EQUAL_BYTES = re.compile(rb"(?s)(.)\1*")
# Storages this close together are measured as one range. Allocators align to 64 bytes.
_JOIN_BYTES = 64


@dataclass
class Span:
    """Adjacent storages with one owner, or one pool whose rows each have their own."""

    owners: Sequence[str]
    start: int
    end: int
    shared: bool
    #: For each equal row of the range, an index into `owners`.
    rows: bytes = b"\0"

    def sizes(self) -> Iterator[tuple[str, int]]:
        row_bytes = (self.end - self.start) // len(self.rows)
        for label, owner in enumerate(self.owners):
            yield owner, self.rows.count(label) * row_bytes

    def ranges(self) -> Iterator[tuple[str, int, int]]:
        row_bytes = (self.end - self.start) // len(self.rows)
        for run in _RUN_OF_EQUAL_BYTES.finditer(self.rows):
            owner = self.owners[self.rows[run.start()]]
            yield owner, self.start + run.start() * row_bytes, self.start + run.end() * row_bytes


@dataclass
class Claimed:
    """The claims on one device."""

    spans: list[Span] = field(default_factory=list)
    twice: Counter[str] = field(default_factory=Counter)


@dataclass
class Resolution:
    by_device: dict[str, Claimed]
    #: Owners whose source failed, with the reason.
    unknown: dict[str, str]
    #: Keeps the memory mapped until the reading is over.
    tensors: list[Any]


@dataclass(frozen=True)
class _Claim:
    owners: tuple[str, ...]
    source: Callable[[], object]
    rows: Callable[[], bytes | bytearray] | None = None


class Claims:
    def __init__(self) -> None:
        self._claims: list[_Claim] = []
        self._names = {ALLOCATOR_FREE, LIBRARIES}

    def declare(self, owner: str) -> None:
        """Checks an owner's name. Owners are leaves: `kv` and `kv/active` cannot both exist."""
        if owner in self._names and owner not in (ALLOCATOR_FREE, LIBRARIES):
            return
        if not _NAME.fullmatch(owner) or owner in (ALLOCATOR_FREE, LIBRARIES, UNATTRIBUTED):
            raise ValueError(
                f"{owner!r} cannot name an owner; use a path of your own, such as 'cache/images'"
            )
        for other in self._names:
            if other.startswith(f"{owner}/") or owner.startswith(f"{other}/"):
                raise ValueError(f"owners {owner!r} and {other!r} would contain one another")
        self._names.add(owner)

    def add(self, owner: str, source: object) -> None:
        if is_tensor(source) or _is_module(source):
            source = weakref.ref(source)
        elif not callable(source):
            raise TypeError(
                f"{owner}: pass a tensor, a module, or a function that returns the tensors (such as "
                f"`lambda: cache`). Holding a {type(source).__name__} would keep its contents alive"
            )
        self.declare(owner)
        self._append(_Claim((owner,), source))

    def add_pool(self, pool: Any, owners: Sequence[str], rows: Callable[[], bytes | bytearray]) -> None:
        if not is_tensor(pool) or not pool.is_contiguous() or pool.nbytes != pool.untyped_storage().nbytes():
            raise ValueError("a pool must be a contiguous tensor that covers its whole storage")
        for owner in owners:
            self.declare(owner)
        self._append(_Claim(tuple(owners), weakref.ref(pool), rows))

    def _append(self, claim: _Claim) -> None:
        gone = [isinstance(c.source, weakref.ref) and c.source() is None for c in self._claims]
        self._claims = [c for c, dead in zip(self._claims, gone, strict=True) if not dead] + [claim]

    def resolve(self) -> Resolution:
        found: defaultdict[str, list[Span]] = defaultdict(list)
        unknown: dict[str, str] = {}
        held: list[Any] = []
        for claim in self._claims:
            try:
                tensors = list(_tensors_in(claim.source(), set()))
                rows = _labels(claim, tensors)
            except Exception as error:  # The program's own code ran, and must not stop the recording.
                unknown.update(dict.fromkeys(claim.owners, f"its source raised {type(error).__name__}"))
                continue
            held += tensors
            for place in filter(None, map(extent, tensors)):
                found[place.device].append(Span(claim.owners, place.start, place.end, place.shared, rows))
        return Resolution({device: disjoint(spans) for device, spans in found.items()}, unknown, held)


def disjoint(spans: list[Span]) -> Claimed:
    """Counts each byte once. Of two claims on one storage, the earlier keeps it."""
    claimed = Claimed()
    seen = set()
    for span in sorted(spans, key=lambda span: span.start):
        if (key := (span.owners, span.start, span.end)) in seen:
            continue
        seen.add(key)
        last = claimed.spans[-1] if claimed.spans else None
        if last is None or span.start >= last.end + _JOIN_BYTES:
            claimed.spans.append(span)
        elif (span.owners, span.shared) == (last.owners, last.shared) and len(span.owners) == 1:
            last.end = max(last.end, span.end)
        else:
            if span.start < last.end:
                pair = " + ".join(", ".join(claim.owners) for claim in (last, span))
                claimed.twice[pair] += min(span.end, last.end) - span.start
                span.start = last.end
            if span.start < span.end:
                claimed.spans.append(span)
    return claimed


def _labels(claim: _Claim, tensors: list[Any]) -> bytes:
    if claim.rows is None or not tensors:
        return b"\0"
    rows = bytes(claim.rows())
    if len(rows) != len(tensors[0]) or rows.translate(None, bytes(range(len(claim.owners)))):
        raise ValueError("a pool needs one valid label a row")
    return rows


def _is_module(value: object) -> bool:
    return hasattr(value, "parameters") and hasattr(value, "buffers")


def _tensors_in(value: Any, visited: set[int]) -> Iterator[Any]:
    if is_tensor(value):
        yield value
    elif _is_module(value):
        yield from value.parameters()
        yield from value.buffers()
    elif isinstance(value, Iterable) and not isinstance(value, str | bytes) and id(value) not in visited:
        if hasattr(value, "__array_interface__"):
            return
        # A copy, because the program's threads go on changing the container.
        for item in list(value.values() if isinstance(value, Mapping) else value):
            yield from _tensors_in(item, visited | {id(value)})
