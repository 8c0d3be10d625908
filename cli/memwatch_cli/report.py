"""`memwatch report`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console, RenderableType

from memwatch.recording.records import Run
from memwatch.recording.runs import open_run, open_runs
from memwatch_cli.errors import explained
from memwatch_cli.output import Output, check_output, emit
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
    output: Output = None,
) -> None:
    """Show a run's timelines, ledgers and findings."""
    with explained():
        check_output(output)
        opened = open_runs(runs) if runs else open_run()
        format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
        if format != "text" or output is not None:
            for note in opened.notes:
                Console(stderr=True).print(terminal.plain(note), soft_wrap=True)
        renderers: dict[Format, Callable[[Run], RenderableType]] = {
            "text": terminal.render,
            "json": as_json.render,
            "html": page.render,
            "perfetto": perfetto.render,
        }
        emit(renderers[format](opened), output)
