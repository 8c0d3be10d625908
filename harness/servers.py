"""Runs `memwatch serve` as a user would, on a free port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

#: The `memwatch` command of this interpreter's environment.
COMMAND = (sys.executable, "-P", "-m", "memwatch_cli")
#: The client is shared, because making one takes 50 ms. It has no keep-alive, so that no call meets a
#: connection that is closing.
HTTP = httpx.Client(trust_env=False, timeout=200, limits=httpx.Limits(max_keepalive_connections=0))
_START_SECONDS = 420  # FlashInfer may have to compile its kernels.


@dataclass(frozen=True)
class Server:
    """A running `memwatch serve`."""

    url: str
    process: subprocess.Popen[bytes]
    #: Its working directory, which holds `memwatch-runs/` and `log`.
    folder: Path

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def memory(self) -> Any:
        return HTTP.get(f"{self.url}/memory").raise_for_status().json()


@contextmanager
def serving(*options: object, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("wb") as log:
        command = [*COMMAND, "serve", "--port=0", *map(str, options)]
        process = subprocess.Popen(
            command, cwd=name, stdout=log, stderr=log, env={**os.environ, **(env or {})}
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (
                url := re.search(r"Serving .* at (http://[\w.:]+)", text := Path(log.name).read_text())
            ):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{text}")
                time.sleep(0.1)
            yield Server(url[1], process, Path(name))
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
