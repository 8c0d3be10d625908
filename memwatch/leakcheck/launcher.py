"""Starts the server that is to be checked, waits for it until the deadline, and stops it."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

from memwatch.leakcheck.deadline import Deadline


class Server(Protocol):
    """A server that a check has started."""

    def is_ready(self) -> bool: ...

    def raise_if_ended(self) -> None: ...

    def stop(self) -> None: ...


AnyServer = TypeVar("AnyServer", bound=Server)


def log_path(run_dir: Path) -> Path:
    """Returns the file that gets the server's output."""
    return run_dir / "server.log"


@contextmanager
def launched(
    start: Callable[..., AnyServer], run_dir: Path, deadline: Deadline, say: Callable[[str], None]
) -> Iterator[AnyServer | None]:
    """Yields the server once it is ready, or None if the deadline comes first.

    `start` is given `env` and the three standard streams, as keyword arguments for `subprocess.Popen`.
    """
    say(f"Starting the server; its log is {log_path(run_dir)}")
    with log_path(run_dir).open("wb") as log:
        server = start(env=precise_environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        while not (is_ready := server.is_ready()) and not deadline.has_passed:
            server.raise_if_ended()
            time.sleep(0.1)
        yield server if is_ready else None
    finally:
        server.stop()


def precise_environment() -> dict[str, str]:
    """Returns this process's environment, with malloc's per-thread caches of freed blocks switched off.

    glibc and jemalloc count those blocks as in use. That would be noise of up to 240 KiB a thread with glibc,
    and more with jemalloc.
    """
    tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]))
    jemalloc = ",".join(filter(None, [os.environ.get("MALLOC_CONF"), "tcache:false"]))
    return {**os.environ, "GLIBC_TUNABLES": tunables, "MALLOC_CONF": jemalloc}
