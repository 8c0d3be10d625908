"""`python -m memwatch_cli` is the `memwatch` command."""

from memwatch_cli.main import app

app(prog_name="memwatch")
