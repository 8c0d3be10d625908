"""The kinds of growth that only a GPU has, on made-up readings.

`tests/gpu` has them on a real GPU.
"""

import itertools
import sys

import pytest

from memwatch import Recorder
from memwatch.leakcheck.verdict import verdict_of
from memwatch.probes.levels import GPU, GPU_OUTSIDE, GPU_POOLS, HEAP_FREE, KV, PINNED
from memwatch.units import KIB, MIB
from tests.standins import cuda
from tests.support.simulation import SimulatedServer


def verdict_on(level, after, seed=0):
    """Returns the verdict on a process in which the level is `after(n)` once n requests have been sent."""
    server = SimulatedServer(lambda server: {level: after(server.sent)}, seed=seed)
    check = server.new_check()
    check.run(server.kinds("completion", "chat", "repeated prompt", *"abcdefghijkl"))
    return verdict_of(check)


@pytest.mark.parametrize(
    ("level", "device", "named"),
    [
        (GPU, "cuda:3", "GPU tensors"),
        (GPU_OUTSIDE, "cuda:3", "streams, graphs, communicators"),
        (GPU_POOLS, "cuda:3", "share one pool"),
        (PINNED, "cpu", "pinned memory"),
        (KV, "cpu", "KV pages"),
    ],
)
def test_steady_growth_is_a_leak(level, device, named):
    (finding,) = verdict_on(level, lambda sent: sent * 4 * KIB).findings
    assert (finding.kind, finding.rank, finding.device, finding.trigger) == ("leak", 3, device, "any request")
    assert finding.bytes_per_request == pytest.approx(4 * KIB, rel=0.05)
    assert named in finding.explanation()


def test_growth_that_the_driver_shows_only_in_rare_steps_is_found_down_to_the_stated_size():
    least = verdict_on(GPU_OUTSIDE, lambda sent: 0).smallest_leak_bytes
    (finding,) = verdict_on(GPU_OUTSIDE, lambda sent: sent * least // (2 * MIB) * 2 * MIB).findings
    assert (finding.kind, finding.bytes_per_request) == ("leak", pytest.approx(least, rel=0.2))
    assert least == 2 * KIB


@pytest.mark.parametrize(("level", "seed"), list(itertools.product([GPU, GPU_OUTSIDE, PINNED], range(3))))
@pytest.mark.parametrize(
    "after",
    [lambda sent: 0, lambda sent: 2 * MIB * (sent > 300), lambda sent: min(sent, 700) * MIB],
    ids=["flat", "a late step", "a pool that fills"],
)
def test_a_step_or_a_plateau_is_not_a_leak(level, seed, after):
    assert verdict_on(level, after, seed).result == "pass"


def test_freed_memory_that_malloc_keeps_is_told_from_a_leak():
    verdict = verdict_on(HEAP_FREE, lambda sent: sent * MIB)
    assert (verdict.result, [x.owner for x in verdict.findings]) == ("pass", ["allocator/free"])


def test_the_agent_reads_graph_pools_and_finds_its_control_on_a_gpu_under_an_old_torch(nvml, monkeypatch):
    """The stand-in, like torch 2.6, has no count of pinned memory."""
    gpu = cuda.Gpu(nvml, 0, 0)
    monkeypatch.setitem(sys.modules, "torch", torch := cuda.torch_with([gpu]))
    torch.__version__ = "2.6.0"
    with Recorder(None) as recorder:
        tensor = gpu.allocate(MIB)
        gpu.capture_graph(6 * MIB)
        usage = recorder.inspector.vitals(with_control=True)
    assert (usage["levels"][GPU], usage["levels"][GPU_POOLS]) == (tensor.nbytes(), 6 * MIB)
    assert (usage["control"]["a tensor on cuda:0"], "2.7" in usage["unknown"][PINNED]) == (8 * KIB, True)
