"""The `memwatch` command, with one module for each subcommand.

Each subcommand imports its heavy dependencies only when it runs, so that `--help` is quick and works without
the `serve` extra.
"""

import os
import sys

# Put the standard library first. PYTHONPATH is often meant for the program that memwatch runs, and that
# program's `json.py` or `platform.py` must not be imported here.
_LIBRARY = os.path.dirname(os.__file__)
sys.path.sort(key=lambda path: path != _LIBRARY and not path.endswith("lib-dynload"))
