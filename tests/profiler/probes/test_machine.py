"""The machine's memory and its cgroups' limits, from made-up /proc and cgroup trees."""

import pytest

from memwatch.probes.machine import Machine
from memwatch.units import GIB, MIB

V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "pod/app/memory.max": "max",
    "pod/app/memory.events": "oom 9\noom_kill 2",
    "pod/memory.max": 100 * MIB,
    "pod/memory.current": 70 * MIB,
    "pod/memory.stat": f"anon 1\ninactive_file {10 * MIB}",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n0::/",
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 60 * MIB,
    "memory/memory.oom_control": "under_oom 0\noom_kill 2",
}


def machine(root, files):
    host = {
        "proc/meminfo": f"MemTotal: {8 << 20} kB\nMemAvailable: {5 << 20} kB",
        "proc/vmstat": "oom_kill 7",
    }
    for name, content in (host | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return Machine(root / "proc", root)


def test_without_a_cgroup_the_machine_is_the_limit(tmp_path):
    host = machine(tmp_path, {"proc/77/statm": "9 2 1", "proc/77/comm": "trainer"})
    assert (host.capacity(), host.available().size) == ((8 * GIB, "the machine's memory"), 5 * GIB)
    assert (host.oom_kills(), [(x.pid, x.name) for x in host.neighbours()]) == (7, [(77, "trainer")])


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_cgroup_s_limit_is_named_as_the_source(tmp_path, files):
    host = machine(tmp_path, files)
    assert host.capacity() == (100 * MIB, "the cgroup's limit")
    assert (host.available(), host.oom_kills()) == ((40 * MIB, "the room under the cgroup's limit"), 2)
