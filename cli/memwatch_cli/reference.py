"""Generates the command reference: `python -m memwatch_cli.reference > docs/cli.md`.

Typer has a generator too, but its output changes between releases and ignores the groups of options.
"""

import inspect
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

import typer

from memwatch_cli.main import app

REGENERATE = "python -m memwatch_cli.reference > docs/cli.md"
_INTRODUCTION = f"""\
# Command reference

This page is generated from the commands' own help. To update it, run `{REGENERATE}`.

`serve`, `plan` and `check MODEL` need the `serve` extra. Every command takes `--help`, and
`memwatch --version` prints the version. A `SIZE` is written like `512MiB` or `2GiB`.

| Exit status | Meaning |
|---|---|
| 0 | The command did its job, and `check` or `diff` found nothing |
| 1 | `check` found a leak, or `diff` a regression |
| 2 | The command could not do its job, or `check` could not decide |

`run` exits with the status of the program that it ran.
"""


def markdown() -> str:
    """Returns the whole page."""
    group: Any = typer.main.get_command(app)
    lines = [_INTRODUCTION, "| Command | Purpose |", "|---|---|"]
    for name, command in group.commands.items():
        lines.append(_row(f"[`{name}`](#memwatch-{name})", " ".join(command.help.split("\n\n")[0].split())))
    for name, command in group.commands.items():
        lines += _section(name, command)
    return "\n".join(lines) + "\n"


def _section(name: str, command: Any) -> Iterator[str]:
    """Yields one command's lines, with a table for each group of options that `--help` shows."""
    yield from ("", f"## `memwatch {name}`", "", inspect.cleandoc(command.help))
    types = get_type_hints(command.callback)
    groups: dict[str, list[Any]] = {}
    for parameter in command.params:
        groups.setdefault(parameter.rich_help_panel or "", []).append(parameter)
    for title, parameters in groups.items():
        if title:
            yield from ("", f"### {title}")
        yield from ("", "| Argument or option | Meaning | Default |", "|---|---|---|")
        yield from (_row(f"`{_usage(x, types[x.name])}`", _meaning(x), _default(x)) for x in parameters)


def _usage(parameter: Any, annotation: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    names = ", ".join(parameter.opts)
    if parameter.is_flag:
        return names
    choices = "|".join(_choices(annotation))
    return f"{names} {choices or parameter.metavar or parameter.name.rpartition('_')[2].upper()}"


def _choices(annotation: Any) -> list[str]:
    """Returns the values of a `Literal` type, which may be optional."""
    if isinstance(annotation, str):
        return [annotation]
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _meaning(parameter: Any) -> str:
    variable = f" It can also be set as `{parameter.envvar}`." if parameter.envvar else ""
    least = getattr(parameter, "min", None)
    minimum = f" The minimum is {least:g}." if least not in (None, 0, 1) else ""
    return f"{parameter.help or ''}{minimum}{variable}"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    return "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(markdown(), end="")
