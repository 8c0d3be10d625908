"""The result of a hunt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from memwatch.analysis.findings import by_importance
from memwatch.leakcheck.check import LeakCheck
from memwatch.leakcheck.findings import conclude
from memwatch.recording.records import Finding
from memwatch.units import format_bytes

#: Memory that is held where, or when, it should not be.
FAILING = ("leak", "kv_miscount", "wrong_device", "pause_shortfall")
_DEATHS = ("crash", "host_oom")


@dataclass(frozen=True)
class Verdict:
    result: Literal["pass", "leak", "undecided"]
    horizon: int
    findings: list[Finding]
    #: By kind, the requests that were sent and the least leak, in bytes a request, that would have shown.
    requests: dict[str, int]
    smallest_leaks: dict[str, int]
    processes: list[str]
    #: Why it cannot say that all is well; and what it did not look at.
    doubts: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return ("pass", "leak", "undecided").index(self.result)

    @property
    def smallest_leak_bytes(self) -> int | None:
        return max(self.smallest_leaks.values(), default=None)

    @property
    def sentence(self) -> str:
        horizon = f"A leak is growth with no plateau within {self.horizon:,} requests."
        if self.result == "pass":
            least = format_bytes(self.smallest_leak_bytes)
            rarest = max(1, min(self.requests.values()) // 4)
            return (
                f"No leak. A steady one of {least} a request would have been seen; one that strikes less "
                f"than once in {rarest:,} requests of a kind may not have been. {horizon}"
            )
        count = sum(finding.kind in FAILING for finding in self.findings)
        return f"{count} found. {horizon}" if count else f"It could not decide. {horizon}"


def verdict_of(
    hunt: LeakCheck,
    others: Sequence[Finding] = (),
    doubts: Sequence[str] = (),
    not_covered: Sequence[str] = (),
) -> Verdict:
    """`others` are findings that the program made of itself meanwhile."""
    found, unsettled = conclude(hunt)
    findings, doubts = by_importance([*found, *others]), [*doubts, *unsettled]
    doubts += hunt.sensitivity.doubts(hunt.subjects)
    doubts += [f"A process did not last through the check: {x.message}" for x in others if x.kind in _DEATHS]
    smallest_leaks = hunt.sensitivity.smallest_leaks()
    if not doubts and not smallest_leaks:
        doubts.append("No process's memory could be read.")
    unknown = [
        f"{what} in {subject.name}: {reason}"
        for subject in hunt.subjects
        for what, reason in subject.vitals.get("unknown", {}).items()
    ]
    unknown += [f"{subject.name}, once it had ended" for subject in hunt.subjects if subject.has_ended]
    unknown += [f"files in /dev/shm during {kind}: another program was filling it" for kind in hunt.disturbed]
    # A figure is stated only where every probe was seen to work.
    smallest_leaks = {} if any(None in x.control.values() for x in hunt.subjects) else smallest_leaks
    return Verdict(
        "leak" if any(x.kind in FAILING for x in findings) else "undecided" if doubts else "pass",
        hunt.rules.horizon,
        findings,
        dict(hunt.driver.sent),
        smallest_leaks,
        [subject.name for subject in hunt.subjects if subject.info is not None],
        doubts,
        [*not_covered, *unknown, *(f"{kind}: leaks had left no room for it" for kind in hunt.unsent)],
    )
