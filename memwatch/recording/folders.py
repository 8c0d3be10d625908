"""Where runs are kept."""

from __future__ import annotations

import itertools
import time
from pathlib import Path

from memwatch.recording.schema import SUFFIX

DEFAULT_ROOT = Path("memwatch-runs")


def recordings_in(folder: Path) -> list[Path]:
    # Hidden files are not ours: macOS leaves a `._name` beside each file that it archives.
    return sorted(path for path in folder.glob(f"*{SUFFIX}") if not path.name.startswith("."))


def new_run_folder(wanted: Path | None = None) -> Path:
    """Creates a folder that holds no run: `wanted`, or a dated one inside it if it is taken."""
    parent = wanted or DEFAULT_ROOT
    parent.mkdir(parents=True, exist_ok=True)
    if wanted is not None and not recordings_in(wanted):
        return wanted
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def runs_under(root: Path) -> list[Path]:
    """The run folders directly inside `root`."""
    return [folder for folder in root.glob("*/") if recordings_in(folder)]
