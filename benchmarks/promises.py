"""Measures what the budget and the pause promise, on the real models. It takes about 12 minutes on two cores.

    python -m benchmarks.promises [budget] [pause] [plan]

The tests drive the same loads on small models.
"""

import json
import random
import subprocess
import sys
import time
from statistics import median
from typing import Any

from harness.memory_loads import (
    call,
    cycle,
    fill_the_pool,
    generate,
    highest,
    images_beside_scored_prompts,
    resident,
)
from harness.servers import COMMAND, Server, serving
from memwatch.units import GIB, format_bytes
from memwatch_runtime.settings import DEFAULT_MODEL

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _workers(server: Server) -> list[Any]:
    return [ledger for ledger in server.memory()["ledgers"] if ledger["role"] == "worker"]


def _budget() -> None:
    with serving(VISION_MODEL, "--device=cpu", "--dtype=float32", "--memory-budget=2GiB") as server:
        with highest(resident(_workers(server)[0]["pid"])) as peak:
            fill_the_pool(server, 500, 49000)
            served = images_beside_scored_prompts(server, 2500, 49000)
        memory = server.memory()
    print(
        f"budget: {served} served; highest resident set {format_bytes(peak[0])}, "
        f"{peak[0] / (2 * GIB):.1%} of 2 GiB"
    )
    print(f"  the kernel's high-water mark: {format_bytes(memory['ledgers'][0]['peak_bytes'])}")
    print(f"  findings: {[finding['message'] for finding in memory['findings']]}")
    print(f"  events: {[event['kind'] for event in memory['processes'][0]['events']]}")


def _pause() -> None:
    prompts = [random.Random(seed).choices(range(10, 49000), k=600) for seed in range(4)]

    def answers(server: Server) -> list[Any]:
        return [generate(server, input_ids=prompt)["output_ids"] for prompt in prompts]

    for flag in ("--dp-size=2", "--tp-size=2"):
        started = time.monotonic()
        with serving(DEFAULT_MODEL, "--device=cpu", flag) as server:
            cold, before = time.monotonic() - started, answers(server)
            ledgers = _workers(server)
            held = [
                sum(n for owner, n in x["owners"].items() if owner.startswith(("weights", "kv/")))
                for x in ledgers
            ]

            def levels(ledgers: list[Any] = ledgers) -> list[int]:
                return [resident(ledger["pid"])() for ledger in ledgers]

            awake = levels()
            ranks = call(server, "release_memory_occupation", tags=["weights", "kv_cache"])["ranks"]
            told = [f"{rank['freed_bytes'] / rank['expected_bytes']:.1%}" for rank in ranks]
            freed = [f"{(a - b) / size:.1%}" for a, b, size in zip(awake, levels(), held, strict=True)]
            cycle(server, 1)
            first, seconds = levels(), cycle(server, 50)
            left = [format_bytes(b - a) for a, b in zip(first, levels(), strict=True)]
            print(
                f"pause {flag}: freed {freed} of weights and KV ({told} without the free heap); 50 "
                f"cycles left {left}; same answers: "
                f"{answers(server) == before}; resume {median(seconds):.2f} s (at most {max(seconds):.2f}), "
                f"cold start {cold:.1f} s"
            )


def _plan() -> None:
    for model in (DEFAULT_MODEL, VISION_MODEL):
        options = [model, "--device=cpu", "--max-total-tokens=4096", "--vision-cache-mib=4"]
        said = json.loads(subprocess.check_output([*COMMAND, "plan", *options, "--format=json"]))["ledgers"][
            0
        ]
        with serving(*options) as server:
            fill_the_pool(server, 500, 49000)
            (seen,) = _workers(server)
        exact = all(
            said["owners"].get(item) == seen["plan"].get(item) for item in ("weights", "vision/weights", "kv")
        )
        print(
            f"plan {model}: weights and KV exact: {exact}; total {format_bytes(said['total_bytes'])}; "
            "the server's "
            f"own plan {format_bytes(sum(seen['plan'].values()) - seen['plan']['headroom'])}; "
            f"peak with a full pool {format_bytes(seen['peak_bytes'])}"
        )


if __name__ == "__main__":
    parts = {"budget": _budget, "pause": _pause, "plan": _plan}
    for name in sys.argv[1:] or parts:
        parts[name]()
