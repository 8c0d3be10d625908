"""What the front end and another machine's launcher say to each other."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from memwatch import __version__
from memwatch.recording.records import Process
from memwatch_models.hub import fingerprint
from memwatch_runtime.ipc.messages import Started
from memwatch_runtime.settings import EngineSettings, ServerSettings, Topology


class Hello(Struct, frozen=True):
    """Opens each connection to `--dist-init-addr`: a launcher's own, and one for each of its ranks."""

    version: str
    topology: Topology
    #: The checkpoint's fingerprint.
    model: str
    #: The launch's own options. Only those that place its ranks are used.
    settings: EngineSettings
    node: int
    rank: int | None = None


class Inspect(Struct, frozen=True, tag=True):
    call: int
    agents: dict[int, Started]


class Ask(Struct, frozen=True, tag=True):
    """A command for each rank's agent."""

    call: int
    agents: dict[int, Started]
    command: str
    arguments: dict[str, Any]


class Goodbye(Struct, frozen=True, tag=True):
    failure: str | None


class RankReport(Struct, frozen=True):
    rank: int
    #: None if its machine has never answered.
    pid: int | None
    #: A fresh reading or, from a silent rank, its last record. None if there is neither.
    process: Process | None = None
    #: `Activity.describe`'s answer, or why there is none.
    activity: dict[str, Any] | None = None
    silence: str | None = None
    #: How it ended, if it has.
    ending: str | None = None
    #: Whether the kernel's count of kills for memory rose while it ran, and it then died of SIGKILL.
    oom_killed: bool = False

    @property
    def name(self) -> str:
        return f"rank {self.rank}" + (f" (pid {self.pid})" if self.pid else "")


class Answer(Struct, frozen=True):
    """To an `Ask`. The front end has no rank."""

    rank: int | None
    pid: int | None
    result: Any = None
    error: str | None = None
    #: Whether the agent refused because its process's budget has no room.
    no_room: bool = False


class Inspection(Struct, frozen=True):
    call: int
    reports: list[RankReport] = []
    answers: list[Answer] = []


def hello(settings: ServerSettings, model: Path) -> Hello:
    checkpoint = fingerprint(model, weights=settings.engine.load_format != "dummy")
    return Hello(__version__, settings.topology, checkpoint, settings.engine, settings.node_rank)
