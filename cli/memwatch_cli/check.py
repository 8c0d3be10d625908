"""`memwatch check`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from memwatch.errors import MemwatchError
from memwatch.leaks import HORIZON
from memwatch.recording.folders import new_run_folder
from memwatch.recording.runs import open_run
from memwatch_cli.errors import explained
from memwatch_cli.output import Output, check_output, emit

Format = Literal["text", "json", "junit"]
_BY_SUFFIX: dict[str, Format] = {".json": "json", ".xml": "junit"}
#: Whatever is not one of `check`'s own options goes to `serve`.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def check(
    context: typer.Context,
    horizon: Annotated[
        int,
        typer.Option(help="Growth with no plateau within this many requests is a leak.", min=64, metavar="N"),
    ] = HORIZON,
    time_limit: Annotated[float, typer.Option(help="Seconds, after which it is undecided.", min=1)] = 1800,
    only: Annotated[list[str] | None, typer.Option(help="Send just these kinds.", metavar="KIND,...")] = None,
    format: Annotated[Format | None, typer.Option(show_default="by the file's ending, or text")] = None,
    output: Output = None,
    run_dir: Annotated[
        Path | None, typer.Option(help="Where to record.", show_default="under memwatch-runs/")
    ] = None,
) -> None:
    """Start the server, hunt for leaks, and give a verdict: 0 pass, 1 leak, 2 undecided.

    Takes MODEL and all the options of `memwatch serve`.
    """
    served = _serve_options(context)
    from memwatch.leaks import gate
    from memwatch_reports import verdict as views

    kinds = [kind.strip() for listed in only or () for kind in listed.split(",")]
    keys = (key and key.strip() for key in (served["api_key"], served["admin_api_key"]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a cancelled CI job stops the server.
    with explained():
        check_output(output)
        try:
            folder = new_run_folder(run_dir)
        except OSError as error:
            raise MemwatchError(
                f"cannot record in {error.filename}: {error.strerror}; set --run-dir"
            ) from error
        command = [
            sys.executable,
            "-P",
            "-m",
            "memwatch_cli",
            "serve",
            "--port=0",
            f"--run-dir={folder}",
            *context.args,
        ]
        options = gate.Options(horizon, time_limit, kinds, *keys)
        verdict = gate.check(command, folder, options, lambda text: typer.echo(text, err=True))
        format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
        render = {"text": views.as_text, "json": views.as_json, "junit": views.as_junit}[format]
        emit(render(verdict, open_run(folder)), output)
        if output is not None:
            emit(views.as_text(verdict, open_run(folder)), None, stderr=True)
    raise typer.Exit(verdict.status)


def _serve_options(context: typer.Context) -> dict[str, Any]:
    """Parsed as `serve` will parse them, so that a mistake is reported at once."""
    group: Any = context.find_root().command
    served: dict[str, Any] = (
        group.commands["serve"].make_context("check", list(context.args), context.parent).params
    )
    if served["watch"] == "off":
        raise typer.BadParameter(
            "check finds the processes through their recording", param_hint="--watch off"
        )
    if served["node_rank"]:
        raise typer.BadParameter("run check on node 0, and serve on the others", param_hint="--node-rank")
    return served
