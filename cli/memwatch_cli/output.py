"""Writes a command's result to the terminal or to a file, and defines the options that choose which."""

import io
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console, RenderableType

from memwatch.errors import MemwatchError
from memwatch.recording.schema import SUFFIX

Output = Annotated[
    Path | None, typer.Option("-o", "--output", help="Write the result to this file.", metavar="FILE")
]
FORMAT_OPTION = typer.Option(help="The format of the result.", show_default="by the file's ending, or text")
TextOrJson = Annotated[Literal["text", "json"] | None, FORMAT_OPTION]


def wants_json(format: str | None, output: Path | None) -> bool:
    """Returns whether `--format`, or else the ending of the output file, asks for JSON."""
    return format == "json" or (format is None and output is not None and output.suffix.lower() == ".json")


def check_output(output: Path | None, *inputs: Path) -> None:
    """Refuses an output path that has no folder, or that would replace a recording or one of `inputs`.

    Commands call this before their work, so that a long job does not end with nowhere to put its result.
    """
    if output is not None and output.suffix == SUFFIX:
        raise MemwatchError(f"-o {output} would replace a recording; the run goes before -o")
    if output is not None and output.resolve() in (each.resolve() for each in inputs):
        raise MemwatchError(f"-o {output} would replace an input")
    if output is not None and not output.parent.is_dir():
        raise MemwatchError(f"cannot write {output}: there is no folder {output.parent}")


def emit(result: bytes | RenderableType, output: Path | None, *, stderr: bool = False) -> None:
    """Writes the result to `output`, or else prints it. Rich draws it, unless it is bytes or a string."""
    if not isinstance(result, str | bytes):
        if output is None:
            Console(stderr=stderr).print(result)
            return
        Console(file=(text := io.StringIO()), width=100, color_system=None).print(result)
        result = text.getvalue()
    content = result if isinstance(result, bytes) else result.encode(errors="replace")
    if output is None:
        sys.stdout.buffer.write(content)
        return
    try:
        output.write_bytes(content)
    except OSError as error:
        raise MemwatchError(f"cannot write {output}: {error.strerror}") from error
    typer.echo(f"Wrote {output}", err=True)
