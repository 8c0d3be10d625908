"""The agent in a program that knows nothing of it. Whatever goes wrong here, the program goes on."""

from __future__ import annotations

import atexit
import ctypes
import os
import pickle
import platform
import signal
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

from memwatch.agent import names
from memwatch.agent.recorder import Recorder
from memwatch.ledger import HOST
from memwatch.oom import is_out_of_memory
from memwatch.probes.cuda_allocator import initialised_torch
from memwatch.recording.records import ProcessInfo

#: Which process has the rank that the environment gives, since its children inherit the variables.
_RANK_TAKEN = "MEMWATCH_RANK_TAKEN"
_SNAPSHOT_SECONDS = 10
_VERSIONED = ("torch", "transformers", "vllm", "sglang", "flashinfer")
#: A rank's own GPU is the one that has this many times more of its memory than any other.
_HOME_FACTOR = 4


class Guest(Recorder):
    def __init__(self, run_dir: Path, mode: str) -> None:
        self._told: dict[str, int] = {}
        self._observing, self._snapshot_at = False, float("-inf")
        # A thread inherits its mask, and ours must take no signal that the program waits for.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            super().__init__(run_dir, commands={"tell": self._hear})
            self.trace(mode)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        atexit.unregister(self.close)
        self.gauges(lambda: self._told)
        self._write()

    def hold_still(self, stack: ExitStack) -> None:
        """For a fork, so that the child inherits no lock that is held and no write that is half done."""
        for held in (self._writing, self.inspector.tracer.paused(), self._lock):
            stack.enter_context(held)

    def abandon(self) -> None:
        """Stops, and never closes a descriptor: it is the parent's, or its number is now the program's."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._recording = False
        self._closed.set()
        self._channel.abandon()
        self.inspector.tracer.abandon()

    def leave(self, error: BaseException | None) -> None:
        if self._is_ours() and self._recording and self._channel.is_open():
            if error is not None and is_out_of_memory(error):
                self._failed_to_allocate(error)
            self.close(type(error).__name__ if isinstance(error, Exception) else None)

    def _identify(self, role: str, rank: int | None) -> ProcessInfo:
        info = super()._identify(role, _own_rank())
        if info.rank is not None:
            os.environ[_RANK_TAKEN] = f"{_rank_variables()} {info.pid}"
        facts = {"python": platform.python_version()}
        info = replace(info, watched="agent", title=names.title_of(sys.orig_argv), facts=facts)
        return info if info.rank is None else replace(info, role="worker")

    def _hear(self, counters: dict[str, int] | None = None, **info: Any) -> None:
        """What the watcher knows: the engine's counts, or this process's title, role and rank."""
        with self._lock:
            self._told, self._info = counters or self._told, replace(self._info, **info)

    def _sample(self) -> None:
        if not self._closed.is_set() and not self._channel.is_open():  # The program closed its descriptor.
            self.abandon()
            _House.enter()
            return
        with suppress(Exception):
            self._notice()
        super()._sample()

    def _notice(self) -> None:
        """What the program has done since the last sample."""
        versions = {
            name: vars(sys.modules[name]).get("__version__") for name in _VERSIONED if name in sys.modules
        }
        if new := {name: str(x) for name, x in versions.items() if x and name not in self._info.facts}:
            self.describe(**new)
        if self._info.rank is None and (rank := _own_rank()) is not None:
            self._hear(role="worker", rank=rank)
        if (torch := initialised_torch()) is None:
            return
        if not self._observing:
            self._observing = True
            torch._C._cuda_attach_out_of_memory_observer(self._observe)
        self.inspector.tracer.follow_cuda()
        if self._info.rank is not None:
            meters = [(device, meter) for device, meter in self._books.meters.items() if device != HOST]
            *others, (most, home) = sorted((meter.in_use_bytes(), device) for device, meter in meters)
            device = home if all(_HOME_FACTOR * size < most for size, _ in others) else None
            if device != self._info.device:
                self._hear(device=device)

    def _observe(self, device: int, size: int, *_: int) -> None:
        """PyTorch calls this in the thread whose allocation has failed, before it raises."""
        with suppress(Exception):
            if self._is_ours():
                self._failed_to_allocate(RuntimeError(f"Tried to allocate {size} bytes on GPU {device}"))

    def _failed_to_allocate(self, error: BaseException) -> None:
        if time.monotonic() - self._snapshot_at < _SNAPSHOT_SECONDS:  # It is retrying, or this is the same.
            return
        self._snapshot_at = time.monotonic()
        self.out_of_memory(error, "the program")
        self._write()
        if (torch := initialised_torch()) is not None and self.path is not None:
            self.path.with_suffix(".oom.pickle").write_bytes(pickle.dumps(torch.cuda.memory._snapshot()))


def _rank_variables() -> str:
    return "/".join(os.environ.get(name, "") for name in names.RANK_VARIABLES)


def _own_rank() -> int | None:
    variables, _, pid = os.environ.get(_RANK_TAKEN, "").rpartition(" ")
    return None if variables == _rank_variables() and pid != str(os.getpid()) else names.rank_in(os.environ)


class _House:
    """The process's one guest. These hooks outlive it: a forked child inherits them, and gets its own."""

    guest: Guest | None = None
    run_dir, mode = Path(), "off"
    held: list[ExitStack] = []  # noqa: RUF012

    @classmethod
    def enter(cls) -> None:
        cls.guest = None
        with suppress(Exception):
            cls.guest = Guest(cls.run_dir, cls.mode)

    @classmethod
    def before_fork(cls) -> None:
        stack = ExitStack()
        if cls.guest is not None:
            cls.guest.hold_still(stack)
        cls.held.append(stack)

    @classmethod
    def after_fork(cls) -> None:
        cls.held.pop().close()

    @classmethod
    def in_child(cls) -> None:
        cls.after_fork()
        if cls.guest is not None:
            cls.guest.abandon()
            if cls.guest._info.rank is not None:
                os.environ[_RANK_TAKEN] = f"{_rank_variables()} {cls.guest._info.pid}"
        cls.enter()

    @classmethod
    def leave(cls) -> None:
        with suppress(Exception):
            if cls.guest is not None:
                cls.guest.leave(getattr(sys, "last_value", None))


def move_in() -> None:
    _House.run_dir = Path(os.environ["MEMWATCH_RUN_DIR"])
    _House.mode = "sample" if os.environ.get("MEMWATCH_WATCH") == "trace" else "off"
    _House.enter()
    os.register_at_fork(
        before=_House.before_fork, after_in_parent=_House.after_fork, after_in_child=_House.in_child
    )
    atexit.register(_House.leave)
    exit_at_once = os._exit

    @wraps(exit_at_once)
    def leave_and_exit(status: int) -> NoReturn:
        try:
            _House.leave()
        finally:
            exit_at_once(status)

    # multiprocessing's children end by it, and Python has no hook for it.
    os._exit = leave_and_exit
