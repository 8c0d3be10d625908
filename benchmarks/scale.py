"""Times the scheduler under a long queue, and the report of a large run.

python -m benchmarks.scale [FOLDER]    # the run is left in FOLDER, with its page
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.large_run import write_run
from harness.scheduler_load import SchedulerLoad
from harness.servers import COMMAND
from memwatch.units import format_bytes


def main(folder: Path) -> None:
    for batch, queued, pages in ((32, 32, 1500), (32, 1000, 15_000), (256, 1000, 150_000)):
        took = SchedulerLoad(batch, queued, pages).run(320)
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
