"""The routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from memwatch import Recorder, __version__
from memwatch.recording.records import Run
from memwatch_runtime.frontend.controls import Controls
from memwatch_runtime.frontend.dispatcher import Dispatcher
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.control import TagsRequest, UpdateRequest, control_routes
from memwatch_runtime.frontend.http.control_guard import require_control
from memwatch_runtime.frontend.http.document import describe_bodies
from memwatch_runtime.frontend.http.generation import Admission, Generation, Prepare
from memwatch_runtime.frontend.http.guards import RequireKey
from memwatch_runtime.frontend.http.inspection import inspection_routes
from memwatch_runtime.frontend.http.monitoring import monitoring_routes
from memwatch_runtime.frontend.http.openai import OpenAiApi
from memwatch_runtime.frontend.http.reply import error_response, json_response
from memwatch_runtime.frontend.http.schema import ChatRequest, CompletionRequest
from memwatch_runtime.frontend.http.sglang import GenerateRequest, SglangApi
from memwatch_runtime.frontend.prompts import Prompts
from memwatch_runtime.ipc.messages import Ready
from memwatch_runtime.ipc.node_messages import Answer
from memwatch_runtime.settings import ServerSettings

_HEALTH_SECONDS = 20
_BODIES = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
    "/generate": GenerateRequest,
    "/release_memory_occupation": TagsRequest,
    "/resume_memory_occupation": TagsRequest,
    "/update_weights_from_disk": UpdateRequest,
}


@dataclass(frozen=True)
class Service:
    settings: ServerSettings
    ready: Ready
    prompts: Prompts
    sampling_defaults: dict[str, Any]
    admission: Admission
    dispatcher: Dispatcher
    controls: Controls
    read_memory: Callable[[], Run]
    #: Gives a command to every process's agent.
    ask: Callable[..., list[Answer]]
    recorder: Recorder


def create_app(service: Service) -> FastAPI:
    app, settings = (
        FastAPI(title="memwatch", version=__version__, docs_url=None, redoc_url=None),
        service.settings,
    )
    if settings.api_key is not None:
        app.add_middleware(RequireKey, keys=list(filter(None, (settings.api_key, settings.admin_api_key))))
    model: dict[str, Any] = {"model_path": settings.model, "tokenizer_path": settings.model}
    _add_generation(app, service)
    _add_information(app, service, model)
    _add_health(app, service)
    app.include_router(monitoring_routes(service.read_memory, service.dispatcher))

    async def guard(request: Request) -> None:
        require_control(request, settings.admin_api_key)

    for routes in (
        control_routes(service.controls, service.prompts.config, model),
        inspection_routes(service.controls, service.ask),
    ):
        app.include_router(routes, dependencies=[Depends(guard)])

    def refuse(error: ApiError) -> Response:
        service.dispatcher.metrics.refused.labels(error.status).inc()
        return error_response(error)

    @app.exception_handler(ApiError)
    async def api_error(request: Request, error: ApiError) -> Response:
        return refuse(error)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        return refuse(
            ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
        )

    @app.exception_handler(RequestValidationError)
    async def query_error(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return refuse(ApiError(400, f"{first['loc'][-1]}: {first['msg']}", first["loc"][-1]))

    describe_bodies(app, _BODIES)
    return app


def _add_generation(app: FastAPI, service: Service) -> None:
    settings, prompts, defaults = service.settings, service.prompts, service.sampling_defaults
    openai, sglang = (
        OpenAiApi(settings.name, prompts, defaults, settings.reasoning_parser),
        SglangApi(prompts, defaults),
    )

    def reply(prepare: Prepare) -> Response:
        service.recorder.count("served")
        return Generation(service.admission, prepare)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return reply(openai.completion)

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return reply(openai.chat)

    @app.post("/generate")
    async def generate() -> Response:
        return reply(sglang.generate)


def _add_information(app: FastAPI, service: Service, model: dict[str, Any]) -> None:
    settings, ready, started = service.settings, service.ready, int(time.time())

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": settings.name, "object": "model", "created": started, "owned_by": "memwatch"}
        return json_response({"object": "list", "data": [card | {"max_model_len": ready.context_length}]})

    @app.get("/get_model_info")
    async def model_info() -> Response:
        abilities = {"is_generation": True, "has_image_understanding": service.prompts.pictures is not None}
        return json_response(model | abilities | {"model_type": service.prompts.config.family})

    @app.get("/get_server_info")
    @app.get("/server_info")
    async def server_info() -> Response:
        # Named one by one, or from structs that hold no key.
        chosen = {
            "served_model_name": settings.name,
            "version": __version__,
            "sampling_defaults": service.sampling_defaults,
            "max_total_num_tokens": ready.max_total_tokens,
        }
        parts = (settings.engine, settings.topology, ready)
        return json_response(
            model | chosen | {k: v for part in parts for k, v in msgspec.structs.asdict(part).items()}
        )


def _add_health(app: FastAPI, service: Service) -> None:
    dispatcher, controls, greeting = service.dispatcher, service.controls, service.prompts.greeting()

    async def probe() -> None:
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await dispatcher.probe(greeting)
        except TimeoutError:
            raise ApiError(503, f"a replica generated no token within {_HEALTH_SECONDS} seconds") from None
        except ApiError as error:
            if error.code != "paused":
                raise

    def state() -> Response:
        if dispatcher.closed_because is not None or controls.mixed:
            return json_response({"status": "no weights" if controls.mixed else "stopping"}, 503)
        return json_response({"status": "ok" if dispatcher.refusal is None else "paused"})

    @app.get("/health")
    async def health() -> Response:
        # One request's output may overflow where others' do not, so a replica that is in doubt is tried.
        if dispatcher.in_doubt and dispatcher.closed_because is None:
            try:
                await probe()
            except ApiError:
                return json_response({"status": "cannot generate"}, 503)
        return state()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": controls.is_sleeping})

    @app.get("/health_generate")
    async def health_generate() -> Response:
        await probe()
        return state()
