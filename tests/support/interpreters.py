"""Finds the other Pythons that the agent must work in."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

VERSIONS = ("3.10", "3.11", "3.12", "3.13")


@functools.cache
def _find(version):
    """Looks on PATH, and beside our own installation, which is where pyenv and uv keep the others."""
    name = f"python{version}"
    for path in filter(None, [*Path(sys.base_prefix).parent.glob(f"*/bin/{name}"), shutil.which(name)]):
        found = subprocess.run(
            [path, "-c", "import sys; print(sys.executable)"], capture_output=True, text=True
        )
        if found.returncode == 0:
            return found.stdout.strip()
    return None


def interpreter(version):
    """Returns the path of that version of Python, or skips the test if it is not installed."""
    return _find(version) or pytest.skip(f"Python {version} is not installed")
