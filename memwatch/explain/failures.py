"""Defines the result of `memwatch explain`."""

from __future__ import annotations

from dataclasses import dataclass, field

from memwatch.recording.records import Finding, Run


@dataclass
class Failure:
    """One distinct memory error, or a finding of a run that may have led to one."""

    finding: Finding
    #: Where the memory was, as parts of one whole. It is empty if the message has no figures.
    parts: dict[str, int] = field(default_factory=dict)
    #: For a log: the line where the error first appears, how often it appears, and on which ranks.
    line: int | None = None
    count: int = 1
    ranks: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class PoolUsage:
    """The state of one of the allocator's pools in a PyTorch snapshot."""

    reserved_bytes: int = 0
    live_bytes: int = 0
    largest_free_bytes: int = 0


@dataclass(frozen=True)
class Explanation:
    """Everything that was found in one log, snapshot or run."""

    #: The failures. In a log the earliest comes first, since the rest often follow from it.
    failures: list[Failure]
    #: The ledgers: those of the run or the snapshot, or those that a log's figures imply.
    run: Run
    #: For a snapshot, the allocator's pools by device and by name.
    pools: dict[str, dict[str, PoolUsage]] = field(default_factory=dict)
