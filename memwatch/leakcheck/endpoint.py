"""The HTTP client with which a check calls a server.

Each request has a connection of its own, so that it can hang up at any stage.
"""

from __future__ import annotations

import http.client
import json
import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal
from urllib.parse import urlsplit

from memwatch.errors import MemwatchError
from memwatch.leakcheck.deadline import Deadline
from memwatch.units import KIB, MIB

#: When a client hangs up: halfway through the body, before the reply, after its head, or after an event.
Stage = Literal["upload", "waiting", "head", "stream"]
#: Only this much of a reply is kept. The rest is read and dropped.
_KEPT_BYTES = 64 * MIB


class RefusedError(MemwatchError):
    """The server answered, but not as that kind of request expects."""

    def __init__(self, path: str, status: int, detail: str = "") -> None:
        super().__init__(f"{path.partition('?')[0]} answered {status}: {detail}".removesuffix(": "))
        self.status = status


#: The errors with which a call to a server can fail.
FAILURES = (OSError, http.client.HTTPException, RefusedError)


class Endpoint:
    """A server's URL and key. The URL may end in `/v1`, as it does for OpenAI's clients.

    No more than `rate` requests start in a second, and none goes on past the deadline. A request fails if the
    server is silent for `seconds`.
    """

    def __init__(
        self,
        url: str,
        key: str | None = None,
        rate: float = math.inf,
        seconds: float = 900,
        deadline: Deadline | None = None,
    ) -> None:
        if key is not None and not (key.isascii() and key.isprintable()):
            raise MemwatchError("the key has a character that a header cannot carry")
        self._parts, self._key, self._deadline = urlsplit(url), key, deadline or Deadline(math.inf)
        self._seconds = seconds
        self._gap, self._next, self._lock = 1 / rate, 0.0, threading.Lock()

    def call(self, path: str, body: Any = None, *, method: str = "POST", refusal: bool = False) -> bytes:
        """Sends a request, and returns the reply's body.

        Raises `RefusedError` unless the status is a success or, if a `refusal` is expected, an error.
        """
        with closing(self._send(method, path, body)) as connection:
            response = connection.getresponse()
            content = b"".join(self._chunks(response))
        status = response.status
        is_expected = (400 <= status <= 500 and status != 401) if refusal else status < 300
        if not is_expected:
            detail = " ".join(content[:4096].decode(errors="replace").split()) if status >= 300 else ""
            if self._key:
                detail = detail.replace(self._key, "…")
            raise RefusedError(path, status, detail[:200])
        return content

    def get(self, path: str) -> Any:
        """Returns the JSON at a route."""
        try:
            return json.loads(self.call(path, method="GET"))
        except (ValueError, RecursionError) as error:
            raise RefusedError(path, 200, "not JSON") from error

    def hang_up(self, path: str, body: Any, stage: Stage) -> None:
        """Sends a request, and closes the connection at the given stage."""
        with closing(self._send("POST", path, body, whole=stage != "upload")) as connection:
            if stage in ("upload", "waiting"):
                time.sleep(0.02)
                return
            with closing(connection.getresponse()) as response:
                if response.status != 200:
                    raise RefusedError(path, response.status)
                if stage == "stream":
                    next((chunk for chunk in self._chunks(response) if b"data:" in chunk), None)

    def _chunks(self, response: http.client.HTTPResponse) -> Iterator[bytes]:
        """Reads a reply to its end, or raises `TimeoutError` at the deadline."""
        size = 0
        while chunk := response.read1(64 * KIB):
            if self._deadline.has_passed:
                raise TimeoutError("a reply did not end")
            if (size := size + len(chunk)) <= _KEPT_BYTES:
                yield chunk
        if response.length:
            raise http.client.IncompleteRead(b"", response.length)

    def _send(self, method: str, path: str, body: Any, *, whole: bool = True) -> http.client.HTTPConnection:
        """Waits for its turn, sends a request or the first half of one, and returns the connection."""
        with self._lock:
            time.sleep(self._deadline.timeout(self._next - time.monotonic(), least=0))
            self._next = time.monotonic() + self._gap
        self._deadline.check(f"a request to {path.partition('?')[0]}")
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        content = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        if self._key is not None:
            headers["Authorization"] = f"Bearer {self._key}"
        connection = kind(self._parts.netloc, timeout=self._deadline.timeout(self._seconds))
        try:
            base = self._parts.path.rstrip("/").removesuffix("/v1")
            connection.request(
                method, base + path, content if whole else content[: len(content) // 2], headers
            )
        except BaseException:
            connection.close()
            raise
        return connection
