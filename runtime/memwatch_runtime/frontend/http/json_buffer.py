"""Keeps a growing reply as encoded JSON, which takes a fraction of the memory of Python's objects."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

_BLOCK_BYTES = 64 << 10
# JSON never has this byte unescaped, so it can mark the place of a value.
_MARK = b"\0"


class JsonBuffer:
    """An encoded JSON string or array that can be extended. `kind` is `str` or `list`."""

    __slots__ = ("_blocks", "_ends", "_separator", "_size", "_tail")

    def __init__(self, kind: type) -> None:
        self._ends, self._separator = (b'""', b"") if kind is str else (b"[]", b",")
        self._blocks: list[bytes] = []
        self._tail, self._size = bytearray(), 0

    def __bool__(self) -> bool:
        return bool(self._size)

    def extend(self, more: str | Sequence[Any]) -> int:
        """Appends text or items, and returns how many bytes it has grown by."""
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

    def fragments(self) -> list[bytes | bytearray]:
        return [self._ends[:1], *self._blocks, self._tail, self._ends[1:]]


def encode(value: object) -> list[bytes | bytearray]:
    """Encodes a value that may contain `JsonBuffer`s. The fragments are valid until one is extended."""
    with suppress(TypeError):  # Most events of a stream contain no buffer, and need no search.
        return [msgspec.json.encode(value)]
    found: list[JsonBuffer] = []
    first, *rest = msgspec.json.encode(_marked(value, found)).split(_MARK)
    fragments: list[bytes | bytearray] = [first]
    for part, after in zip(found, rest, strict=True):
        fragments += (*part.fragments(), after)
    return fragments


def _marked(value: object, found: list[JsonBuffer]) -> object:
    """Returns a copy with a mark in the place of each `JsonBuffer`, which it adds to `found` in order."""
    if isinstance(value, JsonBuffer):
        found.append(value)
        return msgspec.Raw(_MARK)
    if isinstance(value, dict):
        return {name: _marked(item, found) for name, item in value.items()}
    return [_marked(item, found) for item in value] if isinstance(value, list) else value


def in_blocks(fragments: Sequence[bytes | bytearray]) -> Iterator[bytes]:
    """Joins small fragments, so that a reply takes few writes and is never copied whole."""
    start = size = 0
    for end, fragment in enumerate(fragments, 1):
        size += len(fragment)
        if size >= _BLOCK_BYTES or end == len(fragments):
            yield b"".join(fragments[start:end])
            start, size = end, 0
