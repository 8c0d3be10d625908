"""The messages between the front end and the launcher on each other machine."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from memwatch import __version__
from memwatch.recording.records import Process
from memwatch_models.hub import fingerprint
from memwatch_runtime.ipc.messages import Started
from memwatch_runtime.settings import EngineSettings, ServerSettings, Topology


class Hello(Struct, frozen=True):
    """The first message on each connection to `--dist-init-addr`.

    A launcher opens one connection for itself, and one for each of its ranks.
    """

    version: str
    topology: Topology
    #: The checkpoint's fingerprint.
    model: str
    #: The launcher's own options. Only those that place its ranks on GPUs are used.
    settings: EngineSettings
    node: int
    #: The rank whose link this is, or None on the launcher's own connection.
    rank: int | None = None


class Inspect(Struct, frozen=True, tag=True):
    """Asks a launcher for a `RankReport` on each of its ranks."""

    call: int
    agents: dict[int, Started]


class Ask(Struct, frozen=True, tag=True):
    """Asks a launcher to give a command to the agent of each of its ranks."""

    call: int
    agents: dict[int, Started]
    command: str
    arguments: dict[str, Any]


class Goodbye(Struct, frozen=True, tag=True):
    """Tells a launcher to stop its ranks and exit."""

    #: Why the server failed, or None if it stopped normally.
    failure: str | None


class RankReport(Struct, frozen=True):
    """What a node can tell of one of its ranks: its memory, what it is doing, or how it ended."""

    rank: int
    #: Its process id, or None if its machine did not answer.
    pid: int | None
    #: A fresh reading or, from a silent rank, its last record. None if there is neither.
    process: Process | None = None
    #: The result of the worker's `Activity.describe`, or None if it is silent.
    activity: dict[str, Any] | None = None
    #: Why its agent gave no answer, if it gave none.
    silence: str | None = None
    #: How it ended, if it has.
    ending: str | None = None
    #: Whether the kernel's count of kills for memory rose while it ran, and it then died of SIGKILL.
    oom_killed: bool = False

    @property
    def name(self) -> str:
        return f"rank {self.rank}" + (f" (pid {self.pid})" if self.pid else "")


class Answer(Struct, frozen=True):
    """One agent's answer to a command."""

    #: The agent's rank, or None for the front end's agent.
    rank: int | None
    pid: int | None
    result: Any = None
    error: str | None = None
    #: Whether the agent refused because its process's budget has no room.
    no_room: bool = False


class LauncherReply(Struct, frozen=True):
    """A launcher's reply: `reports` for an `Inspect`, or `answers` for an `Ask`, with that call's number."""

    call: int
    reports: list[RankReport] = []
    answers: list[Answer] = []


def hello(settings: ServerSettings, model: Path) -> Hello:
    """Returns the `Hello` that describes this launch."""
    checkpoint = fingerprint(model, weights=settings.engine.load_format != "dummy")
    return Hello(__version__, settings.topology, checkpoint, settings.engine, settings.node_rank)
