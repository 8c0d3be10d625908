"""Reads files for an agent, which has no descriptors of its own."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Sequence

_MACHINE_FILES = r"/proc(/meminfo|/vmstat|/\d+/(statm|comm))?|/dev/shm|/sys/(fs/cgroup|kernel/mm)/.*"


class AgentFiles:
    """Reads only what one agent needs: memory figures, and Python files in the `code` folders.

    It allows nothing else, because a program may give up its privileges after it starts.
    """

    def __init__(self, pid: int, code: Sequence[str]) -> None:
        self._own = f"/proc/{pid}"
        self._figures = re.compile(f"{_MACHINE_FILES}|{self._own}/.*")
        self._code = tuple(os.path.normpath(folder) + "/" for folder in code if folder)

    def read(self, path: str, size: int | None = None, offset: int = 0) -> bytes:
        with open(self._allowed(path), "rb", buffering=0) as file:
            return file.readall() if size is None else os.pread(file.fileno(), size, offset)

    def list(self, path: str) -> Sequence[str]:
        return os.listdir(self._allowed(path))

    def _allowed(self, path: str) -> str:
        path = os.path.normpath(re.sub(r"^/proc/self(?=/)", self._own, path))
        if path.startswith(self._code) and path.endswith((".py", ".pyc")):
            return path
        if self._figures.fullmatch(real := os.path.realpath(path)):
            return real
        raise PermissionError(errno.EACCES, "the watcher does not read that for an agent")
