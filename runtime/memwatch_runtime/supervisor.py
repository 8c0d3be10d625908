"""Starts a worker process, waits for it to be ready, and ends it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from memwatch.errors import MemwatchError
from memwatch.recording.live import read_live, unreachable
from memwatch.recording.records import Process
from memwatch_runtime.link import Link
from memwatch_runtime.messages import Failed, FromWorker, Load, Progress, Ready, Started

_EXIT_SECONDS = 10


class WorkerProcess:
    def __init__(self, rank: int, run_dir: Path | None) -> None:
        """Call from the main thread: the kernel kills the worker when the thread that made it ends."""
        self.rank = rank
        ours, theirs = socket.socketpair()
        self.link: Link[FromWorker] = Link(ours, FromWorker)
        self._started = Started("", None)
        self._last_read: Process | None = None
        # -P: a folder in the working directory must not shadow a package.
        command = [sys.executable, "-P", "-m", "memwatch_runtime.worker", f"--rank={rank}"]
        command += [f"--parent={os.getpid()}", f"--socket={theirs.fileno()}"]
        command += [f"--run-dir={run_dir}"] if run_dir else []
        with theirs:
            # Its own session, so that Ctrl-C reaches the front end alone.
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def load(self, load: Load) -> None:
        try:
            self.link.send(load)
        except ConnectionError:
            raise MemwatchError(self.obituary()) from None

    def wait_until_ready(self, on_progress: Callable[[Progress], None]) -> Ready:
        while True:
            try:
                message = self.link.receive()
            except ConnectionError:
                raise MemwatchError(self.obituary()) from None
            match message:
                case Started():
                    self._started = message
                case Progress():
                    on_progress(message)
                case Failed():
                    raise MemwatchError(message.reason)
                case Ready():
                    return message

    def read_memory(self) -> Process:
        recording = self._started.recording
        try:
            self._last_read = read_live(self._started.agent, Path(recording) if recording else None)
        except MemwatchError as error:
            if self._last_read is None:
                raise
            return unreachable(self._last_read.info, self._last_read.devices, str(error))
        return self._last_read

    def obituary(self) -> str:
        """Why the worker's connection closed."""
        status = self._wait()
        how = (
            f"exited with status {status}" if status >= 0 else f"was ended by {signal.Signals(-status).name}"
        )
        hint = "; if that was the kernel, for memory, `dmesg` says so" if status == -signal.SIGKILL else ""
        return f"worker rank {self.rank} (pid {self.pid}) {how}{hint}"

    def stop(self) -> None:
        self.link.socket.close()
        self._wait()

    def _wait(self) -> int:
        try:
            return self._process.wait(_EXIT_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            self._process.kill()
            return self._process.wait()
