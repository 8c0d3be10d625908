"""What a request must pass before a route looks at it."""

import asyncio
import base64
import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from memwatch.units import format_bytes
from memwatch_runtime.budget.frontend import ALL_BODIES, BODIES
from memwatch_runtime.frontend.buffers import Buffer
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.reply import error_response

#: An upload times out when it has fallen this far behind the slowest rate, in bytes a second.
_UPLOAD_SECONDS, _UPLOAD_RATE = 20.0, 4096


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


@dataclass(eq=False)
class _Upload:
    timeout: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    displaced: bool = False


class Bodies:
    """Bounds the bodies of requests that have arrived and are not yet in the queue.

    When there is no room, the oldest unfinished uploads give way, so stalled ones cannot keep others out.
    """

    def __init__(self, limit: int, buffer: Buffer | None = None) -> None:
        """`limit` is for one body, and `buffer` counts them all."""
        self._limit, self._buffer = limit, buffer or Buffer(BODIES, ALL_BODIES * limit)
        self._unfinished: dict[_Upload, None] = {}

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise self._too_large()
        upload = _Upload(asyncio.timeout(_UPLOAD_SECONDS))
        try:
            await self._receive(request, upload)
            yield upload.body
        except ClientDisconnect as error:
            raise ApiError(400, "the client hung up") from error
        finally:
            self._discard(upload)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        self._unfinished[upload] = None
        try:
            async with upload.timeout:
                async for chunk in request.stream():
                    self._add(upload, chunk)
        except TimeoutError:
            if not upload.displaced:
                raise ApiError(408, "the body stalled, or came too slowly") from None
        finally:
            self._unfinished.pop(upload, None)
        if upload.displaced:
            raise ApiError(429, "the queue is full of requests that are still being read; retry later")

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        if len(upload.body) + len(chunk) > self._limit:
            raise self._too_large()
        while not upload.displaced and self._buffer.held + len(chunk) > self._buffer.limit:
            self._displace(next(x for x in self._unfinished if x.body or x is upload))
        if upload.displaced:
            raise TimeoutError
        upload.body += chunk
        self._buffer.held += len(chunk)
        earned = (upload.timeout.when() or 0) + len(chunk) / _UPLOAD_RATE
        upload.timeout.reschedule(min(earned, asyncio.get_running_loop().time() + _UPLOAD_SECONDS))

    def _displace(self, upload: _Upload) -> None:
        del self._unfinished[upload]
        upload.displaced = True
        self._discard(upload)
        if not upload.timeout.expired():
            upload.timeout.reschedule(0)

    def _discard(self, upload: _Upload) -> None:
        self._buffer.held -= len(upload.body)
        upload.body = bytearray()

    def _too_large(self) -> ApiError:
        return ApiError(413, f"the body is larger than the limit of {format_bytes(self._limit)}")
