"""The scheduler under a long queue, and the report of a large run.

python -m benchmarks.scale [FOLDER]    # the run is left in FOLDER, with its page
"""

import itertools
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.servers import COMMAND
from memwatch.agent.recorder import SAMPLE_SECONDS
from memwatch.ledger import Ledger
from memwatch.recording.records import Batch, Event, Phase, ProcessInfo, Sample
from memwatch.recording.writer import DEFAULT_MAX_BYTES, Writer, amend
from memwatch.units import GIB, KIB, MIB, format_bytes
from memwatch_runtime.image_queue import ImageQueue
from memwatch_runtime.kv.pool import KvGroup, KvPool
from memwatch_runtime.messages import Prompt, Sampling
from memwatch_runtime.scheduler import Scheduler

_START = 1_700_000_000.0


class Load:
    """A scheduler whose cache is full, and whose queue is kept at one length. Prompts share their start."""

    def __init__(self, batch: int, queued: int, pages: int) -> None:
        self._random, self._ids, self._queued = random.Random(0), itertools.count(), queued
        self._scheduler = Scheduler(pool := KvPool([KvGroup(pages, 1)]), ImageQueue(), batch, 128 * batch)
        for number in range(pages // 8):
            pool.open(-1, [])
            pool.extend(-1, 128)
            pool.commit(-1, [number] * 128, 128)
            pool.close(-1)
        self.run(1)

    def run(self, steps: int) -> float:
        """Returns the seconds that a step's planning and committing took."""
        scheduler, seconds = self._scheduler, 0.0
        for _ in range(steps):
            while len(scheduler.waiting) < self._queued:
                own = [self._random.randrange(1 << 30)] * 64
                scheduler.submit(next(self._ids), Prompt([1] * 64 + own), Sampling(16))
            seconds -= time.perf_counter()
            plan, _ = scheduler.plan()
            scheduler.commit(plan, {piece.request_id: 7 for piece in plan.pieces})
            seconds += time.perf_counter()
        return seconds / steps


def write_run(folder: Path, ranks: int, hours: float, odd: int, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
    """The `odd` rank leaks. All others are copies of one recording."""

    def info(rank: int) -> ProcessInfo:
        ended = _START + hours * 3600
        return ProcessInfo(
            1000 + rank, "worker", rank, f"node-{rank // 8}", _START, ended=ended, device="cuda:0"
        )

    healthy = _record(folder, info(0), hours, 0, max_bytes)
    _record(folder, info(odd), hours, round(24 * KIB / hours), max_bytes)
    for rank in set(range(1, ranks)) - {odd}:
        amend(shutil.copyfile(healthy, folder / f"worker-{rank}{healthy.suffix}"), info(rank))


def _record(folder: Path, info: ProcessInfo, hours: float, leak: int, max_bytes: int) -> Path:
    writer, rng, batch = Writer(folder, info, max_bytes), random.Random(0), Batch([], [], [])
    for number in range(count := int(hours * 3600 / SAMPLE_SECONDS)):
        now, active, served = _START + number * SAMPLE_SECONDS, rng.randrange(30 * GIB), 2 * number
        owners = {"baseline/context": 600 * MIB, "weights": 17 * GIB, "kv/active": active}
        owners["kv/cached"], counters = 40 * GIB - active, {"requests": served, "served": served}
        total = sum(owners.values()) + leak * served
        gpu = Ledger("cuda:0", total, owners, total, 72 * GIB, unattributed_inside_bytes=leak * served)
        host = Ledger("cpu", 2 * GIB, {"baseline/imports": 2 * GIB - MIB}, 2 * GIB)
        batch.samples.extend(Sample(now, ledger, counters) for ledger in (gpu, host))
        step = Phase(now, "decode", "cuda:0", 0.02, 1, total, MIB, shape={"requests": 64, "tokens": 64})
        batch.phases.extend([step, replace(step, name="prefill")])
        batch.events.append(Event(now, "eviction", 1, MIB))
        if number % 20 == 0 or number == count - 1:
            writer.write(batch, info)
            batch = Batch([], [], [])
    writer.close()
    return writer.path


def main(folder: Path) -> None:
    for batch, queued, pages in ((32, 32, 1500), (32, 1000, 15_000), (256, 1000, 150_000)):
        took = Load(batch, queued, pages).run(320)
        print(
            f"Batch {batch}, {queued} queued, {pages:,} pages: {took / batch * 1e6:.1f} µs a request and step"
        )
    write_run(run := folder / "run", ranks=64, hours=24, odd=41)
    print(
        "64 ranks for 24 hours: the largest file has "
        f"{format_bytes(max(x.stat().st_size for x in run.iterdir()))}"
    )
    for name in ("report.txt", "report.html"):
        started = time.perf_counter()
        subprocess.run([*COMMAND, "report", run, "-o", folder / name], check=True)
        print(
            f"{name}: {time.perf_counter() - started:.1f} s, {format_bytes((folder / name).stat().st_size)}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1] if sys.argv[1:] else name))
