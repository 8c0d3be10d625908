"""The finding for an allocation that has just failed in this process."""

from __future__ import annotations

from collections.abc import Mapping

from memwatch.ledger import Ledger
from memwatch.oom import Surroundings, diagnose, requested_bytes
from memwatch.recording.records import Finding, ProcessInfo
from memwatch.units import format_bytes


def oom_finding(
    info: ProcessInfo,
    error: BaseException,
    phase: str,
    shape: Mapping[str, int],
    ledger: Ledger,
    around: Surroundings,
    remedies: Mapping[str, str],
) -> Finding:
    """Of the error's text only the size is kept, since the rest may quote a user's data."""
    requested = requested_bytes(str(error))
    cause = diagnose(requested, ledger, around)
    batch = ", ".join(f"{name} {value:,}" for name, value in shape.items())
    message = (
        f"{info.label} ran out of memory in {phase}"
        + (f" ({batch})" if batch else "")
        + ("" if requested is None else f", asking for {format_bytes(requested)}")
        + f" while it held {format_bytes(ledger.total_bytes)} on {ledger.device}. {cause.reason}"
    )
    details = {
        "phase": phase,
        "shape": dict(shape),
        "total_bytes": ledger.total_bytes,
        "owners": ledger.owners,
        "unattributed_bytes": ledger.unattributed_bytes,
        "device_bytes": around.capacity_bytes,
        "device_free_bytes": around.free_bytes,
        "other_processes": [{"pid": x.pid, "name": x.name, "bytes": x.size} for x in around.others[:8]],
    }
    remedy = remedies.get(cause.kind, cause.remedy)
    return Finding(
        cause.kind,
        info.pid,
        info.rank,
        message,
        remedy,
        ledger.device,
        bytes=requested,
        trigger=phase,
        details=details,
    )
