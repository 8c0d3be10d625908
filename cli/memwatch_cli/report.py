"""`memwatch report`."""

import io
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from memwatch.errors import MemwatchError
from memwatch.recording.records import Run
from memwatch.recording.runs import open_run, open_runs
from memwatch.recording.schema import SUFFIX
from memwatch_cli.errors import explained
from memwatch_reports import as_json, page, perfetto, terminal

Format = Literal["text", "json", "html", "perfetto"]
_BY_SUFFIX: dict[str, Format] = {".json": "json", ".html": "html", ".htm": "html"}


def report(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(
            help="A run's folder, or a folder of runs. Several are merged.", show_default="the newest run"
        ),
    ] = None,
    format: Annotated[Format | None, typer.Option(show_default="by the file's ending, or text")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Write to this file.")] = None,
) -> None:
    """Show a run's timelines, ledgers and findings."""
    with explained():
        if output is not None and output.suffix == SUFFIX:
            raise MemwatchError(f"-o {output} would replace a recording; the run goes before -o")
        opened = open_runs(runs) if runs else open_run()
        format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
        if format != "text" or output is not None:
            for note in opened.notes:
                Console(stderr=True).print(terminal.plain(note), soft_wrap=True)
        if format == "text" and output is None:
            Console().print(terminal.render(opened))
            return
        renderers = {"text": _text, "json": as_json.render, "html": page.render, "perfetto": perfetto.render}
        content = renderers[format](opened).encode(errors="replace")
        if output is None:
            sys.stdout.buffer.write(content)
            return
        try:
            output.write_bytes(content)
        except OSError as error:
            raise MemwatchError(f"cannot write {output}: {error.strerror}") from error
        typer.echo(f"Wrote {output}", err=True)


def _text(run: Run) -> str:
    text = io.StringIO()
    Console(file=text, width=100, color_system=None).print(terminal.render(run))
    return text.getvalue()
