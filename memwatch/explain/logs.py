"""Collects the distinct failures in a log. A failure that repeats, on any rank, is counted as one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import BinaryIO

from memwatch.analysis.oom.remedies import remedy_for
from memwatch.explain.allocator import ledger_of
from memwatch.explain.excerpts import Log
from memwatch.explain.failures import Explanation, Failure
from memwatch.explain.messages import Message, messages_in
from memwatch.recording.records import Finding, Process, ProcessInfo, Run, Sample

#: Past this many, failures of one kind are folded together, whatever their sizes.
_MAX_DISTINCT, _MAX_RANKS = 20, 4096


@dataclass
class _Occurrences:
    """The earliest message of one failure, with how often the failure appears and on which ranks."""

    message: Message
    line: int
    rank: int | None
    pid: int | None
    count: int = 0
    ranks: set[int] = field(default_factory=set)


def explain_log(file: BinaryIO, head: bytes, engine: str | None = None) -> Explanation:
    """Explains a log. `head` is its first bytes, and `engine` overrides the one that the log suggests."""
    log, seen = Log(file, head), dict[tuple[str, str, bool], _Occurrences]()
    for excerpt in log.excerpts():
        for line, message in messages_in(excerpt):
            key = message.cause.situation, message.headline, message.may_be_duplicate
            if key not in seen and len(seen) >= _MAX_DISTINCT:
                key = next((other for other in seen if other[::2] == key[::2]), key)
            current = _Occurrences(message, line, excerpt.rank, excerpt.pid or message.pid)
            if line < (first := seen.setdefault(key, current)).line:
                # Excerpts come out process by process, so an earlier line can arrive later.
                current.count, current.ranks = first.count, first.ranks
                seen[key] = first = current
            first.count += 1
            if excerpt.rank is not None and len(first.ranks) < _MAX_RANKS:
                first.ranks.add(excerpt.rank)
    failures, processes = [], []
    for each in sorted(seen.values(), key=lambda each: each.line):
        message = each.message
        if not any(_duplicates(message, other.message) for other in seen.values()):
            finding = finding_of(
                message, engine or message.engine or log.engine, log.fraction, each.pid, each.rank
            )
            failures.append(Failure(finding, message.parts, each.line, each.count, each.ranks))
            if message.figures is not None and message.parts:
                info = ProcessInfo(each.pid or 0, "other", each.rank, "", 0, watched="outside")
                processes.append(
                    Process(info, "failed", [Sample(0, ledger_of(message.figures, message.device or ""))])
                )
    return Explanation(failures, Run(None, processes))


def finding_of(
    message: Message, engine: str, fraction: str | None, pid: int | None, rank: int | None
) -> Finding:
    """Returns a message's finding, with its remedy in the flags of `engine`."""
    cause, figures = message.cause, message.figures
    remedy = remedy_for(cause.situation, engine, message.during, fraction)
    details = {"engine": engine, "requested_bytes": figures and figures.requested, "during": message.during}
    text = f"{message.headline} {cause.reason}"
    return Finding(cause.kind, pid, rank, text, remedy, message.device, bytes=cause.size, details=details)


def _duplicates(message: Message, other: Message) -> bool:
    """Returns whether `message` only repeats, with fewer figures, the failure that `other` reports."""
    if not message.may_be_duplicate or other.may_be_duplicate:
        return False
    if message.figures is None or other.figures is None:
        return message.cause.kind == other.cause.kind == "host_oom"
    return message.figures.requested in (None, other.figures.requested)
