import pytest

from memwatch import Plan
from memwatch.analysis.findings import analyse, killed_for_memory
from memwatch.ledger import Ledger
from memwatch.recording.records import Event, Run
from memwatch.units import GIB, MIB
from tests.support.records import START, gpu_ledger, process

PLANS = {
    "cuda:0": Plan(
        40 * GIB, "a flag", {"weights": 15 * GIB, "kv": 20 * GIB, "activations": GIB}, since=START + 1
    )
}


def encoding(size):
    return gpu_ledger(
        owners=(owners := gpu_ledger().owners | {"vision/activations": size}),
        total_bytes=sum(owners.values()),
    )


def kinds(*processes):
    return [(finding.kind, finding.bytes) for finding in analyse(Run(None, list(processes)))]


@pytest.mark.parametrize(
    "healthy",
    [
        process([gpu_ledger()]),
        process([gpu_ledger()], "running", events=[Event(START, "eviction", 99, GIB)]),
        process([gpu_ledger(inside=300 * MIB, outside=300 * MIB, budget_bytes=40 * GIB)]),
        process([gpu_ledger(inside=9 * GIB), gpu_ledger()]),
        process([gpu_ledger(outside=9 * GIB, estimated={"total_bytes": "the device's change"})]),
        process([gpu_ledger(total_bytes=None, peak_bytes=None, budget_bytes=1)]),
        process([]),
        process([encoding(3 * GIB), encoding(GIB), gpu_ledger(active=20 * GIB)], plans=PLANS),
    ],
    ids=[
        "plain",
        "evicting",
        "small remainders",
        "a peak that passed",
        "estimate",
        "unknown",
        "no samples",
        "planned",
    ],
)
def test_a_healthy_process_has_no_findings(healthy):
    assert kinds(healthy) == []


TOTAL = gpu_ledger().total_bytes


@pytest.mark.parametrize(
    ("faulty", "expected"),
    [
        (process([gpu_ledger()], "killed"), ("crash", TOTAL)),
        (process([], "failed", failure="OutOfMemoryError"), ("crash", None)),
        (process([gpu_ledger(inside=3 * GIB)]), ("unattributed", 3 * GIB)),
        (process([gpu_ledger(outside=7 * GIB)]), ("outside_allocator", 7 * GIB)),
        (process([gpu_ledger(budget_bytes=TOTAL, peak_bytes=TOTAL + 5)]), ("over_budget", 5)),
        (process([gpu_ledger(), encoding(3 * GIB), gpu_ledger()], plans=PLANS), ("over_budget", 2 * GIB)),
        (process([gpu_ledger()], device="cuda:1"), ("wrong_device", TOTAL)),
        (process([gpu_ledger(claimed_twice={"a + b": 7})]), ("double_claim", 7)),
        (process([gpu_ledger()], events=[Event(START, "preemption", 2, 9)] * 2), ("kv_exhausted", 18)),
        (process([gpu_ledger()], events=[Event(START, "kv_miscount")]), ("kv_miscount", None)),
    ],
)
def test_each_fault_gives_its_finding_once(faulty, expected):
    assert kinds(faulty) == [expected]


@pytest.mark.parametrize(("owner", "expected"), [("baseline/kernels", []), ("communication", ["imbalance"])])
def test_a_rank_that_has_only_loaded_more_kernels_is_no_imbalance(owner, expected):
    def rank(number, more):
        owners = {"baseline/context": 588 * MIB, "baseline/kernels": 20 * MIB, "communication": 0}
        owners[owner] += more
        return process(
            [gpu_ledger(owners=owners, total_bytes=sum(owners.values()))], rank=number, device="cuda:0"
        )

    assert [kind for kind, _ in kinds(rank(0, 0), rank(1, 150 * MIB))] == expected


def test_the_most_important_comes_first():
    small, large = (process([gpu_ledger(inside=size * GIB)], rank=size) for size in (3, 5))
    assert kinds(small, large, process([], "killed")) == [
        ("crash", None),
        ("unattributed", 5 * GIB),
        ("unattributed", 3 * GIB),
    ]


@pytest.mark.parametrize(("budget", "advice"), [(None, "which process grew"), (8 * GIB, "--memory-budget")])
def test_a_kill_by_the_kernel_gives_what_the_process_last_held(budget, advice):
    killed = process([Ledger("cpu", 5 * GIB, {"weights": 4 * GIB}, budget_bytes=budget)], "killed")
    finding = killed_for_memory(killed)
    assert (finding.kind, finding.bytes, advice in finding.remedy) == ("host_oom", 5 * GIB, True)
    assert "weights (4.00 GiB)" in finding.message
