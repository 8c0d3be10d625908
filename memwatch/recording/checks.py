"""Validates stored records, so that a file with nonsense in it fails as it is read and not mid-report."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

Record = TypeVar("Record")
_TIMES, _LAST_TIME = ("time", "started", "ended", "since"), 10**11


def checked(record: Record) -> Record:
    """Returns the record, or raises `ValueError` if a field does not match its annotation.

    A float is accepted in place of an integer.
    """
    for field in fields(record):  # type: ignore[arg-type]
        value = getattr(record, field.name)
        if not _is(value, str(field.type)) or (field.name in _TIMES and not 0 <= (value or 0) < _LAST_TIME):
            raise ValueError(f"{field.name} is {str(value)[:40]!r}")
    return record


def _is(value: Any, kind: str) -> bool:
    if kind.endswith(" | None"):
        return value is None or _is(value, kind.removesuffix(" | None"))
    if kind in ("int", "float"):
        return isinstance(value, int | float) and abs(value) < 2**63
    if kind.startswith("dict[str, "):
        return isinstance(value, dict) and all(_is(x, kind[10:-1]) for x in value.values())
    if kind.startswith("list["):
        return isinstance(value, list) and all(_is(x, kind[5:-1]) for x in value)
    if is_dataclass(value):
        return checked(value) is value
    return kind in ("Any", "bool") or isinstance(value, str)
