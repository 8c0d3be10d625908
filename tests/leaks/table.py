"""Measures the detection table of docs/performance.md: `python -m tests.leaks.table`.

Two checks run at once, so that on two cores each has a busy neighbour.
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.leaks import planted
from tests.support.checkpoints import VARIANTS, write_checkpoint
from tests.support.planting import in_the_server
from tests.support.programs import memwatch

HEALTHY_RUNS = 20


def verdict(model, pattern, place, *options):
    frontend, worker = ({'"prompt"': pattern}, {}) if place == "front end" else ({}, {"prompt": pattern})
    ranks = 2 if place == "rank 1 of 2" else 1
    with (
        tempfile.TemporaryDirectory() as folder,
        in_the_server(Path(folder), frontend, worker, ranks - 1) as env,
    ):
        options = "--device=cpu", f"--tp-size={ranks}", "--format=json", *options
        return json.loads(memwatch("check", model, *options, cwd=folder, env=env).stdout)


def faulty(model, number):
    fault = list(planted.FAULTS)[number]
    place = "front end" if number in (1, 4, 6, 8, 11, 12) else ("rank 1 of 2", "worker")[number % 2]
    (size, holder, _), site = planted.FAULTS[fault], planted.site(fault)
    leaks = [x for x in verdict(model, fault, place, "--only=completion")["findings"] if x["kind"] == "leak"]
    cells = [
        f"{x['details']['per_request'] / (size or 1):.2f} | {site and x['site'] == site} | "
        f"{holder and x['held_by'] == holder}"
        for x in leaks
    ]
    return f"| {fault.__name__} | {place} | {size} | {' AND '.join(cells) or 'MISSED'} |"


def healthy(model, number):
    pattern = [planted.nothing, *planted.HEALTHY][number % (len(planted.HEALTHY) + 1)]
    result = verdict(model, pattern, place := ("front end", "worker")[number % 2])
    return f"| {pattern.__name__} | {place} | {result['verdict']} | {result['smallest_leak_bytes']} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        model = write_checkpoint(Path(folder, "model"), **VARIANTS["llama"])
        for title, row, count in (
            ("| fault | in | bytes | rate found / planted | line | holder |", faulty, len(planted.FAULTS)),
            ("| healthy | in | verdict | smallest leak |", healthy, HEALTHY_RUNS),
        ):
            print(title)
            for line in pool.map(partial(row, model), range(count)):
                print(line, flush=True)
