"""The `memwatch` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import os
import sys

# PYTHONPATH is often meant for a program that we run, whose `json.py` or `platform.py` must not become ours.
_LIBRARY = os.path.dirname(os.__file__)
sys.path.sort(key=lambda path: path != _LIBRARY and not path.endswith("lib-dynload"))
