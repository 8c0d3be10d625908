"""A log's distinct failures."""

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
_DISTINCT, _MOST_RANKS = 20, 4096


@dataclass
class _Seen:
    message: Message
    line: int
    rank: int | None
    pid: int | None
    count: int = 0
    ranks: set[int] = field(default_factory=set)


def explain_log(file: BinaryIO, head: bytes, engine: str | None = None) -> Explanation:
    log, seen = Log(file, head), dict[tuple[str, str, bool], _Seen]()
    for passage in log.passages():
        for line, message in messages_in(passage):
            key = message.cause.situation, message.what, message.is_echo
            if key not in seen and len(seen) >= _DISTINCT:
                key = next((other for other in seen if other[::2] == key[::2]), key)
            this = _Seen(message, line, passage.rank, passage.pid or message.pid)
            if line < (first := seen.setdefault(key, this)).line:
                this.count, this.ranks, seen[key] = first.count, first.ranks, (first := this)
            first.count += 1
            if passage.rank is not None and len(first.ranks) < _MOST_RANKS:
                first.ranks.add(passage.rank)
    failures, processes = [], []
    for each in sorted(seen.values(), key=lambda each: each.line):
        message = each.message
        if not any(_echoes(message, other.message) for other in seen.values()):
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
    cause, figures = message.cause, message.figures
    remedy = remedy_for(cause.situation, engine, message.during, fraction)
    details = {"engine": engine, "requested_bytes": figures and figures.requested, "during": message.during}
    text = f"{message.what} {cause.reason}"
    return Finding(cause.kind, pid, rank, text, remedy, message.device, bytes=cause.size, details=details)


def _echoes(message: Message, other: Message) -> bool:
    if not message.is_echo or other.is_echo:
        return False
    if message.figures is None or other.figures is None:
        return message.cause.kind == other.cause.kind == "host_oom"
    return message.figures.requested in (None, other.figures.requested)
