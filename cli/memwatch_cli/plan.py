"""`memwatch plan`, which forecasts a model's memory from its config alone."""

import os
from typing import Annotated, Literal

import typer

from memwatch_cli import options
from memwatch_cli.errors import exit_on_error
from memwatch_cli.output import Output, check_output, emit
from memwatch_reports.forecast import as_json, as_text
from memwatch_runtime.settings import EngineSettings, ServerSettings, Topology

_DEFAULTS = ServerSettings()


def plan(
    model: Annotated[str, options.model("A Hugging Face model name, or a folder with a config.json.")],
    device_memory: Annotated[
        int | None, options.size("Plan for GPUs of this size. This machine need not have one.")
    ] = None,
    memory_budget: options.MemoryBudget = None,
    mem_fraction_static: options.MemFraction = None,
    tp_size: options.TpSize = 1,
    dp_size: options.DpSize = 1,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    context_length: options.ContextLength = None,
    max_total_tokens: options.MaxTotalTokens = None,
    max_running_requests: options.MaxRunning = None,
    chunked_prefill_size: options.ChunkSize = None,
    disable_cuda_graph: options.NoGraphs = False,
    vision_cache_mib: options.VisionCache = None,
    max_encoder_tokens: options.EncoderTokens = None,
    max_queued_requests: options.MaxQueued = _DEFAULTS.max_queued_requests,
    max_output_mib: options.MaxOutput = _DEFAULTS.max_output_mib,
    trust_remote_code: options.TrustCode = False,
    format: Annotated[Literal["text", "json"], typer.Option(help="The format of the result.")] = "text",
    output: Output = None,
) -> None:
    """Show how a model's memory would be divided and how many tokens would fit, without loading it."""
    options.check_one_budget(memory_budget, mem_fraction_static)
    engine = EngineSettings(
        device=device,
        dtype=dtype,
        memory_budget=memory_budget,
        mem_fraction_static=mem_fraction_static,
        context_length=context_length,
        max_total_tokens=max_total_tokens,
        max_running_requests=max_running_requests,
        chunked_prefill_size=chunked_prefill_size,
        disable_cuda_graph=disable_cuda_graph,
        vision_cache_mib=vision_cache_mib,
        max_encoder_tokens=max_encoder_tokens,
    )
    settings = ServerSettings(
        model=model,
        max_queued_requests=max_queued_requests,
        max_output_mib=max_output_mib,
        topology=Topology(tp_size, dp_size),
        engine=engine,
    )
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with exit_on_error():
        check_output(output)
        from memwatch_runtime.budget.forecast import forecast

        result = forecast(settings, device_memory)
        emit(as_json(result) if format == "json" else as_text(result), output)
