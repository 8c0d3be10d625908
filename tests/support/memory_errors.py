"""Out-of-memory messages and PyTorch snapshots for `memwatch explain` to read.

The messages have the figures of public reports, or else made-up ones.
"""

import json
import pickle

from memwatch.units import GIB, MIB
from tests.support.commands import invoke


def torch_message(asked, total, free, users, allocated, cached, backend="CUDA"):
    """Returns a message in the form that PyTorch 2 writes."""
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


OUTSIDE_PYTORCH = torch_message(
    "128.00 MiB", "39.56 GiB", "48.56 MiB", others("39.51 GiB"), "32.01 GiB", "355.76 MiB"
)
FULL = torch_message("3.50 GiB", "23.69 GiB", "3.09 GiB", own("20.57 GiB"), "20.13 GiB", "755.50 KiB")
SGLANG, VLLM = (
    'File "/sgl/sglang/srt/a.py", line 1, in forward\n',
    'File "/x/vllm/a.py", line 1, in forward\n',
)
NEARLY_FULL_GPU = "79.15 GiB", "100.00 MiB"
#: A message, its kind, and words that the finding must have.
MESSAGES = [
    (
        SGLANG + OUTSIDE_PYTORCH,
        "outside_allocator",
        ["7.15 GiB is outside PyTorch", "Lower --mem-fraction-static"],
    ),
    (VLLM + FULL.replace("capacity", "capacty"), "capacity", ["Lower --gpu-memory-utilization"]),
    (
        VLLM.replace("forward", "load_model") + FULL,
        "capacity",
        ["no fraction helps", "--tensor-parallel-size"],
    ),
    (FULL.replace("CUDA", "HIP"), "capacity", ["smaller batches"]),
    (
        SGLANG + torch_message("96.00 GiB", *NEARLY_FULL_GPU, own("79.05 GiB"), "78.00 GiB", "1.00 MiB"),
        "oversized_allocation",
        ["No fraction"],
    ),
    (
        torch_message("2.00 GiB", *NEARLY_FULL_GPU, own("79.05 GiB"), "60.00 GiB", "18.20 GiB", "XPU"),
        "fragmentation",
        ["18.20 GiB free"],
    ),
    (
        torch_message("2.00 GiB", *NEARLY_FULL_GPU, others("60.00 GiB", "19.05 GiB"), "18.00 GiB", "0 bytes"),
        "other_process",
        ["60.00 GiB: pid 4000"],
    ),
    (
        torch_message("2.00 GiB", *NEARLY_FULL_GPU, own("19.05 GiB"), "18.00 GiB", "9.00 MiB"),
        "other_process",
        ["60.00 GiB"],
    ),
    (
        torch_message(
            "1.00 GiB", *NEARLY_FULL_GPU, others("75.49 GiB", *["520.00 MiB"] * 7), "74.00 GiB", "9.00 MiB"
        ),
        "wrong_device",
        ["3.55 GiB"],
    ),
    (
        torch_message("1.88 GiB", "21.96 GiB", "1.29 GiB", own("0 bytes"), "19.02 GiB", "1.32 GiB"),
        "fragmentation",
        ["impossible"],
    ),
    (
        torch_message("2.00 GiB", *NEARLY_FULL_GPU, own("17179869184.00 GiB"), "40.00 GiB", "9.00 MiB"),
        "out_of_memory",
        ["cannot tell", "memwatch run"],
    ),
    (
        torch_message("2.00 GiB", *NEARLY_FULL_GPU, own("79.00 GiB"), "120.00 GiB", "9.00 MiB"),
        "out_of_memory",
        ["more than the device has"],
    ),
    (
        torch_message(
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
    (OUTSIDE_PYTORCH[:110], "out_of_memory", ["cannot settle", "128.0 MiB"]),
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
    ("RuntimeError: CUDA error: out of memory", "out_of_memory", ["gives no sizes"]),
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


def snapshot(cache=GIB, traces=()):
    """Returns a pickled snapshot: `cache` live bytes, and a private pool in which 1 MiB pins 1 GiB."""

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


def explain(content, *options):
    """Runs `memwatch explain` with `content` on its standard input."""
    return invoke("explain", "-", *options, input=content)


def findings(content):
    return json.loads(explain(content, "--format=json").stdout)["findings"]
