"""Renders a traced run as a snapshot for pytorch.org/memory_viz.

Each traced source line becomes one block, and each ledger becomes one device.
"""

import pickle
from typing import Any

from memwatch.errors import MemwatchError
from memwatch.recording.records import Run


def render(run: Run) -> bytes:
    """Returns the pickled snapshot. Raises `MemwatchError` if the run was not traced."""
    segments, traces, address = [], list[list[dict[str, Any]]](), 1 << 30
    for process in run.processes:
        for device in process.devices:
            events = []
            for line in (line for line in process.info.allocations if line.device == device and line.size):
                places = [frame.rpartition(":") for frame in line.stack]
                frames = [{"filename": file, "line": int(number), "name": ""} for file, _, number in places]
                frames.append({"filename": process.info.label, "line": 0, "name": device})
                sizes = {"requested_size": line.size, "address": address, "frames": frames}
                block = {"size": line.size, "state": "active_allocated", **sizes}
                whole = dict.fromkeys(("total_size", "allocated_size", "active_size"), line.size)
                pool = {"stream": 0, "segment_type": "large", "segment_pool_id": (0, 0)}
                segments.append({"device": len(traces), "blocks": [block], **sizes, **whole, **pool})
                event = {"addr": address, "size": line.size, "stream": 0, "frames": frames}
                events += [event | {"action": action} for action in ("segment_alloc", "alloc")]
                address += line.size
            traces += [events] if events else []
    if not segments:
        raise MemwatchError("this run has no traced allocation; record one with --watch trace")
    return pickle.dumps({"segments": segments, "device_traces": traces}, protocol=4)
