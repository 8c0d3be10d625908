"""Ranks from the titles that engines give their processes."""

import pytest

from memwatch.probes.process_names import ranks_by_title, title_of


@pytest.mark.parametrize(
    ("titles", "ranks"),
    [
        (["sglang::scheduler_TP1", "sglang::scheduler_TP0_EP0", "sglang::detokenizer"], [1, 0, None]),
        (["sglang::scheduler_DP0_TP0", "sglang::scheduler_DP1_MOE_DP0_TP1"], [0, 1]),
        (
            [f"VLLM::Worker_DP{dp}_TP{tp}" for dp in (0, 1) for tp in (0, 1)] + ["VLLM::EngineCore_DP0"],
            [0, 1, 2, 3, None],
        ),
        (["VLLM::EngineCore", "vllm"], [0, None]),
    ],
)
def test_ranks_come_from_engines_titles(titles, ranks):
    found = ranks_by_title({pid: title_of([f"{title}   ", ""]) for pid, title in enumerate(titles)})
    assert [found.get(pid) for pid in range(len(titles))] == ranks
