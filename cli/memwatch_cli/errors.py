"""Turns an expected error into a message and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from memwatch.errors import MemwatchError


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Prints a `MemwatchError` from the block on stderr, with no traceback, and exits with status 2."""
    try:
        yield
    except MemwatchError as error:
        # With `err=True`, Typer would write UTF-8 to an ASCII stream.
        typer.echo(f"memwatch: {error}", sys.stderr)
        raise typer.Exit(2) from None
