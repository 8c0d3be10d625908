"""`memwatch serve`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from memwatch_cli.errors import explained
from memwatch_runtime.settings import (
    DEFAULT_MODEL,
    BackendName,
    DeviceName,
    DtypeName,
    EngineSettings,
    LoadFormat,
    ServerSettings,
    Watch,
)

_DEFAULTS = ServerSettings()
_KEY_VARIABLE = "MEMWATCH_API_KEY"


def _http(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="HTTP", **options)


def _engine(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **options)


def _count(text: str, default: str) -> Any:
    return _engine(text, min=1, max=2**31 - 1, metavar="N", show_default=default)


def _recording(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Recording", **options)


def serve(
    model: Annotated[
        str | None, typer.Argument(help="A hub name, or a folder of safetensors.", show_default=DEFAULT_MODEL)
    ] = None,
    model_path: Annotated[str | None, typer.Option(help="The same, as SGLang spells it.")] = None,
    host: Annotated[str, _http("The address to listen on.")] = _DEFAULTS.host,
    port: Annotated[int, _http("0 picks a free one.", min=0, max=65535, metavar="N")] = _DEFAULTS.port,
    api_key: Annotated[str | None, _http("Guards all but /health.", envvar=_KEY_VARIABLE)] = None,
    served_model_name: Annotated[str | None, _http("The model's name in the API.")] = None,
    chat_template: Annotated[Path | None, _http("A Jinja file.", exists=True, dir_okay=False)] = None,
    max_queued_requests: Annotated[
        int, _http("Past this, requests get 429.", min=0, metavar="N")
    ] = _DEFAULTS.max_queued_requests,
    device: Annotated[DeviceName, _engine("auto is CUDA if there is a GPU.")] = "auto",
    base_gpu_id: Annotated[
        int, _engine("Which of the visible GPUs to use.", min=0, max=1023, metavar="N")
    ] = 0,
    dtype: Annotated[DtypeName, _engine("The type of weights and KV.")] = "auto",
    load_format: Annotated[LoadFormat, _engine("dummy makes random weights.")] = "auto",
    attention_backend: Annotated[BackendName, _engine("auto is the fastest that can run.")] = "auto",
    context_length: Annotated[int | None, _count("Tokens in one request.", "the model's")] = None,
    max_total_tokens: Annotated[int | None, _count("Tokens in the KV pool.", "by free memory")] = None,
    max_running_requests: Annotated[int | None, _count("Requests in one step.", "CPU 32, CUDA 256")] = None,
    chunked_prefill_size: Annotated[
        int | None, _count("Prompt tokens in one step.", "CPU 512, CUDA 4096")
    ] = None,
    disable_cuda_graph: Annotated[bool, _engine("Decode without graphs.", "--disable-cuda-graph")] = False,
    watch: Annotated[Watch, _recording("off records nothing.")] = _DEFAULTS.watch,
    run_dir: Annotated[
        Path | None, _recording("Where to record.", show_default="under memwatch-runs/")
    ] = None,
) -> None:
    """Serve a model through OpenAI's API, and record where its memory goes."""
    if model and model_path and model != model_path:
        raise typer.BadParameter("give the model once, as an argument or as --model-path")
    # An unset shell variable must not open the server to all, or serve another model.
    for name, value in (
        ("--api-key", os.environ.get(_KEY_VARIABLE) if api_key is None else api_key),
        ("--host", host),
        ("--model-path", model_path),
        ("MODEL", model),
    ):
        if value is not None and not value.strip():
            raise typer.BadParameter("it is empty", param_hint=name)
    engine = EngineSettings(
        device=device,
        base_gpu_id=base_gpu_id,
        dtype=dtype,
        load_format=load_format,
        attention_backend=attention_backend,
        context_length=context_length,
        max_running_requests=max_running_requests,
        max_total_tokens=max_total_tokens,
        chunked_prefill_size=chunked_prefill_size,
        disable_cuda_graph=disable_cuda_graph,
    )
    settings = ServerSettings(
        model=model or model_path or DEFAULT_MODEL,
        host=host,
        port=port,
        served_model_name=served_model_name,
        chat_template=chat_template,
        api_key=api_key and api_key.strip(),
        max_queued_requests=max_queued_requests,
        watch=watch,
        run_dir=run_dir,
        engine=engine,
    )
    from memwatch_runtime import server

    with explained():
        server.serve(settings)
