"""The bound on the bodies that are held at once."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from starlette.requests import Request

from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.bodies import BodyReader


def request(size):
    async def receive():
        return {"type": "http.request", "body": b"x" * size}

    return Request({"type": "http", "headers": []}, receive)


def test_requests_that_are_still_being_prepared_are_bounded_together():
    async def fill_twice():
        bodies = BodyReader(100)
        for _ in range(2):
            async with AsyncExitStack() as stack:
                held = [await stack.enter_async_context(bodies.read(request(100))) for _ in range(8)]
                with pytest.raises(ApiError) as refused:
                    await stack.enter_async_context(bodies.read(request(1)))
            assert (held, refused.value.status) == ([b"x" * 100] * 8, 429)

    asyncio.run(fill_twice())
