"""What a request must pass before a route looks at it."""

import hmac

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from memwatch.units import MIB, format_bytes
from memwatch_runtime.errors import ApiError
from memwatch_runtime.http.reply import error_response

MAX_BODY_BYTES = 8 * MIB


class RequireKey:
    """Middleware, so that a route added later is guarded without asking to be."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scope["path"] == "/health" or (
            scheme.lower() == b"bearer" and hmac.compare_digest(given, self._key)
        ):
            await self._app(scope, receive, send)
        else:
            message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            await error_response(ApiError(401, message, code="invalid_api_key"))(scope, receive, send)


async def read_body(request: Request) -> bytes:
    too_large = f"the body is larger than the limit of {format_bytes(MAX_BODY_BYTES)}"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, too_large)
    except ClientDisconnect as error:
        raise ApiError(400, "the client hung up before the end of the body") from error
    return bytes(body)
