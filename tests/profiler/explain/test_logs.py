"""Reading memory errors from logs."""

import io
import json
import textwrap
import tracemalloc

import pytest

from memwatch.explain import excerpts
from memwatch.explain.logs import explain_log
from memwatch.units import GIB, KIB
from tests.support.memory_errors import FULL, MESSAGES, OUTSIDE_PYTORCH, explain, findings


def prefixed(prefix, width=9999):
    def change(text):
        return "\n".join(prefix + part for line in text.split("\n") for part in textwrap.wrap(line, width))

    return change


#: The ways in which a log is changed between the program and the person who reads it.
SAVED = {
    "clean": str,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1 nearby": lambda text: b"caf\xe9\n" + text.encode(),
    "repr": lambda text: f"failed: {RuntimeError(text)!r}",
    "docker json": lambda text: "\n".join(
        json.dumps({"log": f"{x}\n", "stream": "stderr"}) for x in text.split("\n")
    ),
    "cut at 80 columns": lambda text: "\n".join(
        x[at : at + 80] for x in text.split("\n") for at in range(0, len(x), 80)
    ),
    "torchrun": prefixed("[rank0]: ", 70),
    "kubernetes": prefixed("2025-03-01T10:00:00.123456Z stderr F [2025-03-01 10:00:00] ", 70),
    "ray in colour": prefixed("\x1b[36m(Actor pid=12, ip=a)\x1b[0m ERROR 10-14 12:32:47 [core.py:233] ", 50),
    "compose": prefixed("llm-1  | ", 60),
    "journal": prefixed("Mar  1 10:00:00 node-7 python[812]: ", 60),
    "quoted": prefixed("> ", 40),
}


@pytest.mark.parametrize(("message", "kind", "words"), MESSAGES, ids=range(len(MESSAGES)))
def test_each_form_has_its_cause_and_remedy_however_it_was_saved(message, kind, words):
    for name, save in SAVED.items():
        content = save(f"starting\n{message}\nstopping")
        content = content if isinstance(content, bytes) else content.encode()
        found = [failure.finding for failure in explain_log(io.BytesIO(content), content[:512]).failures]
        assert [finding.kind for finding in found] == [kind], name
        assert [word for word in words if word not in found[0].explanation()] == [], name


def test_one_failure_on_eight_ranks_is_reported_once_though_their_lines_interleave():
    parts = [textwrap.wrap(OUTSIDE_PYTORCH.replace("GPU 0", f"GPU {rank}"), 90) for rank in range(8)]
    log = "\n".join(
        f"[10:00:00 TP{rank}] {parts[rank][at]}" for at in range(len(parts[0])) for rank in range(8)
    )
    log = f"mem_fraction_static=0.8\n{log}\nCUDA out of memory, so it stops\n{FULL}"
    said = json.loads(explain(log, "--format=json").stdout)
    first, second = said["findings"]
    assert (
        first["bytes"]
        == said["ledgers"][0]["unattributed_outside_bytes"]
        == pytest.approx(7.15 * GIB, rel=0.001)
    )
    assert (first["details"]["ranks"], first["details"]["line"], second["kind"]) == (
        list(range(8)),
        2,
        "capacity",
    )
    text = " ".join(explain(log).stdout.split())
    for words in ("ranks 0 to 7 · 8 times", "outside PyTorch 7.15 GiB 18.1%", "(it is 0.8)"):
        assert words in text


def test_a_log_without_a_memory_error_says_so():
    log = (
        "KV cache usage: 3%\nOOMKilled: false\nPotential memory leak detected! "
        "listeners\nValueError: to allocate"
    )
    done = explain(log)
    assert (done.exit_code, "No memory error" in done.stdout, findings(log)) == (0, True, [])


@pytest.mark.parametrize(
    "filler", [b"Decode batch. #running-req: 8\n", b"x", f"{FULL}{' ' * 2000}\n".encode()], ids=range(3)
)
def test_a_long_log_is_read_in_constant_memory(filler, monkeypatch):
    chunk, peaks = 256 * KIB, []
    monkeypatch.setattr(excerpts, "_CHUNK", chunk)
    for size in (2 * chunk, 6 * chunk):
        log = io.BytesIO(filler * (size // len(filler)) + OUTSIDE_PYTORCH.encode())
        tracemalloc.start()
        failures = explain_log(log, b"text").failures
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert failures[-1].finding.kind == "outside_allocator"
        assert sum(failure.count for failure in failures) == 1 + size // len(filler) * (b"CUDA" in filler)
    assert peaks[1] < peaks[0] + 2 * chunk


def test_failures_that_lie_far_apart_keep_their_own_lines():
    quiet = "Decode batch.\n" * 200
    found = findings(f"{OUTSIDE_PYTORCH}\n{quiet}{FULL}\n{quiet}")
    assert [(x["kind"], x["details"]["line"]) for x in found] == [("outside_allocator", 1), ("capacity", 202)]


def test_a_failure_is_placed_at_its_earliest_line_on_any_rank():
    (finding,) = findings(f"[rank0]: starting\n[rank1]: {FULL}\n[rank0]: {FULL}")
    assert [finding["details"][name] for name in ("line", "count", "ranks")] == [2, 2, [0, 1]]


def test_failures_of_many_sizes_are_folded_once_there_are_twenty():
    found = findings("\n".join(FULL.replace("3.50 GiB", f"3.{size} GiB") for size in range(50, 80)))
    assert (len(found), sum(finding["details"]["count"] for finding in found)) == (20, 30)


def test_a_container_s_kill_and_an_absurd_request_of_the_host_are_recognised():
    assert [x["kind"] for x in findings("Reason: OOMKilled")] == ["host_oom"]
    absurd = f"DefaultCPUAllocator: can't allocate memory: you tried to allocate {1 << 50} bytes."
    assert [x["kind"] for x in findings(absurd)] == ["oversized_allocation"]
