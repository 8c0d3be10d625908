"""Who may call a control route."""

import pytest
from starlette.requests import Request

from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.auth import require_control


def status(headers, client="127.0.0.1", key=None):
    raw = [(name.encode(), value.encode()) for name, value in ({"host": "127.0.0.1:30000"} | headers).items()]
    try:
        require_control(Request({"type": "http", "headers": raw, "client": (client, 1)}), key)
    except ApiError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("headers", "client", "expected"),
    [
        ({}, "127.0.0.1", 200),
        ({"host": "localhost:30000"}, "::ffff:127.0.0.1", 200),
        ({"host": "[::1]:30000"}, "::1", 200),
        ({"origin": "http://127.0.0.1:30000", "sec-fetch-site": "same-origin"}, "127.0.0.1", 200),
        ({"origin": "http://127.0.0.1:8888"}, "127.0.0.1", 403),
        ({"origin": "null"}, "127.0.0.1", 403),
        ({"sec-fetch-site": "cross-site"}, "127.0.0.1", 403),
        ({"sec-fetch-site": "same-site"}, "127.0.0.1", 403),
        ({"host": "rebound.example:30000"}, "127.0.0.1", 403),
        ({"host": "[broken"}, "127.0.0.1", 403),
        ({"x-forwarded-for": "192.0.2.1"}, "127.0.0.1", 403),
        ({}, "192.0.2.1", 403),
    ],
)
def test_without_an_admin_key_only_this_machine_s_programs_pass(headers, client, expected):
    assert status(headers, client) == expected


def test_an_admin_key_is_then_always_needed_and_does_not_let_a_page_in():
    bearer = {"authorization": "Bearer k"}
    assert status(bearer | {"host": "gpu.example"}, "192.0.2.1", "k") == 200
    assert status({}, key="k") == status(bearer, key="other") == 401
    assert status(bearer | {"sec-fetch-site": "cross-site"}, key="k") == 403
