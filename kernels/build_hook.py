"""Compiles the CPU kernels when the distribution is built or installed."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path("kernels/memwatch_kernels/cpu")
COMMON = "-std=gnu11 -O3 -Wall -Wextra -shared -fPIC -fopenmp -fvisibility=hidden -ffp-contract=fast"
INSTRUCTION_SETS = {"avx2": "-mavx2 -mfma -mf16c", "avx512": "-mavx512f -mfma -mf16c"}


class CpuKernels(BuildHookInterface):
    """Builds one library for each instruction set. None links to Python, so one wheel serves all versions."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return
        compiler = shlex.split(os.environ.get("CC", "cc"))
        if shutil.which(compiler[0]) is None:
            self.app.display_warning(
                "No C compiler: on the CPU, memwatch will use PyTorch's slower operations."
            )
            return
        folder = Path(self.root, SOURCES)
        for name, flags in INSTRUCTION_SETS.items():
            library = folder / f"lib{name}.so"
            sources = sorted(folder.glob("*.c"))
            subprocess.run(
                [*compiler, *f"{COMMON} {flags}".split(), *sources, "-lm", "-o", library], check=True
            )
            build_data["artifacts"].append(f"/{SOURCES}/{library.name}")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-linux_x86_64"
