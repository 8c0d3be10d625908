"""One source of readings a file. A probe that cannot read raises `UnreadableError`."""
