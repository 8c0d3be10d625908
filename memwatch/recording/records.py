"""What a recording holds. Times are seconds since the epoch."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from memwatch.ledger import HOST, Ledger
from memwatch.plans import Plan

#: "ended" is for a process that was seen to have gone, with nothing to tell how.
#: "detached" is for one that was still running when watching ended.
Status = Literal["running", "finished", "ended", "failed", "killed", "detached"]
#: By the program's own recorder, by an agent that was put into it, or from outside.
Watched = Literal["library", "agent", "outside"]
_AT_WORK = ("kv/active", "kv/cross/active", "activations", "vision/activations")


@dataclass(frozen=True)
class Finding:
    kind: str
    pid: int | None
    rank: int | None
    message: str
    remedy: str
    device: str | None = None
    owner: str | None = None
    bytes: int | None = None
    bytes_per_request: int | None = None
    trigger: str | None = None
    site: str | None = None
    held_by: str | None = None
    #: Innermost frame first.
    stack: list[str] = field(default_factory=list)
    #: The figures behind it, as JSON. They differ by kind.
    details: dict[str, Any] = field(default_factory=dict)
    bytes_per_second: int | None = None

    def evidence(self) -> list[str]:
        """Where it was allocated, who holds it and why, as lines."""
        lines = (
            [f"Allocated at {self.site}", *(f"  called from {x}" for x in self.stack[:3])]
            if self.site
            else self.stack
        )
        held = [f"Held by {self.held_by}"] if self.held_by else []
        return [*lines, *held, *(f"  because {reason}" for reason in self.details.get("reasons", ()))]

    def explanation(self) -> str:
        return "\n".join([self.message, *self.evidence(), self.remedy])


@dataclass(frozen=True)
class Allocation:
    """What one line has allocated and not freed, as far as it was traced."""

    device: str
    #: The line, and its callers.
    stack: list[str]
    size: int
    count: int
    #: If it keeps growing, how much it has gained and in how many listings it rose. Otherwise both are 0.
    grown: int = 0
    rises: int = 0


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    role: str
    rank: int | None
    host: str
    started: float
    pid_space: str | None = None
    start_ticks: int | None = None
    #: None until the process closes its recording.
    ended: float | None = None
    failure: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    #: The GPU that it declared its own.
    device: str | None = None
    #: What it reported while it ran, of itself or of others.
    findings: list[Finding] = field(default_factory=list)
    #: By device.
    plans: dict[str, Plan] = field(default_factory=dict)
    #: Where its agent answers while it runs.
    agent: str | None = None
    #: The last listing, if it was traced. Largest first.
    allocations: list[Allocation] = field(default_factory=list)
    watched: Watched = "library"
    #: For another program's process: its script, module or title. Never its arguments, which may hold a key.
    title: str | None = None
    #: Whether `ended` was set by a watcher that could not tell how it ended.
    vanished: bool = False
    #: Whether `ended` is only when watching ended, with the process still running.
    detached: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> ProcessInfo:
        stored = {f.name: data[f.name] for f in fields(cls) if f.name in data}
        stored["findings"] = [Finding(**finding) for finding in data.get("findings", ())]
        stored["plans"] = {device: Plan(**plan) for device, plan in data.get("plans", {}).items()}
        stored["allocations"] = [Allocation(**line) for line in data.get("allocations", ())]
        return cls(**stored)

    @property
    def own_device(self) -> str | None:
        return HOST if self.role == "frontend" else self.device

    def strays_on(self, device: str) -> bool:
        return device not in (HOST, self.own_device or device)

    @property
    def name(self) -> str:
        name = self.title or {"frontend": "front end", "worker": "worker"}.get(self.role, "process")
        return name if self.rank is None else f"{name} rank {self.rank}"

    @property
    def label(self) -> str:
        """To begin a sentence with."""
        return f"{self.name if self.title else self.name.capitalize()} (pid {self.pid})"


@dataclass(frozen=True)
class Sample:
    time: float
    ledger: Ledger
    counters: dict[str, int] = field(default_factory=dict)
    #: Set on a reading that stands for the peak of this phase.
    phase: str | None = None

    @property
    def requests(self) -> int:
        """How many have reached the process so far. 0 where they are not counted."""
        return self.counters.get("served") or self.counters.get("requests", 0)


class Low(NamedTuple):
    """The lowest of each level that is judged for growth, in a stretch of a run that begins at `time`."""

    time: float
    requests: int
    #: The program's CPU time, and how many modules it has imported. Each is -1 where it is unknown.
    cpu_ms: int
    modules: int
    #: The size of its prefix cache.
    cached_bytes: int
    levels: dict[str, int]


@dataclass(frozen=True)
class Phase:
    """One run of a phase on one device, or `count` of them merged."""

    time: float
    name: str
    device: str
    seconds: float
    count: int
    #: The resident set on the host; PyTorch's allocated bytes on CUDA. None if unreadable.
    peak_bytes: int | None
    #: How far above its starting level the phase went.
    rise_bytes: int | None
    startup: bool = False
    #: The caller's description of the run that peaked highest.
    shape: dict[str, Any] = field(default_factory=dict)

    def merge(self, other: Phase) -> Phase:
        rises = [rise for rise in (self.rise_bytes, other.rise_bytes) if rise is not None]
        return replace(
            other if (other.peak_bytes or 0) > (self.peak_bytes or 0) else self,
            seconds=self.seconds + other.seconds,
            count=self.count + other.count,
            rise_bytes=max(rises, default=None),
        )


@dataclass(frozen=True)
class Event:
    """`count` events of one kind, with the time and message of the first."""

    time: float
    kind: str
    count: int = 1
    nbytes: int | None = None
    message: str = ""

    def merge(self, later: Event) -> Event:
        sizes = [size for size in (self.nbytes, later.nbytes) if size is not None]
        return replace(self, count=self.count + later.count, nbytes=sum(sizes) if sizes else None)


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    phases: list[Phase]
    events: list[Event]


@dataclass(frozen=True)
class Process:
    """One process's records, each list in order of time."""

    info: ProcessInfo
    status: Status
    samples: list[Sample]
    phases: list[Phase] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    #: By device, for a live reading, which has no earlier samples.
    lows: dict[str, list[Low]] = field(default_factory=dict)

    @property
    def devices(self) -> list[str]:
        """Accelerators first."""
        devices = {sample.ledger.device for sample in self.samples}
        return sorted(devices, key=lambda device: (device == HOST, len(device), device))

    @property
    def last_time(self) -> float:
        return self.samples[-1].time if self.samples else self.info.started

    def timeline(self, device: str) -> list[Sample]:
        return [sample for sample in self.samples if sample.ledger.device == device]

    def last(self, device: str) -> Sample:
        return next(sample for sample in reversed(self.samples) if sample.ledger.device == device)

    def peak(self, device: str) -> Sample:
        return max(self.timeline(device), key=height)

    def at_start(self, device: str) -> Sample | None:
        """The last sample before its first request. None if nothing tells where its start-up ended."""
        timeline = [sample for sample in self.timeline(device) if sample.phase is None]
        if any(sample.requests for sample in timeline):
            return next((sample for sample in reversed(timeline) if not sample.requests), None)
        ready = max((phase.time + phase.seconds for phase in self.phases if phase.startup), default=None)
        work = min((phase.time for phase in self.phases if not phase.startup), default=float("inf"))
        return next((x for x in reversed(timeline) if ready is not None and ready <= x.time <= work), None)

    def at_rest(self, device: str) -> Sample | None:
        """The last sample that shows no work in progress."""
        for sample in reversed(self.timeline(device)):
            if sample.phase is None and not any(map(sample.ledger.owners.get, _AT_WORK)):
                return sample
        return None

    def planned_peaks(self, device: str) -> dict[str, int]:
        """The most that each item of the device's plan has held since the plan was made."""
        plan = self.info.plans[device]
        return plan.peaks(sample.ledger for sample in self.timeline(device) if sample.time >= plan.since)

    def phase_totals(self, device: str) -> list[Phase]:
        totals: dict[str, Phase] = {}
        for phase in self.phases:
            if phase.device == device:
                totals[phase.name] = totals[phase.name].merge(phase) if phase.name in totals else phase
        return list(totals.values())

    def event_totals(self) -> dict[str, Event]:
        totals: dict[str, Event] = {}
        for event in self.events:
            totals[event.kind] = totals[event.kind].merge(event) if event.kind in totals else event
        return totals


def height(sample: Sample) -> tuple[int, int]:
    """Orders samples, to find the one at a peak."""
    return sample.ledger.total_bytes or 0, sample.ledger.in_use_bytes


@dataclass(frozen=True)
class Run:
    #: None for a live reading that is not being recorded.
    path: Path | None
    processes: list[Process]
    #: What the reader should know: a file that could not be read, a neighbouring run that crashed.
    notes: list[str] = field(default_factory=list)

    @property
    def started(self) -> float:
        return min(process.info.started for process in self.processes)

    @property
    def seconds(self) -> float:
        return max(process.last_time for process in self.processes) - self.started
