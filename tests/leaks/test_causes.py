import pytest
import torch

from memwatch.ledger import Ledger
from memwatch.oom import Surroundings, diagnose, is_out_of_memory, is_refused_allocation, requested_bytes
from memwatch.probes.machine import Neighbour
from memwatch.units import GIB, MIB


def cause(requested=128 * MIB, weights=39 * GIB, cached=0, inside=0, outside=0, budget=None, others=0):
    total = weights + cached + inside + outside
    owners = {"weights": weights, "allocator/free": cached}
    ledger = Ledger("cuda:0", total, owners, budget_bytes=budget, unattributed_inside_bytes=inside)
    capacity = 39 * GIB + 48 * MIB
    around = Surroundings(capacity, capacity - total - others, [Neighbour(7, others)] if others else [])
    return diagnose(requested, ledger, around).kind


@pytest.mark.parametrize(
    ("figures", "kind"),
    [
        ({}, "capacity"),
        ({"requested": None, "weights": 39 * GIB + 40 * MIB}, "capacity"),
        ({"weights": 20 * GIB, "budget": 20 * GIB, "others": 19 * GIB}, "capacity"),
        ({"requested": 50 * GIB, "weights": GIB}, "oversized_allocation"),
        ({"requested": 5 * GIB, "weights": GIB, "budget": 4 * GIB}, "oversized_allocation"),
        ({"weights": 20 * GIB, "budget": 30 * GIB, "others": 19 * GIB}, "other_process"),
        ({"weights": 32 * GIB - 356 * MIB, "cached": 356 * MIB, "outside": 7 * GIB}, "outside_allocator"),
        ({"weights": 33 * GIB, "cached": 6 * GIB}, "fragmentation"),
        ({"weights": 33 * GIB, "inside": 6 * GIB}, "over_budget"),
        ({"weights": GIB}, "out_of_memory"),
    ],
)
def test_each_cause_is_told_from_the_others(figures, kind):
    assert cause(**figures) == kind


def test_with_no_figures_no_cause_is_made_up():
    assert diagnose(None, Ledger("cuda:0", None, {}), Surroundings()).kind == "out_of_memory"


def test_only_an_allocator_s_refusal_is_safe_to_go_on_from():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 50, dtype=torch.uint8)
    assert requested_bytes(str(refused.value)) == 1 << 50
    errors = [
        refused.value,
        MemoryError(),
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
    ]
    errors += [RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), RuntimeError("an illegal memory access")]
    assert [(is_out_of_memory(error), is_refused_allocation(error)) for error in errors] == [
        *[(True, True)] * 3,
        *[(True, False)] * 2,
        (False, False),
    ]
