"""The watcher's end of a Python process's mailbox. It starts the agent, drives it and serves its calls."""

from __future__ import annotations

import json
import marshal
import os
import pickle
import resource
import threading
import time
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from memwatch.agent.channel import Channel, new_address
from memwatch.agent.recorder import SAMPLE_SECONDS
from memwatch.injection import mailbox
from memwatch.probes import process_names
from memwatch.probes.tracing import seconds_to_next_burst
from memwatch.process_tree.exits import Exit
from memwatch.process_tree.external_recorder import ExternalRecorder, anonymous_bytes, figures_in
from memwatch.process_tree.files import AgentFiles
from memwatch.units import GIB, MIB

#: A younger process is sampled from outside, unless it is traced or its agent is asked something.
_START_SECONDS = 0.5
#: So is one that holds less than this, until it has grown by this much. An agent would slow its forks.
_SMALL_BYTES, _GROWTH_BYTES = 16 * MIB, MIB
#: Under a lower limit on its address space, a program may need the 12 MiB or so that the agent takes.
_LEAST_LIMIT_BYTES = GIB // 2
_COMMANDS = ("vitals", "census", "trace", "forget", "read")
_POLL_SECONDS, _EXIT_SECONDS = 0.1, 5


class AgentLink:
    def __init__(self, pid: int, hello: tuple[Any, ...], box: mailbox.Mailbox, trace: str) -> None:
        self.pid, self.exit, self._mailbox, self._trace = pid, Exit(pid), box, trace
        origin, parent, started, status, ranks, program = hello
        command, python, roots = marshal.loads(program)
        #: How it began: by "exec", by "fork", or by a fork of "multiprocessing".
        self.origin, self.parent, self.started = str(origin), int(parent), float(started)
        self.python, self.title, self.first_figures = (
            str(python),
            process_names.title_of(command),
            figures_in(status),
        )
        variables = dict(zip(process_names.RANK_VARIABLES, map(os.fsdecode, ranks), strict=True))
        #: The rank that its environment gave at first, and gives now. It may only have been inherited.
        self.first_rank = self.rank = process_names.rank_in(variables)
        #: Where `channel.ask` reaches its agent.
        self.address = new_address()
        #: The engine's counts, to store with each sample.
        self.counters: dict[str, int] = {}
        self._files = AgentFiles(pid, roots)
        #: The agent has one command at a time. The turn is given back when it has answered.
        self._turn, self._sending = threading.Lock(), threading.Lock()
        self._pending: tuple[str, Future[Any]] | None = None
        self._start: Future[Any] | None = None
        self._is_wanted, self._stop = trace != "off", threading.Event()
        self._asked_at, self._least_bytes = 0.0, _SMALL_BYTES
        self._running: tuple[threading.Thread, Channel] | None = None

    @property
    def note(self) -> dict[str, Any] | None:
        """What the process said as it ended, if it did."""
        return self._mailbox.note  # type: ignore[no-any-return]

    def resume(self, recording: ExternalRecorder) -> None:
        self._recording, self._mailbox.watcher = recording, os.getpid()
        self._stop.clear()
        thread = threading.Thread(target=self._serve, daemon=True)
        self._running = thread, Channel({x: partial(self.ask, x) for x in _COMMANDS}, self.address)
        thread.start()

    def suspend(self) -> None:
        self._stop.set()
        if self._running is not None:
            (thread, channel), self._running = self._running, None
            self._mailbox.to_watcher.filled.post()
            thread.join()
            channel.close()

    def hand_to(self, watcher: int) -> None:
        self._mailbox.watcher = watcher

    def close(self) -> None:
        self.suspend()
        self._mailbox.watcher = 0
        self._mailbox.close()
        self.exit.close()

    def is_late(self) -> bool:
        """Whether the agent has owed a sample for as long as lies between two."""
        command, _ = self._pending or (None, None)
        return command in ("sample", "burst") and time.monotonic() - self._asked_at > SAMPLE_SECONDS

    def has_been_replaced(self) -> bool:
        """Whether the process has become another program, by exec."""
        if self._pending is None or time.monotonic() - self._asked_at < _POLL_SECONDS:
            return False
        with suppress(OSError):
            maps = Path(f"/proc/{self.pid}/maps").read_bytes()
            return bool(maps) and mailbox.NAME.encode() not in maps
        return False

    def has_outlived_its_agent(self) -> bool:
        """A multiprocessing child ends its agent before it waits for its own threads."""
        return (note := self.note) is not None and time.time() - note["time"] > _EXIT_SECONDS

    def ask(self, command: str, **arguments: Any) -> Any:
        """Starts the agent if need be, and waits for its answer. Raises `OSError`."""
        self._is_wanted = True
        while self._start is None or not self._start.done():
            self._pause(0.01)
        self._start.result()
        while not self._turn.acquire(timeout=_POLL_SECONDS):
            self._pause(0)
        answer = self._send(command, arguments)
        while not futures.wait([answer], _POLL_SECONDS).done:
            self._pause(0)
        result = answer.result()
        if command == "trace":
            self._trace = arguments["mode"]
        return result

    def _pause(self, seconds: float) -> None:
        if self._stop.wait(seconds) or self.note is not None:
            raise ConnectionError("the process has ended, or is no longer watched")

    def _is_there(self) -> bool:
        return not self._stop.is_set()

    def _send(self, command: str, arguments: dict[str, Any]) -> Future[Any]:
        """The caller holds the turn."""
        answer: Future[Any] = Future()
        self._pending, self._asked_at = (command, answer), time.monotonic()
        with self._sending:
            self._mailbox.to_agent.send(("command", command, arguments), self._is_there)
        return answer

    def _serve(self) -> None:
        with suppress(BrokenPipeError):
            while self._start is None:
                if self._is_wanted or self._is_worth_an_agent():
                    self._start_agent()
                elif self._stop.wait(_POLL_SECONDS):
                    return
            sample_at = burst_at = 0.0
            while not self._stop.is_set():
                now = time.monotonic()
                due = min(sample_at, burst_at) if self._trace == "sample" else sample_at
                if now >= due and self._is_running() and self._turn.acquire(blocking=False):
                    if now >= sample_at:
                        sample_at = max(sample_at + SAMPLE_SECONDS, now + SAMPLE_SECONDS * 0.9)
                        identity = {x: getattr(self._recording.info, x) for x in ("title", "role", "rank")}
                        self._send("sample", {"counters": self.counters, **identity})
                    else:
                        burst_at = now + seconds_to_next_burst()
                        self._send("burst", {})
                pipe = self._mailbox.to_watcher
                is_posted = pipe.filled.wait(due - now if due > now else _POLL_SECONDS)
                if is_posted and (message := pipe.take(self._is_there)) is not None:
                    (self._serve_call if message[0] == "call" else self._take_answer)(*message[1:])

    def _is_worth_an_agent(self) -> bool:
        if time.time() - self.started < _START_SECONDS:
            return False
        try:
            held = anonymous_bytes(figures_in(Path(f"/proc/{self.pid}/status").read_bytes()))
        except OSError:
            return False
        self._least_bytes = min(self._least_bytes, held)
        return (held >= _SMALL_BYTES or held - self._least_bytes >= _GROWTH_BYTES) and self._has_room()

    def _has_room(self) -> bool:
        with suppress(OSError):
            limits = (resource.prlimit(self.pid, x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
            return not any(0 <= limit < _LEAST_LIMIT_BYTES for limit in limits)
        return True

    def _is_running(self) -> bool:
        return self._start is not None and self._start.done() and self._start.exception() is None

    def _start_agent(self) -> None:
        self._mailbox.to_agent.reset()
        self._mailbox.to_watcher.reset()
        settings = {
            "info": asdict(self._recording.info),
            "trace": self._trace,
            "interpreter_bytes": self._recording.interpreter_bytes or 0,
        }
        self._turn.acquire()
        self._start = self._send("start", settings)
        self._mailbox.start.post()

    def _take_answer(self, result: str | None, error: str | None) -> None:
        assert self._pending is not None
        (command, answer), self._pending = self._pending, None
        if result is None:
            if command == "start":
                self._recording.lose_agent(error := f"its agent could not start: {error}")
            answer.set_exception(ConnectionError(error))
        else:
            answer.set_result(json.loads(result))
            self.rank = answer.result() if command == "sample" else self.rank
        self._turn.release()

    def _serve_call(self, name: str, arguments: tuple[Any, ...]) -> None:
        calls: dict[str, Any] = {
            "read": self._files.read,
            "list": self._files.list,
            "write": lambda records: self._recording.store(json.loads(records)),
            "snapshot": self._save_snapshot,
        }
        result = error = None
        try:
            result = calls[name](*arguments)
        except Exception as failure:  # The agent waits for a reply, whatever has gone wrong.
            error = getattr(failure, "errno", None), getattr(failure, "strerror", None) or str(failure)
        with self._sending:
            self._mailbox.to_agent.send(("reply", result, error), self._is_there)

    def _save_snapshot(self, snapshot: Any) -> None:
        self._recording.path.with_suffix(".oom.pickle").write_bytes(pickle.dumps(snapshot))
