"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from memwatch.recording.records import Run
from memwatch_reports.as_json import summary
from memwatch_runtime.errors import ApiError
from memwatch_runtime.http.guards import RequireKey, read_body
from memwatch_runtime.http.openai import OpenAiApi
from memwatch_runtime.http.reply import Generation, Reply, error_response, json_response


def create_app(api: OpenAiApi, read_memory: Callable[[], Run], api_key: str | None) -> FastAPI:
    app = FastAPI(title="memwatch", docs_url=None, redoc_url=None)
    if api_key is not None:
        app.add_middleware(RequireKey, key=api_key)
    started = int(time.time())
    # One thread, which bounds the memory that tokenising takes at any moment.
    tokenising = ThreadPoolExecutor(1, "tokenise")
    reading: asyncio.Task[Run] | None = None

    async def generate(request: Request, prepare: Callable[[bytes], Generation]) -> Response:
        api.dispatcher.check_room()
        body = await read_body(request)
        return Reply(await asyncio.get_running_loop().run_in_executor(tokenising, prepare, body))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, api.completion)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, api.chat)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": api.name, "object": "model", "created": started, "owned_by": "memwatch"}
        return json_response({"object": "list", "data": [card | {"max_model_len": api.context_length}]})

    @app.get("/health")
    async def health() -> Response:
        serving = api.dispatcher.closed_because is None
        return json_response({"status": "ok" if serving else "stopping"}, 200 if serving else 503)

    @app.get("/memory")
    async def memory() -> Response:
        # Callers share a reading in progress, or a silent worker would make them queue for a second each.
        nonlocal reading
        if reading is None or reading.done():
            reading = asyncio.create_task(asyncio.to_thread(read_memory))
        return json_response(summary(await asyncio.shield(reading), now=time.time()))

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        return error_response(
            ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
        )

    return app
