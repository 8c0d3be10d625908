"""Measures what the budget and the pause promise, on the real models. It takes about 12 minutes on two cores.

    python -m benchmarks.promises [budget] [pause] [plan]

The tests drive the same loads on small models.
"""

import base64
import io
import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from typing import Any

import httpx
import psutil
from PIL import Image

from benchmarks.servers import COMMAND, HTTP, Server, serving
from memwatch.units import GIB, format_bytes
from memwatch_runtime.settings import DEFAULT_MODEL

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_SIZES = [
    (64, 64),
    (640, 480),
    (1920, 200),
    (333, 1500),
    (3000, 500),
    (800, 300),
    (150, 900),
    (4000, 900),
]
CLIENTS = 8


@contextmanager
def highest(read: Callable[[], int]) -> Iterator[list[int]]:
    """Reads a level every 2 ms. The list that it yields then holds the highest."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], read())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def resident(pid: int) -> Callable[[], int]:
    process = psutil.Process(pid)
    return lambda: int(process.memory_info().rss)


def images_beside_scored_prompts(
    server: Server, prompt_tokens: int, vocabulary: int, rounds: int = 1, marker: str = "<image>"
) -> int:
    """Each client sends an image of its own size and a long scored prompt, in either order.

    Returns how many requests were served. Raises if any was not.
    """

    def client(number: int) -> int:
        rng = random.Random(number)
        for _ in range(rounds):
            size = IMAGE_SIZES[number]
            Image.frombytes("RGB", (32, 32), rng.randbytes(3072)).resize(size).save(
                file := io.BytesIO(), "JPEG"
            )
            image = {
                "text": f"{marker}What is this?",
                "image_data": base64.b64encode(file.getvalue()).decode(),
            }
            prompt = {"input_ids": rng.choices(range(10, vocabulary), k=prompt_tokens)}
            for body in (image, prompt)[:: 1 if number % 2 else -1]:
                reply = generate(server, **body, return_logprob=True, logprob_start_len=0, top_logprobs_num=5)
                meta = reply["meta_info"]
                if len(meta["input_token_logprobs"]) != meta["prompt_tokens"] - 1:
                    raise RuntimeError("a prompt was not scored in full")
        return 2 * rounds

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS)))


def fill_the_pool(server: Server, prompt_tokens: int, vocabulary: int) -> None:
    """Sends new prompts until the prefix cache has had to evict."""
    rng = random.Random("fill")
    while not any(event["kind"] == "eviction" for event in server.memory()["processes"][0]["events"]):
        generate(server, input_ids=rng.choices(range(10, vocabulary), k=prompt_tokens))


def generate(server: Server, **body: Any) -> Any:
    params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    return call(server, "generate", **body, sampling_params=params)


def call(server: Server, route: str, **body: Any) -> Any:
    return HTTP.post(f"{server.url}/{route}", json=body, timeout=1800).raise_for_status().json()


def cycle(server: Server, times: int) -> list[float]:
    """Pauses and resumes. Returns how long each resume took."""
    seconds = []
    with httpx.Client(base_url=server.url, timeout=600) as client:
        for _ in range(times):
            client.post("/release_memory_occupation").raise_for_status()
            seconds.append(
                client.post("/resume_memory_occupation").raise_for_status().elapsed.total_seconds()
            )
    return seconds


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
