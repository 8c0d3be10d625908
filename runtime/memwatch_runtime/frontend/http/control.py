"""The routes that change the server for everyone, in SGLang's spelling and vLLM's."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct

from memwatch import MemwatchError
from memwatch_models.config import ModelConfig
from memwatch_models.families import read_config
from memwatch_models.hub import locate
from memwatch_runtime.frontend.controls import TAGS, Controls
from memwatch_runtime.frontend.errors import ApiError
from memwatch_runtime.frontend.http.guards import Bodies
from memwatch_runtime.frontend.http.reply import json_response
from memwatch_runtime.frontend.http.schema import parse
from memwatch_runtime.ipc.messages import PauseReport, Tag
from memwatch_runtime.settings import LoadFormat

_Seconds = Annotated[float, Query(ge=0, le=3600)]
_PATIENCE = 30.0
_BODY_BYTES = 64 << 10
_TOWER_SETTINGS = (
    *("hidden_act", "layer_norm_eps", "num_attention_heads", "num_heads", "image_size", "patch_size"),
    *("window_size", "fullatt_block_indexes", "spatial_merge_size", "temporal_patch_size", "rope_parameters"),
    *("intermediate_layers_indices", "supported_aspect_ratios", "merge_kernel_size", "norm_eps"),
)
_PROJECTOR_SETTINGS = (
    *("scale_factor", "mm_tokens_per_image", "image_grid_pinpoints", "projector_hidden_act"),
    *("vision_feature_layer", "vision_feature_select_strategy"),
)
Body = TypeVar("Body", bound=Struct)


class TagsRequest(Struct):
    tags: list[str] = []


class UpdateRequest(Struct):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_format: LoadFormat = "auto"
    abort_all_requests: bool = False
    #: SGLang's, and without effect: caches are always dropped, since they would mix old weights with new.
    flush_cache: bool = True
    torch_empty_cache: bool = False
    weight_version: str | None = None


def control_routes(controls: Controls, config: ModelConfig, model: dict[str, Any]) -> APIRouter:
    """`model` is what the information routes say of the checkpoint, which an update changes."""
    routes, bodies = APIRouter(), Bodies(_BODY_BYTES)

    async def read(request: Request, kind: type[Body]) -> Body:
        async with bodies.read(request) as body:
            return parse(body if bytes(body).strip() not in (b"", b"null") else b"{}", kind)

    def state(**more: object) -> Response:
        return json_response({"is_sleeping": controls.is_sleeping, "paused": controls.paused, **more})

    def account(ranks: list[PauseReport]) -> Response:
        return state(ranks=ranks)

    @routes.get("/flush_cache")
    @routes.post("/flush_cache")
    async def flush_cache(timeout: _Seconds = 0) -> Response:
        await controls.flush(timeout)
        return PlainTextResponse("Cache flushed.\n")

    @routes.get("/release_memory_occupation")
    @routes.post("/release_memory_occupation")
    async def release(request: Request, timeout: _Seconds = _PATIENCE) -> Response:
        tags = _tags([*(await read(request, TagsRequest)).tags, *request.query_params.getlist("tags")])
        return account(await controls.pause(tags, timeout, backup=False, abort=False))

    @routes.get("/resume_memory_occupation")
    @routes.post("/resume_memory_occupation")
    async def resume(request: Request) -> Response:
        await controls.resume(
            _tags([*(await read(request, TagsRequest)).tags, *request.query_params.getlist("tags")])
        )
        return state()

    @routes.post("/sleep")
    async def sleep(
        level: Annotated[int, Query(ge=0, le=2)] = 1,
        mode: Literal["wait", "abort"] = "wait",
        timeout: _Seconds = _PATIENCE,
    ) -> Response:
        return account(
            await controls.pause(TAGS if level else (), timeout, backup=level == 1, abort=mode == "abort")
        )

    @routes.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Response:
        # vLLM has no tag for graphs, so they wake with the KV. Any wake-up starts its `scheduling` again.
        named = [tag for tag in tags or () if tag != "scheduling"]
        wanted = _tags(named) if named or not tags else []
        await controls.resume([*wanted, *(["cuda_graph"] if "kv_cache" in wanted else [])])  # type: ignore[list-item]
        return state()

    @routes.post("/update_weights_from_disk")
    async def update_weights(request: Request, timeout: _Seconds = _PATIENCE) -> Response:
        try:
            asked = await read(request, UpdateRequest)
            folder = await asyncio.to_thread(_locate_like, asked, config)
            waited = await controls.update(folder, timeout, abort=asked.abort_all_requests)
        except ApiError as error:
            failure = {"success": False, "message": str(error), "num_paused_requests": 0}
            return json_response(failure | error.body(), error.status)
        model["model_path"] = asked.model_path
        return state(success=True, message="The weights were updated.", num_paused_requests=waited)

    return routes


def _tags(names: Sequence[str]) -> list[Tag]:
    """None named means all."""
    if unknown := [name for name in names if name not in TAGS]:
        raise ApiError(400, f"there is no tag {unknown[0][:80]!r}; the tags are {', '.join(TAGS)}", "tags")
    return [tag for tag in TAGS if tag in names or not names]


def _locate_like(asked: UpdateRequest, ours: ModelConfig) -> str | None:
    """The folder of a checkpoint that computes as ours does, or None for dummy weights."""
    try:
        theirs = read_config(folder := locate(asked.model_path, weights=asked.load_format != "dummy"))
    except (MemwatchError, OSError) as error:
        raise ApiError(400, f"nothing was changed: {error}", "model_path") from error
    served = _arithmetic(ours)
    for name, new in _arithmetic(theirs).items():
        if new != (old := served.get(name)):
            difference = f"its config has {name} {str(new)[:200]}, and the served model's {str(old)[:200]}"
            raise ApiError(400, f"nothing was changed: {difference}", "model_path")
    return None if asked.load_format == "dummy" else str(folder.absolute())


def _arithmetic(config: ModelConfig) -> dict[str, Any]:
    """Stored types and tying are checked against the tensors themselves."""
    settings = msgspec.structs.asdict(config)
    if (vision := settings.pop("vision")) is not None:
        whole = vision.for_transformers()
        tower = whole.vision_config.to_dict().items()
        settings |= {
            "image_token_id": vision.image_token_id,
            **{name: getattr(whole, name, None) for name in _PROJECTOR_SETTINGS},
        }
        settings |= {f"vision_config.{name}": value for name, value in tower if name in _TOWER_SETTINGS}
    return {
        name: value
        for name, value in settings.items()
        if name not in ("dtype", "tied_embeddings", "context_length")
    }
