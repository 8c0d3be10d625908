import psutil
import pytest
import torch

from memwatch import MemwatchError
from memwatch.units import GIB, MIB
from memwatch_runtime.devices import cuda
from memwatch_runtime.devices.cpu import CpuDevice
from memwatch_runtime.devices.host_memory import available_host_bytes
from memwatch_runtime.worker.sizing import pool_pages


@pytest.mark.parametrize(
    ("available", "context", "running", "pages"),
    [
        (64 * GIB, 4096, 32, 1024),  # The CPU's 1 GiB.
        (64 * GIB, 65536, 32, 4096),  # More, for one whole context.
        (GIB, 65536, 32, 512),  # Never over half of what is available.
        (64 * GIB, 256, 2, 32),  # No more than could be in use.
    ],
)
def test_the_default_pool(available, context, running, pages):
    assert pool_pages(None, MIB, available, context, running, CpuDevice.defaults) == pages


def test_a_pool_larger_than_memory_is_refused_with_what_would_fit():
    assert pool_pages(17, MIB, GIB, 4096, 32, CpuDevice.defaults) == 2
    with pytest.raises(MemwatchError, match=r"needs 2\.00 GiB.*room for 16384 tokens"):
        pool_pages(32768, MIB, GIB, 4096, 32, CpuDevice.defaults)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/app/memory.max": "max",
                "pod/memory.max": 100 * MIB,
                "pod/memory.current": 70 * MIB,
                "pod/memory.stat": f"anon 1\ninactive_file {10 * MIB}",
            },
        ),
        (
            "4:memory:/docker/abc\n0::/",
            {"memory/memory.limit_in_bytes": 100 * MIB, "memory/memory.usage_in_bytes": 60 * MIB},
        ),
    ],
)
def test_a_cgroup_limit_bounds_the_available_memory(tmp_path, membership, files):
    (tmp_path / "cgroup").write_text(membership)
    assert available_host_bytes(tmp_path / "cgroup", tmp_path) == pytest.approx(
        psutil.virtual_memory().available, 0.2
    )
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert available_host_bytes(tmp_path / "cgroup", tmp_path) == 40 * MIB


def test_triton_is_the_default_wherever_flashinfer_cannot_run(monkeypatch):
    monkeypatch.setattr(cuda, "find_spec", lambda name: True)
    assert cuda.choose_backend("auto", 128, torch.bfloat16) == "flashinfer"
    assert cuda.choose_backend("triton", 128, torch.bfloat16) == "triton"
    assert cuda.choose_backend("auto", 128, torch.float32) == "triton"
    assert cuda.choose_backend("auto", 80, torch.bfloat16) == "triton"
    monkeypatch.setattr(cuda, "find_spec", lambda name: name == "triton" or None)
    assert cuda.choose_backend("auto", 128, torch.bfloat16) == "triton"
    with pytest.raises(MemwatchError, match="not installed"):
        cuda.choose_backend("flashinfer", 128, torch.bfloat16)
