"""What another program's processes are called, and which rank each is."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_ENGINE = re.compile(r"(sglang|VLLM|ray)::[\w.:]+")
_WORKER = re.compile(r"sglang::scheduler|VLLM::Worker")
CORE = "VLLM::EngineCore"
_AXES = ("DP", "PP", "TP")


def title_of(command: Sequence[str]) -> str:
    """An engine's own title; or else the program, or Python's script or module. Never an argument."""
    first = (command[0].split() or ["process"])[0] if command else "process"
    if found := _ENGINE.match(first):
        return found[0][:60]
    program = os.path.basename(first)
    arguments = iter(command[1:] if program.startswith("python") else ())
    for argument in arguments:
        if re.fullmatch(r"-[a-zA-Z]*m", argument):
            return next(arguments, program)[:60]
        if re.fullmatch(r"-[a-zA-Z]*c", argument):
            helper = re.match(r"from (multiprocessing\.\w+) import", next(arguments, ""))
            return helper[1] if helper else f"{program} -c"
        if argument in ("-X", "-W"):
            next(arguments, None)
        elif not argument.startswith("-"):
            return os.path.basename(argument)[:60]
        elif argument == "-" or argument[1] in "cm":
            break
    return program[:60]


def is_an_engine_s(title: str) -> bool:
    return bool(_ENGINE.match(title))


def is_a_worker_s(title: str) -> bool:
    return bool(_WORKER.match(title))


def rank_in(environment: Mapping[str, str]) -> int | None:
    values = (environment.get(name, "") for name in RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 7), None)


def ranks_by_title(titles: Mapping[int, str]) -> dict[int, int]:
    """By PID, for SGLang's and vLLM's workers.

    Each title has only a place on some axes, so all are needed.
    """
    workers = {pid: title for pid, title in titles.items() if is_a_worker_s(title)}
    # Without workers, vLLM's core runs the model itself.
    workers = workers or {pid: title for pid, title in titles.items() if title.startswith(CORE)}
    places = {
        pid: [int(found[1]) if (found := re.search(rf"(?<!MOE)_{axis}(\d+)", title)) else 0 for axis in _AXES]
        for pid, title in workers.items()
    }
    if len({place[-1] for place in places.values()}) == len(places):  # TP alone tells them apart.
        return {pid: place[-1] for pid, place in places.items()}
    _, stages, shards = (1 + max(axis) for axis in zip(*places.values(), strict=True))
    return {
        pid: (replica * stages + stage) * shards + shard for pid, (replica, stage, shard) in places.items()
    }
