"""Builds the environment that lets a worker pause GPU memory, without importing torch or touching CUDA."""

import os
import runpy
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

SAVER = "torch_memory_saver"
#: The environment variable that tells a worker why the library was not preloaded.
OBSTACLE_VARIABLE = "MEMWATCH_CANNOT_PAUSE"


def with_saver(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns `environment` with torch-memory-saver preloaded, or with the reason why it cannot be."""

    def without(reason: str) -> dict[str, str]:
        return {**environment, OBSTACLE_VARIABLE: reason}

    def prepended(name: str, *paths: Path) -> dict[str, str]:
        kept = [path for path in environment.get(name, "").split(os.pathsep) if path and SAVER not in path]
        return {name: os.pathsep.join([*map(str, paths), *kept])}

    saver, torch = _folder(SAVER), _folder("torch")
    if saver is None or torch is None:
        return without("torch-memory-saver is not installed; install memwatch's `cuda` extra")
    # The library itself checks only the first of these variables.
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        for setting in ("expandable_segments:True", "backend:cudaMallocAsync"):
            if setting in environment.get(name, "").replace(" ", ""):
                return without(f"torch-memory-saver does not work with {setting}, which {name} sets")
    major = (runpy.run_path(str(torch / "version.py")).get("cuda") or "none").partition(".")[0]
    libraries = list(saver.parent.glob(f"{SAVER}_hook_mode_preload_cu{major}.*.so"))
    if not libraries:
        return without(f"torch-memory-saver has no library for this torch's CUDA ({major})")
    # The library has no search path of its own, and pip's CUDA runtime is on none of the system's.
    runtimes = [path.parent for path in torch.parent.glob(f"nvidia/*/lib/libcudart.so.{major}")]
    preloaded = {**environment, **prepended("LD_PRELOAD", libraries[0]), "NCCL_GRAPH_REGISTER": "0"}
    preloaded |= prepended("LD_LIBRARY_PATH", *runtimes) if runtimes else {}
    loaded = subprocess.run([sys.executable, "-S", "-c", ""], env=preloaded, capture_output=True, text=True)
    if loaded.returncode or "LD_PRELOAD" in loaded.stderr:
        return without(f"torch-memory-saver cannot be loaded: {loaded.stderr.strip()}")
    return preloaded


def _folder(package: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None
