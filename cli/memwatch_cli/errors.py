"""How a command ends when it cannot do its job."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from memwatch.errors import MemwatchError


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except MemwatchError as error:
        typer.echo(f"memwatch: {error}", err=True)
        raise typer.Exit(2) from None
