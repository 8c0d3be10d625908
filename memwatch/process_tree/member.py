"""One process of a watched tree, and the start of its recording."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

import psutil

from memwatch.process_tree.agent_link import AgentLink
from memwatch.process_tree.exit_status import ExitStatus
from memwatch.process_tree.external_recorder import ExternalRecorder, anonymous_bytes
from memwatch.recording.live import describe_process
from memwatch.recording.records import ProcessInfo


class TreeMember:
    """A watched process, with the recording and the agent of the program that it runs now."""

    def __init__(self, process: psutil.Process) -> None:
        self.process, self.exit_status = process, ExitStatus(process.pid)
        self.recording: ExternalRecorder | None = None
        #: Only a Python process that has registered has a link.
        self.link: AgentLink | None = None
        #: When it was first seen, or last lost its recording by exec.
        self.unrecorded_since = time.monotonic()

    @property
    def info(self) -> ProcessInfo | None:
        """What its recording says of it, or None until it is recorded."""
        return None if self.recording is None else self.recording.info

    @property
    def resident_bytes(self) -> int:
        """Its resident set at the last sample, or 0 if that is unknown."""
        return 0 if self.recording is None else self.recording.ledger.total_bytes or 0

    def is_alive(self) -> bool:
        return is_alive(self.process)

    def attach(self, recording: ExternalRecorder, link: AgentLink | None = None) -> None:
        """Takes over a new recording, and starts serving the link if there is one."""
        self.recording, self.link = recording, link
        if link is not None:
            link.resume(recording)

    def detach(self) -> None:
        """Closes its link and its recording."""
        for opened in (self.link, self.recording):
            if opened is not None:
                opened.close()
        self.link = self.recording = None
        self.unrecorded_since = time.monotonic()

    def close(self) -> None:
        self.detach()
        self.exit_status.close()


def is_alive(process: psutil.Process) -> bool:
    """Returns whether a process runs. A zombie does not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def begin_python_recording(run_dir: Path, link: AgentLink, rank: int | None) -> ExternalRecorder:
    """Begins the recording of a Python process, with a sample of the figures that it gave at its start."""
    facts = {"python": link.python}
    info = replace(
        _describe(link.pid, rank, link.title), started=link.started, facts=facts, agent=link.address
    )
    recording = ExternalRecorder(run_dir, info, anonymous_bytes(link.first_figures))
    recording.add(link.started, link.first_figures, {})
    return recording


def begin_external_recording(run_dir: Path, pid: int, rank: int | None, title: str) -> ExternalRecorder:
    """Begins the recording of a process that cannot have an agent."""
    return ExternalRecorder(run_dir, _describe(pid, rank, title))


def _describe(pid: int, rank: int | None, title: str) -> ProcessInfo:
    return replace(describe_process(pid, "other" if rank is None else "worker", rank), title=title)
