"""What `memwatch explain` has to say."""

from __future__ import annotations

from dataclasses import dataclass, field

from memwatch.recording.records import Finding, Run


@dataclass
class Failure:
    finding: Finding
    #: Where the memory was, as parts of one whole. Empty if the message has no figures.
    parts: dict[str, int] = field(default_factory=dict)
    #: In a log: where it first appears, how often it does, and on which ranks.
    line: int | None = None
    count: int = 1
    ranks: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Explanation:
    #: The first comes first, since the rest often follow from it.
    failures: list[Failure]
    #: Its ledgers: a run's, a snapshot's, or those that a log's figures make.
    run: Run
    #: For a snapshot, by device: each pool's reserved bytes, live bytes and largest free block.
    pools: dict[str, dict[str, tuple[int, int, int]]] = field(default_factory=dict)
