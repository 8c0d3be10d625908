"""The guard on routes that change the server for everyone."""

import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request

from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.guards import bears


def require_control(request: Request, admin_key: str | None) -> None:
    """Raises `ApiError` unless the caller has the admin key or, if there is none, is on this machine."""
    headers, host = request.headers, request.headers.get("host", "")
    # A page in the operator's browser is on this machine too.
    foreign_origin = headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}")
    if foreign_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise ApiError(403, "a control route cannot be called from another site's page")
    if admin_key is not None:
        if not bears(request.scope, [admin_key]):
            raise ApiError(
                401, "this control route needs the key given as --admin-api-key", code="invalid_api_key"
            )
        return
    # A foreign Host is a name rebound to loopback, or a proxy that passes on callers from elsewhere.
    proxied = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
    if proxied or not (request.client and _is_loopback(request.client.host) and _is_loopback(_name(host))):
        raise ApiError(
            403, "beyond loopback, or under another host name, control routes need --admin-api-key"
        )


def _name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return name == "localhost"
