"""Finds out whose files are filling /dev/shm, which every program on the machine shares."""

from __future__ import annotations

from dataclasses import dataclass

from memwatch.leakcheck.driver import Driver, RequestKind, tracing
from memwatch.leakcheck.machine import segment_sizes
from memwatch.leakcheck.processes import WatchedProcess
from memwatch.probes.levels import SEGMENTS

_ROUNDS, _LEAST_IDLE_SECONDS = 4, 0.25


@dataclass(frozen=True)
class SegmentMaker:
    """The watched process that makes the files, the stack that opens them, and their size per request."""

    process: WatchedProcess
    stack: list[str]
    bytes_per_request: float


def find_maker(driver: Driver, kind: RequestKind, requests: int) -> SegmentMaker | None:
    """Traces one window, and returns the process that opened most of the new files that are still there."""
    with_agents, earlier = [process for process in driver.processes if process.has_agent], segment_sizes()
    with tracing(with_agents, mode="sample", files=True):
        driver.send(kind, requests)
        driver.read(with_agents)
    new = {name: size - earlier.get(name, 0) for name, size in segment_sizes().items()}
    makers = []
    for process in driver.processes:
        if process.info is None:
            continue
        opened = process.usage.segments
        mark = f"_{process.info.pid}_"  # PyTorch's C++ puts the PID into each name.
        if names := [name for name, size in new.items() if size > 0 and (name in opened or mark in name)]:
            size = sum(new[name] for name in names)
            makers.append(SegmentMaker(process, opened.get(names[0], []), size / requests))
    return max(makers, key=lambda maker: maker.bytes_per_request, default=None)


def follows_requests(driver: Driver, machine: WatchedProcess, kind: RequestKind, requests: int) -> bool:
    """Returns whether /dev/shm grows in each of a few windows, and far less in an equally long pause."""
    clock = driver.clock
    for _ in range(_ROUNDS):
        driver.read([machine])
        started = clock.monotonic()
        growth_while_busy = driver.window(kind, requests, [machine])[machine].growth[SEGMENTS]
        level = machine.usage.levels[SEGMENTS]
        clock.sleep(max(_LEAST_IDLE_SECONDS, clock.monotonic() - started))
        machine.read()
        if growth_while_busy <= 2 * max(0, machine.usage.levels[SEGMENTS] - level):
            return False
    return True
