"""Reads a user's own requests from a file of JSON lines."""

from __future__ import annotations

import itertools
import json
import random
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from memwatch.errors import MemwatchError
from memwatch.leakcheck.endpoint import Endpoint
from memwatch.leakcheck.traffic import CHAT, COMPLETIONS, Request
from memwatch.units import MIB, format_bytes

_ROUTES = {"messages": CHAT, "prompt": COMPLETIONS, "text": "/generate", "input_ids": "/generate"}
#: A line may name only these routes, so that a file cannot reach a control route.
_ALLOWED = (*dict.fromkeys(_ROUTES.values()), "/v1/responses", "/v1/messages", "/v1/embeddings")
_MAX_BYTES, _MAX_KINDS = 256 * MIB, 32


class UserRequest(NamedTuple):
    """One line of the file."""

    kind: str
    route: str
    body: dict[str, Any]


def read_user_requests(path: Path) -> list[UserRequest]:
    """Returns the file's requests. Raises `MemwatchError`, with the line's number, if one is malformed."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise MemwatchError(
                f"{path} is over {format_bytes(_MAX_BYTES)}; a few hundred requests are enough"
            )
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise MemwatchError(f"{path} cannot be read: {error}") from error
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            lines += [_parse(json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise MemwatchError(
                f"{path}, line {number}: {error}. Each line is one request's JSON."
            ) from error
    if not 0 < len({line.kind for line in lines}) <= _MAX_KINDS:
        raise MemwatchError(f"{path} must have requests, of at most {_MAX_KINDS} kinds")
    return lines


def as_requests(lines: list[UserRequest], endpoint: Endpoint, model: str) -> dict[str, Request]:
    """Returns a sender for each kind, which cycles through that kind's lines."""

    def send(turns: itertools.cycle[UserRequest]) -> None:
        line = next(turns)
        body = json.dumps({"model": model} | line.body if line.route != "/generate" else line.body)
        unique = body.replace("{unique}", str(random.getrandbits(48)))
        endpoint.call(line.route, unique.encode(), refusal=line.kind.startswith("rejected"))

    kinds = dict.fromkeys(line.kind for line in lines)
    return {kind: partial(send, itertools.cycle([x for x in lines if x.kind == kind])) for kind in kinds}


def _parse(entry: Any) -> UserRequest:
    """Parses a request's body, or an object with a `url` and a `body` as in OpenAI's batch files.

    Either may also have a `kind`.
    """
    if not isinstance(entry, dict) or not isinstance(body := entry.get("body", entry), dict):
        raise ValueError("it is not an object")
    route = entry.get("url") or next((route for name, route in _ROUTES.items() if name in body), None)
    if route is None:
        raise ValueError(f"it has none of {', '.join(_ROUTES)}, and no url")
    if route not in _ALLOWED:
        raise ValueError(f"its url is none of {', '.join(_ALLOWED)}")
    kind = entry.get("kind") or {CHAT: "chat", COMPLETIONS: "completion"}.get(route, route)
    return UserRequest(
        str(kind)[:60], route, {name: x for name, x in body.items() if name not in ("kind", "url")}
    )
