"""`memwatch explain`. The messages have the figures of public reports, or else made-up ones."""

import gzip
import io
import json
import os
import pickle
import random
import textwrap
import time
import tracemalloc

import pytest
from typer.testing import CliRunner

from memwatch.explain.logs import explain_log
from memwatch.units import GIB, MIB
from memwatch_cli.main import app
from tests.support.records import process, write


def current(asked, total, free, users, allocated, cached, backend="CUDA"):
    return (
        f"torch.OutOfMemoryError: {backend} out of memory. Tried to allocate "
        f"{asked}. GPU 0 has a total capacity of "
        f"{total} of which {free} is free. {users} Of the allocated memory "
        f"{allocated} is allocated by PyTorch, and "
        f"{cached} is reserved by PyTorch but unallocated. If reserved but "
        "unallocated memory is large try setting it."
    )


def own(size):
    return f"Including non-PyTorch memory, this process has {size} memory in use."


def others(*sizes):
    return " ".join(f"Process {4000 + n} has {size} memory in use." for n, size in enumerate(sizes))


CASE_3 = current("128.00 MiB", "39.56 GiB", "48.56 MiB", others("39.51 GiB"), "32.01 GiB", "355.76 MiB")
FULL = current("3.50 GiB", "23.69 GiB", "3.09 GiB", own("20.57 GiB"), "20.13 GiB", "755.50 KiB")
SGLANG, VLLM = (
    'File "/sgl/sglang/srt/a.py", line 1, in forward\n',
    'File "/x/vllm/a.py", line 1, in forward\n',
)
CARD = "79.15 GiB", "100.00 MiB"
#: A message, its kind, and words that the finding must have.
MESSAGES = [
    (SGLANG + CASE_3, "outside_allocator", ["7.15 GiB is outside PyTorch", "Lower --mem-fraction-static"]),
    (VLLM + FULL.replace("capacity", "capacty"), "capacity", ["Lower --gpu-memory-utilization"]),
    (
        VLLM.replace("forward", "load_model") + FULL,
        "capacity",
        ["no fraction helps", "--tensor-parallel-size"],
    ),
    (FULL.replace("CUDA", "HIP"), "capacity", ["smaller batches"]),
    (
        SGLANG + current("96.00 GiB", *CARD, own("79.05 GiB"), "78.00 GiB", "1.00 MiB"),
        "oversized_allocation",
        ["No fraction"],
    ),
    (
        current("2.00 GiB", *CARD, own("79.05 GiB"), "60.00 GiB", "18.20 GiB", "XPU"),
        "fragmentation",
        ["18.20 GiB free"],
    ),
    (
        current("2.00 GiB", *CARD, others("60.00 GiB", "19.05 GiB"), "18.00 GiB", "0 bytes"),
        "other_process",
        ["60.00 GiB: pid 4000"],
    ),
    (current("2.00 GiB", *CARD, own("19.05 GiB"), "18.00 GiB", "9.00 MiB"), "other_process", ["60.00 GiB"]),
    (
        current("1.00 GiB", *CARD, others("75.49 GiB", *["520.00 MiB"] * 7), "74.00 GiB", "9.00 MiB"),
        "wrong_device",
        ["3.55 GiB"],
    ),
    (
        current("1.88 GiB", "21.96 GiB", "1.29 GiB", own("0 bytes"), "19.02 GiB", "1.32 GiB"),
        "fragmentation",
        ["impossible"],
    ),
    (
        current("2.00 GiB", *CARD, own("17179869184.00 GiB"), "40.00 GiB", "9.00 MiB"),
        "out_of_memory",
        ["cannot tell", "memwatch run"],
    ),
    (
        current("2.00 GiB", *CARD, own("79.00 GiB"), "120.00 GiB", "9.00 MiB"),
        "out_of_memory",
        ["more than the device has"],
    ),
    (
        current(
            "2.00 GiB",
            "79.15 GiB",
            "50.00 GiB",
            own("29.00 GiB") + " 29.00 GiB allowed;",
            "28.00 GiB",
            "9.00 MiB",
        ),
        "over_budget",
        ["allowed only 29"],
    ),
    (CASE_3[:110], "out_of_memory", ["cannot settle", "128.0 MiB"]),
    ("CUDA out of memory. Tried to allocate more than 1EB memory.", "oversized_allocation", ["any device"]),
    (
        "RuntimeError: CUDA out of memory. Tried to allocate 1.63 GiB (GPU 0; "
        "44.56 GiB total capacity; 27.91 GiB "
        "already allocated; 565.31 MiB free; 27.93 GiB reserved in total by PyTorch)",
        "out_of_memory",
        ["16.08 GiB is not PyTorch's"],
    ),
    (
        "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 1; 10.92 GiB total capacity; 7.00 GiB already "
        "allocated; 300.00 MiB free; 3.00 GiB cached)",
        "fragmentation",
        ["3.00 GiB free"],
    ),
    (
        "RuntimeError: MPS backend out of memory (MPS allocated: 42.28 GiB, "
        "other allocations: 720.00 KiB, max "
        "allowed: 42.43 GiB). Tried to allocate 384.00 MiB on shared pool.",
        "capacity",
        ["42.28 GiB"],
    ),
    (
        "Allocation on device 0 would exceed allowed memory. (out of "
        "memory)\nCurrently allocated     : 7.00 GiB\n"
        "Requested               : 9.00 GiB\nDevice limit            : 8.00 "
        "GiB\nFree (according to CUDA): 0 bytes",
        "oversized_allocation",
        ["8.00 GiB"],
    ),
    (
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes.",
        "host_oom",
        ["8.00 GiB"],
    ),
    ("RuntimeError: CUDA error: out of memory", "out_of_memory", ["no figures"]),
    (
        SGLANG + "ncclUnhandledCudaError: Last error:\nCuda failure 2 'out of memory'",
        "out_of_memory",
        ["NCCL", "Lower --mem"],
    ),
    (
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "out_of_memory",
        ["cuBLAS"],
    ),
    (
        "[torch_memory_saver.cpp] CUresult error: 2 (out of memory) file=csrc/core.cpp",
        "out_of_memory",
        ["resuming"],
    ),
    (
        VLLM + "Buffer overflow when allocating memory for batch_prefill_tmp_v with size 283115520 "
        "and alignment 16, "
        "but only 268435456 bytes available in AlignedAllocator.",
        "workspace_overflow",
        ["270.0 MiB and had 256.0 MiB", "VLLM_FLASHINFER"],
    ),
    (
        "ValueError: To serve at least one request with the model's max seq len "
        "(131072), (16.00 GiB KV cache is "
        "needed, which is larger than the available KV cache memory (5.50 GiB). "
        "Based on the available memory, the "
        "estimated maximum model length is 45056.",
        "kv_exhausted",
        ["45,056", "Raise --gpu-memory-utilization"],
    ),
    (
        "The model's max seq len (32768) is larger than the maximum number of "
        "tokens that can be stored in KV cache "
        "(3664). Try increasing `gpu_memory_utilization`",
        "kv_exhausted",
        ["3,664", "--max-model-len"],
    ),
    (
        "No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
        "kv_exhausted",
        ["Raise --gpu"],
    ),
    (
        "Free memory on device cuda:0 (20.00/80.00 GiB) on startup is less than "
        "desired GPU memory utilization (0.9, "
        "72.0 GiB). Or set gpu_memory_utilization` lower.",
        "other_process",
        ["leaves 0.25", "lower --gpu-memory-utilization"],
    ),
    (
        "Not enough memory. Please try to increase --mem-fraction-static.",
        "kv_exhausted",
        ["Raise --mem-fraction-static"],
    ),
    (
        "The memory capacity is unbalanced. Some GPUs may be occupied by other processes. "
        "pre_model_load_memory=18.88, local_gpu_memory=22.53, local_gpu_memory * 0.9=20.28",
        "other_process",
        ["18.88 GiB against 22.53 GiB"],
    ),
    (
        "Decode out of memory. Try to lower your batch size.\nTry to allocate 148 "
        "tokens.\nAvaliable tokens: 2048",
        "kv_exhausted",
        ["whole page", "raise --mem-fraction-static"],
    ),
    (
        "token_to_kv_pool_allocator memory leak detected! "
        "self.max_total_num_tokens=270331, available_size=644, "
        "evictable_size=269628, protected_size=0",
        "kv_miscount",
        ["59 short"],
    ),
    (
        "token_to_kv_pool_allocator memory leak detected! available_size=3189424, protected_size=0, "
        "self.max_total_num_tokens=3185200\nself.token_to_kv_pool_allocator.available_size()=2864304\n"
        "self.tree_cache.evictable_size()=325120",
        "kv_miscount",
        ["4,224 too many"],
    ),
    (
        "Memory cgroup out of memory: Killed process 77 (python3) total-vm:99999999kB, anon-rss:16777216kB, "
        "file-rss:0kB, shmem-rss:1048576kB, UID:0",
        "host_oom",
        ["cgroup", "17.00 GiB"],
    ),
    ("Out of memory: Killed process 77 (python3) total-vm:9kB, anon-rss:1024kB", "host_oom", ["whole host"]),
]


def prefixed(prefix, width=9999):
    def change(text):
        return "\n".join(prefix + part for line in text.split("\n") for part in textwrap.wrap(line, width))

    return change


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


def explain(content, *options):
    return CliRunner().invoke(app, ["explain", "-", *options], input=content)


def findings(content):
    return json.loads(explain(content, "--format=json").stdout)["findings"]


@pytest.mark.parametrize(("message", "kind", "words"), MESSAGES, ids=range(len(MESSAGES)))
def test_each_form_has_its_cause_and_remedy_however_it_was_saved(message, kind, words):
    for name, save in SAVED.items():
        content = save(f"starting\n{message}\nstopping")
        content = content if isinstance(content, bytes) else content.encode()
        found = [failure.finding for failure in explain_log(io.BytesIO(content), content[:512]).failures]
        assert [finding.kind for finding in found] == [kind], name
        assert [word for word in words if word not in found[0].explanation()] == [], name


def test_case_3_is_drawn_and_its_ranks_are_folded_though_their_lines_interleave():
    parts = [textwrap.wrap(CASE_3.replace("GPU 0", f"GPU {rank}"), 90) for rank in range(8)]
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
    "filler", [b"Decode batch. #running-req: 8\n", b"x", f"{FULL}{' ' * 9000}\n".encode()], ids=range(3)
)
def test_a_long_log_is_read_in_constant_memory(filler):
    peaks = []
    for size in (2 * MIB, 6 * MIB):
        log = io.BytesIO(filler * (size // len(filler)) + CASE_3.encode())
        tracemalloc.start()
        failures = explain_log(log, b"text").failures
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert failures[-1].finding.kind == "outside_allocator"
        assert sum(failure.count for failure in failures) == 1 + size // len(filler) * (b"CUDA" in filler)
    assert peaks[1] < peaks[0] + 2 * MIB


def snapshot(cache=GIB, traces=()):
    def segment(*blocks, pool=(0, 0)):
        return {
            "device": 1,
            "total_size": sum(x["size"] for x in blocks),
            "segment_pool_id": pool,
            "blocks": list(blocks),
        }

    def block(size, file=None):
        frames = [
            {"filename": x, "line": 7, "name": "f"}
            for x in ("a.cpp", "C:\\site-packages\\torch\\nn.py", file)
        ]
        return {
            "size": size,
            "state": "active_allocated" if file else "inactive",
            "frames": frames if file else [],
        }

    segments = [
        segment(block(cache, "[red]cache.py")),
        segment(block(MIB, "pin.py"), block(GIB), pool=(0, 1)),
    ]
    return pickle.dumps({"segments": segments, "device_traces": [[], list(traces)]})


def test_a_snapshot_gives_its_totals_lines_pools_and_fragmentation():
    said = json.loads(explain(snapshot(), "--format=json").stdout)
    (ledger,) = said["ledgers"]
    assert (ledger["device"], ledger["total_bytes"], ledger["unattributed_bytes"]) == (
        "cuda:1",
        2 * GIB + MIB,
        0,
    )
    assert ledger["pools"]["private (0, 1)"]["largest_free_bytes"] == GIB
    assert [(x["kind"], x["bytes"]) for x in said["findings"]] == [("fragmentation", GIB)]
    assert "[red]cache.py:7" in explain(snapshot()).stdout
    assert findings(snapshot(cache=20 * GIB)) == []
    refused = {
        "action": "oom",
        "size": 30 * MIB,
        "device_free": MIB,
        "frames": [{"filename": "b.py", "line": 3}],
    }
    assert [(x["kind"], x["site"]) for x in findings(snapshot(90 * GIB, [refused]))] == [
        ("capacity", "b.py:3")
    ]


def test_two_snapshots_can_be_compared(tmp_path):
    for name, size in (("a", GIB), ("b", 3 * GIB)):
        (tmp_path / name).write_bytes(snapshot(size))
    done = CliRunner().invoke(app, ["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--format=json"])
    assert [(x["bytes"], x["site"]) for x in json.loads(done.stdout)["findings"]] == [
        (2 * GIB, "[red]cache.py:7")
    ]


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    done = explain(pickle.dumps({"segments": [Trap()]}))
    assert (done.exit_code, "would run posix.mkdir" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (gzip.compress(b"log"), "compressed"),
        (b"\x7fELF\x02" + bytes(40) + b"\x01", "neither text"),
        (snapshot()[:-40], "not a whole memory snapshot"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "not a whole memory snapshot"),
        (
            pickle.dumps([{"total_size": 1, "blocks": [{"size": 1, "state": "inactive"}] * 9000}] * 9000),
            "far more",
        ),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_named(content, named):
    done = explain(content)
    assert (done.exit_code, named in done.stderr) == (2, True)


def test_damaged_logs_and_snapshots_never_give_a_traceback():
    pick = random.Random(0)
    for original in [snapshot()] * 150 + [message.encode() for message, *_ in MESSAGES] * 6:
        content = bytearray(original)
        for _ in range(pick.randint(1, 4)):
            at = pick.randrange(len(content))
            content[at : at + pick.randint(0, 6)] = pick.choice([pick.randbytes(2), b"0", b"9" * 30, b"."])
        done = explain(bytes(content), *pick.choice([(), ["--format=json"]]))
        assert done.exit_code in (0, 2), (done.exception, content)


def test_of_a_folder_of_runs_the_one_that_crashed_is_explained_though_a_restart_followed(tmp_path):
    for name, status, age in (("night", "failed", 9000), ("morning", "finished", 100)):
        ended = time.time() - age
        each = process(
            [], status, started=ended - 5, ended=ended, failure="MemoryError" * (status == "failed") or None
        )
        write(tmp_path / name, each)
    said = CliRunner().invoke(app, ["explain", str(tmp_path)], env={"COLUMNS": "300"}).stdout
    assert ("MemoryError" in said, str(tmp_path / "night") in said, "No memory error" in said) == (
        True,
        True,
        False,
    )
