"""Runs the `memwatch` command inside the test's own process, which is much quicker than starting one."""

from typer.testing import CliRunner

from memwatch_cli.main import app


def invoke(*arguments, input=None, columns=400):
    """Returns Typer's result, which has `exit_code`, `stdout` and `stderr`."""
    return CliRunner().invoke(app, [*map(str, arguments)], input=input, env={"COLUMNS": str(columns)})
