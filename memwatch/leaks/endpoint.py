"""An HTTP server under test.

Each request has a connection of its own, so that it can hang up at any stage.
"""

from __future__ import annotations

import http.client
import json
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from memwatch.errors import MemwatchError

Stage = Literal["upload", "waiting", "head", "stream"]
_SECONDS = 900


class RefusedError(MemwatchError):
    """The server answered, but not as that kind of request expects."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(default=None, repr=False)

    def call(self, path: str, body: Any = None, *, method: str = "POST", refusal: bool = False) -> bytes:
        """Raises `RefusedError` unless it is answered with success or, given `refusal`, with a 4xx."""
        with closing(self._sent(method, path, body)) as connection:
            response = connection.getresponse()
            content = response.read()
        if response.status // 100 != (4 if refusal else 2):
            said = content[:300].decode(errors="replace").strip()
            raise RefusedError(f"{path.partition('?')[0]} answered {response.status}: {said}")
        return content

    def get(self, path: str) -> Any:
        return json.loads(self.call(path, method="GET"))

    def hang_up(self, path: str, body: Any, stage: Stage) -> None:
        with closing(self._sent("POST", path, body, whole=stage != "upload")) as connection:
            if stage in ("upload", "waiting"):
                time.sleep(0.02)
                return
            with closing(connection.getresponse()) as response:
                if response.status != 200:
                    raise RefusedError(f"{path} answered {response.status}")
                while stage == "stream" and (line := response.readline()) and not line.startswith(b"data:"):
                    pass

    def _sent(self, method: str, path: str, body: Any, *, whole: bool = True) -> http.client.HTTPConnection:
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        content = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        if self.key is not None:
            headers["Authorization"] = f"Bearer {self.key}"
        connection = kind(parts.netloc, timeout=_SECONDS)
        try:
            connection.request(
                method, parts.path + path, content if whole else content[: len(content) // 2], headers
            )
        except BaseException:
            connection.close()
            raise
        return connection
