"""The routes that say whether the server can generate."""

import asyncio

from fastapi import APIRouter, Response

from memwatch_runtime.frontend.dispatcher import Dispatcher
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.responses import json_response
from memwatch_runtime.frontend.prompts import PreparedPrompt
from memwatch_runtime.frontend.state import ServingState

_PROBE_SECONDS = 20


def health_routes(dispatcher: Dispatcher, state: ServingState, prompt: PreparedPrompt) -> APIRouter:
    """Returns `/health`, `/health_generate` and `/is_sleeping`. The first two try replicas with `prompt`."""
    routes = APIRouter()

    async def check_health() -> None:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await dispatcher.check_health(prompt)
        except TimeoutError:
            raise ApiError(503, f"a replica generated no token within {_PROBE_SECONDS} seconds") from None
        except ApiError as error:
            if error.code != "paused":  # A paused server is healthy.
                raise

    def status() -> Response:
        if state.closed_because is not None or state.has_mixed_weights:
            return json_response({"status": "no weights" if state.has_mixed_weights else "stopping"}, 503)
        return json_response({"status": "ok" if state.refusal is None else "paused"})

    @routes.get("/health")
    async def health() -> Response:
        # One request's output may overflow where others do not, so a replica that failed is tried again.
        if state.unverified_leaders and state.closed_because is None:
            try:
                await check_health()
            except ApiError:
                return json_response({"status": "cannot generate"}, 503)
        return status()

    @routes.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": state.is_paused})

    @routes.get("/health_generate")
    async def health_generate() -> Response:
        await check_health()
        return status()

    return routes
