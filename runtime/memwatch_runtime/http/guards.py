"""What a request must pass before a route looks at it."""

import base64
import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from memwatch.units import format_bytes
from memwatch_runtime.errors import ApiError
from memwatch_runtime.http.reply import error_response

#: How many bodies of the largest size fit.
_ALL_BODIES = 8


def bears(scope: Scope, keys: list[str]) -> bool:
    scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key.encode()) for key in keys)


def _signed_in(scope: Scope, keys: list[str]) -> bool:
    """Through a browser's own dialogue.

    For the page only, since a browser then sends it for any site that asks.
    """
    scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    try:
        password = base64.b64decode(given).partition(b":")[2]
    except ValueError:
        return False
    return scheme.lower() == b"basic" and any(hmac.compare_digest(password, key.encode()) for key in keys)


class RequireKey:
    """Middleware, so that a route added later is guarded without asking to be."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["path"] == "/"
        if (
            scope["path"] == "/health"
            or bears(scope, self._keys)
            or (is_page and _signed_in(scope, self._keys))
        ):
            await self._app(scope, receive, send)
            return
        how = "give it as the password, with any name" if is_page else "send `Authorization: Bearer KEY`"
        response = error_response(
            ApiError(401, f"the API key is missing or wrong; {how}", code="invalid_api_key")
        )
        if is_page:
            response.headers["WWW-Authenticate"] = (
                'Basic realm="memwatch: the key is the password", charset="UTF-8"'
            )
        await response(scope, receive, send)


class Bodies:
    """Bounds the bodies of requests that have arrived and are not yet in the queue."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        too_large = f"the body is larger than the limit of {format_bytes(self._limit)}"
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise ApiError(413, too_large)
        chunks, size = [], 0
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                size, self._held = size + len(chunk), self._held + len(chunk)
                if size > self._limit:
                    raise ApiError(413, too_large)
                if self._held > _ALL_BODIES * self._limit:
                    raise ApiError(
                        429, "the queue is full of requests that are still being read; retry later"
                    )
            chunks = [b"".join(chunks)]
            yield chunks[0]
        except ClientDisconnect as error:
            raise ApiError(400, "the client hung up") from error
        finally:
            self._held -= size
