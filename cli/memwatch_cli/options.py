"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from memwatch.errors import MemwatchError
from memwatch.recording.folders import new_run_folder
from memwatch.units import parse_bytes
from memwatch_runtime.settings import DeviceName, DtypeName


def engine(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **options)


def http(text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="HTTP", **options)


def ranks(text: str, *names: str, min: int) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Ranks", min=min, max=1024, metavar="N")


def size(text: str, **options: Any) -> Any:
    return typer.Option(help=text, parser=_size, metavar="SIZE", **options)


def _size(text: str) -> int:
    try:
        size = parse_bytes(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    if not 0 < size < 2**60:
        raise typer.BadParameter(f"{text} is no size that a device could have")
    return size


def _fraction(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter("it must be above 0 and at most 1")
    return value


def _no_code(given: bool) -> bool:
    if given:
        typer.echo("--trust-remote-code is not needed: memwatch never runs code from a checkpoint.", err=True)
    return False


def _count(text: str, default: str) -> Any:
    return engine(text, min=1, max=2**31 - 1, metavar="N", show_default=default)


def one_budget(budget: int | None, fraction: float | None) -> None:
    if budget is not None and fraction is not None:
        raise typer.BadParameter("--memory-budget and --mem-fraction-static both set the ceiling; give one")


def url(text: str | None) -> str | None:
    """Without a scheme it is HTTP."""
    if text is None:
        return None
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return parts.geturl()
    except ValueError:
        pass
    raise typer.BadParameter("give a URL such as http://127.0.0.1:30000, with no user or password in it")


def run_folder(wanted: Path | None) -> Path:
    try:
        return new_run_folder(wanted)
    except OSError as error:
        raise MemwatchError(f"cannot record in {error.filename}: {error.strerror}; set --run-dir") from error


KEY_VARIABLE = "MEMWATCH_API_KEY"
ApiKey = Annotated[str | None, typer.Option(help="The server's key.", envvar=KEY_VARIABLE)]
RunDir = Annotated[Path | None, typer.Option(help="Where to record.", show_default="under memwatch-runs/")]
MemoryBudget = Annotated[
    int | None,
    size(
        "Each worker's ceiling on its device, as in 2GiB.",
        rich_help_panel="Engine",
        show_default="90% of what is free",
    ),
]
TrustCode = Annotated[bool, engine("Accepted, and ignored.", "--trust-remote-code", callback=_no_code)]
MemFraction = Annotated[float | None, engine("The same, as a share of the device.", callback=_fraction)]
TpSize = Annotated[int, ranks("Ranks that share each copy of the model.", "--tp-size", "--tp", min=1)]
DpSize = Annotated[int, ranks("Copies of the model.", "--dp-size", "--dp", min=1)]
Device = Annotated[DeviceName, engine("auto is CUDA if there is a GPU.")]
Dtype = Annotated[DtypeName, engine("The type of weights and KV.")]
ContextLength = Annotated[int | None, _count("Tokens in one request.", "the model's")]
MaxTotalTokens = Annotated[int | None, _count("Tokens in the KV pool.", "what the budget leaves")]
MaxRunning = Annotated[int | None, _count("Requests in one step.", "CPU 32, CUDA 256")]
ChunkSize = Annotated[int | None, _count("Prompt tokens in one step.", "CPU 512, CUDA 4096")]
NoGraphs = Annotated[bool, engine("Decode without graphs.", "--disable-cuda-graph")]
VisionCache = Annotated[
    int | None,
    engine("Image embeddings kept on each rank.", min=1, max=2**20, metavar="N", show_default="up to 256"),
]
EncoderTokens = Annotated[
    int | None,
    engine(
        "A Qwen or Kimi image is scaled down to this.",
        min=4,
        max=2**20,
        metavar="N",
        show_default="the checkpoint's limit, if it fits",
    ),
]
MaxQueued = Annotated[int, http("Past this, requests get 429.", min=0, metavar="N")]
MaxOutput = Annotated[int, http("Output that the front end may hold.", min=1, max=2**20, metavar="N")]
