"""The finding for an allocation that has just failed in this process."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace

from memwatch.analysis.oom.breakdown import DeviceUsage, MemoryBreakdown
from memwatch.analysis.oom.diagnosis import diagnose
from memwatch.analysis.oom.errors import allowed_bytes, requested_bytes
from memwatch.analysis.oom.remedies import remedy_for
from memwatch.ledger import HOST, Ledger
from memwatch.recording.records import Finding, ProcessInfo
from memwatch.units import format_bytes

#: The engine whose flags a remedy names, by a module that shows it. SGLang may import vLLM too.
_ENGINES = {"memwatch_runtime.worker.engine": "memwatch", "sglang": "sglang", "vllm": "vllm"}


def oom_finding(
    info: ProcessInfo,
    error: BaseException,
    phase: str,
    shape: Mapping[str, int],
    ledger: Ledger,
    around: DeviceUsage,
    remedies: Mapping[str, str],
) -> Finding:
    """Of the error's text only the sizes are kept, since the rest may quote a user's data."""
    requested = requested_bytes(str(error))
    around = replace(around, allowed_bytes=around.allowed_bytes or allowed_bytes(str(error)))
    cause = diagnose(MemoryBreakdown.from_ledger(requested, ledger, around))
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
        "allowed_bytes": around.allowed_bytes,
        "other_processes": [{"pid": x.pid, "name": x.name, "bytes": x.size} for x in around.others[:8]],
    }
    engine = next((name for module, name in _ENGINES.items() if module in sys.modules), "torch")
    if ledger.device == HOST and engine != "memwatch":  # The other engines' flags are about a GPU.
        engine = "torch"
    situation = "unsettled in a run" if cause.situation == "unsettled" else cause.situation
    remedy = remedies.get(cause.kind) or remedy_for(
        situation, engine, phase if engine == "memwatch" else None
    )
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
