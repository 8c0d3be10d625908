"""Finds out whose files are filling /dev/shm, which every program on the machine shares."""

from __future__ import annotations

import time
from dataclasses import dataclass

from memwatch.leakcheck.driver import Driver, RequestKind
from memwatch.leakcheck.processes import WatchedProcess, segment_sizes
from memwatch.probes.levels import SEGMENTS

_ROUNDS, _LEAST_IDLE_SECONDS = 4, 0.25


@dataclass(frozen=True)
class Maker:
    """The watched process that makes the files, where, and how many bytes of them for each request."""

    subject: WatchedProcess
    stack: list[str]
    bytes_per_request: float


def find_maker(driver: Driver, kind: RequestKind, requests: int) -> Maker | None:
    """Traces one window, and returns the process that opened most of the new files that are still there."""
    agents, earlier = [subject for subject in driver.subjects if subject.is_open], segment_sizes()
    try:
        driver.each(agents, lambda subject: subject.call("trace", mode="sample", files=True))
        driver.send(kind, requests)
        driver.read(agents)
    finally:
        driver.each(agents, lambda subject: subject.call("trace", mode="off"))
    new = {name: size - earlier.get(name, 0) for name, size in segment_sizes().items()}
    makers = []
    for subject in (subject for subject in driver.subjects if subject.info is not None):
        opened: dict[str, list[str]] = subject.vitals.get("segments", {})
        mark = f"_{subject.info and subject.info.pid}_"  # PyTorch's C++ puts the PID into each name.
        if names := [name for name, size in new.items() if size > 0 and (name in opened or mark in name)]:
            size = sum(new[name] for name in names)
            makers.append(Maker(subject, opened.get(names[0], []), size / requests))
    return max(makers, key=lambda maker: maker.bytes_per_request, default=None)


def follows_requests(driver: Driver, machine: WatchedProcess, kind: RequestKind, requests: int) -> bool:
    """Returns whether /dev/shm grows with each of a few windows, and far less in as long a pause after it."""
    for _ in range(_ROUNDS):
        driver.read([machine])
        started = time.monotonic()
        busy = driver.window(kind, requests, [machine])[machine].growth[SEGMENTS]
        level = machine.vitals["levels"][SEGMENTS]
        time.sleep(max(_LEAST_IDLE_SECONDS, time.monotonic() - started))
        machine.read()
        if busy <= 2 * max(0, machine.vitals["levels"][SEGMENTS] - level):
            return False
    return True
