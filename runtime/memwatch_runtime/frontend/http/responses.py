"""JSON responses, for results and for errors."""

from typing import Any

import msgspec
from starlette.responses import Response

from memwatch_runtime.frontend.errors import ApiError

Json = dict[str, Any]


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return json_response(error.body(), error.status, headers)
