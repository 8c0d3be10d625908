"""One process of a watched tree: its recording, its agent if it can have one, and its end."""

from __future__ import annotations

import signal
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from memwatch.agent.oom_finding import oom_finding
from memwatch.analysis.oom import is_out_of_memory
from memwatch.analysis.oom.breakdown import DeviceUsage
from memwatch.probes.machine import Machine
from memwatch.process_tree.agent_link import AgentLink
from memwatch.process_tree.exit_recorder import ASKED_TO_STOP, ExitRecorder
from memwatch.process_tree.exits import Exit
from memwatch.process_tree.external_recorder import ExternalRecorder, anonymous_bytes, figures_in
from memwatch.recording.live import describe_process
from memwatch.recording.records import Finding, ProcessInfo


@dataclass(eq=False)
class TreeMember:
    process: psutil.Process
    seen: float = field(default_factory=time.monotonic)
    recording: ExternalRecorder | None = None
    link: AgentLink | None = None

    def __post_init__(self) -> None:
        self.exit = Exit(self.process.pid)

    @property
    def info(self) -> ProcessInfo | None:
        """None until it is recorded."""
        return None if self.recording is None else self.recording.info

    def is_alive(self) -> bool:
        return is_alive(self.process)

    def release(self) -> None:
        """Closes all that is open for it."""
        for opened in (self.link, self.recording):
            if opened is not None:
                opened.close()
        self.link = self.recording = None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def begin_recording(run_dir: Path, link: AgentLink, rank: int | None) -> ExternalRecorder:
    """For a Python process, from the figures that it gave at its start."""
    info = describe_process(link.pid, "other" if rank is None else "worker", rank)
    facts = {"python": link.python}
    info = replace(info, started=link.started, title=link.title, facts=facts, agent=link.address)
    figures = link.first_figures
    recording = ExternalRecorder(run_dir, info, anonymous_bytes(figures))
    recording.add(link.started, figures, {})
    return recording


def has_crashed(status: int | None) -> bool:
    """A parent may use SIGKILL to end a healthy child."""
    return status is not None and status < 0 and status not in (*ASKED_TO_STOP, -signal.SIGKILL)


def end_recording(
    endings: ExitRecorder,
    recording: ExternalRecorder,
    link: AgentLink | None,
    status: int | None,
    *,
    is_ours: bool,
    for_memory: bool,
) -> bool:
    """`is_ours` is whether we collected it, and not a parent that gives its status a meaning of its own.

    Returns whether it was the one killed for memory.
    """
    # multiprocessing gives status 1 for an uncaught exception, which it hides from the interpreter.
    has_raised = status == 1 and link is not None and "multiprocessing" in f"{link.origin} {link.title}"
    if link is not None and (note := link.note) is not None:
        recording.add(note["time"], figures_in(note.get("status", b"")), link.counters)
        if not has_crashed(status):
            failure = note["failure"] or ("exit status 1" if has_raised else None)
            findings = recording.info.findings or _out_of_memory(recording, note)
            recording.update(ended=max(note["time"], recording.sampled), failure=failure, findings=findings)
    recording.close()
    # Only a bare fork ends by os._exit as a rule, and so without a note.
    is_suspect = status == -signal.SIGKILL or (status is None and link is not None and link.origin != "fork")
    if not is_ours and status is not None and status > 0:
        status = 0 if link is not None else None
    elif not is_ours and status == -signal.SIGKILL:
        status = None
    return endings.gone(recording.path, status, for_memory=for_memory, is_suspect=is_suspect)


def _out_of_memory(recording: ExternalRecorder, note: dict[str, Any]) -> list[Finding]:
    """For a process that ran out before its agent had started, or left the agent no memory to work with."""
    if "message" not in note:
        return []
    error = (MemoryError if note["is_memory_error"] else RuntimeError)(note["message"])
    if not is_out_of_memory(error) or "CUDA" in note["message"]:  # Only the host's ledger is known here.
        return []
    machine = Machine()
    others = sorted(machine.neighbours(), key=lambda other: -(other.size or 0))
    around = DeviceUsage(machine.capacity().size, machine.available().size, others)
    return [oom_finding(recording.info, error, "the program", {}, recording.ledger, around, {})]
