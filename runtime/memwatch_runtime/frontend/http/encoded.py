"""Replies that are kept as JSON while they grow, which takes a fraction of what Python's objects would."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

_BLOCK_BYTES = 64 << 10
# JSON never has this byte unescaped, so it can mark the place of a value.
_MARK = b"\0"


class Encoded:
    """A JSON string or array that can be extended."""

    __slots__ = ("_blocks", "_ends", "_separator", "_size", "_tail")

    def __init__(self, kind: type) -> None:
        self._ends, self._separator = (b'""', b"") if kind is str else (b"[]", b",")
        self._blocks: list[bytes] = []
        self._tail, self._size = bytearray(), 0

    def __bool__(self) -> bool:
        return bool(self._size)

    def extend(self, more: str | Sequence[Any]) -> int:
        """Returns how many bytes it has grown by."""
        if not more:
            return 0
        data = msgspec.json.encode(more)[1:-1]
        if self._size:
            data = self._separator + data
        self._tail += data
        self._size += len(data)
        if len(self._tail) >= _BLOCK_BYTES:
            self._blocks.append(bytes(self._tail))
            self._tail.clear()
        return len(data)

    def pieces(self) -> list[bytes | bytearray]:
        return [self._ends[:1], *self._blocks, self._tail, self._ends[1:]]


def encode(value: object) -> list[bytes | bytearray]:
    """Returns JSON in pieces. Those of an `Encoded` in it are valid until that is extended."""
    with suppress(TypeError):  # Most events of a stream have none, and need no search.
        return [msgspec.json.encode(value)]
    found: list[Encoded] = []
    first, *rest = msgspec.json.encode(_marked(value, found)).split(_MARK)
    pieces: list[bytes | bytearray] = [first]
    for part, after in zip(found, rest, strict=True):
        pieces += (*part.pieces(), after)
    return pieces


def _marked(value: object, found: list[Encoded]) -> object:
    """Returns a copy with a mark in the place of each `Encoded`, which it adds to `found` in order."""
    if isinstance(value, Encoded):
        found.append(value)
        return msgspec.Raw(_MARK)
    if isinstance(value, dict):
        return {name: _marked(item, found) for name, item in value.items()}
    return [_marked(item, found) for item in value] if isinstance(value, list) else value


def in_blocks(pieces: Sequence[bytes | bytearray]) -> Iterator[bytes]:
    """Joins small pieces, so that a reply takes few writes and is never copied whole."""
    start = size = 0
    for end, piece in enumerate(pieces, 1):
        size += len(piece)
        if size >= _BLOCK_BYTES or end == len(pieces):
            yield b"".join(pieces[start:end])
            start, size = end, 0
