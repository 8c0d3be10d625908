"""The kinds of leak that only a GPU has, live."""

import json

import pytest

from tests.leaks import planted
from tests.support.planting import assert_named, hunt
from tests.support.programs import memwatch

pytestmark = pytest.mark.gpu


def test_tensors_are_named_on_their_device():
    faults = [planted.tensor_on_a_finished_request, planted.view_of_a_batch]
    found = {x["trigger"]: x for x in hunt(faults, 200, PLANTED_DEVICE="cuda:0")["findings"]}
    for fault in faults:
        assert_named(found[fault.__name__], fault)
        assert found[fault.__name__]["device"] == "cuda:0"


@pytest.mark.parametrize(
    "fault", [planted.pinned_backup, planted.graph_for_each_size, planted.bare_cuda_malloc]
)
def test_pinned_memory_graphs_and_memory_outside_the_allocator(fault):
    verdict = hunt([fault], 200, PLANTED_DEVICE="cuda:0")
    assert verdict["result"] == "leak"
    assert max(x["bytes_per_request"] or 0 for x in verdict["findings"]) >= 1 << 19


def test_the_allocator_s_cache_and_a_healthy_server_pass(checkpoint, tmp_path):
    assert hunt([planted.tensors_of_many_sizes], 200, PLANTED_DEVICE="cuda:0")["result"] == "pass"
    done = memwatch("check", checkpoint(), "--attention-backend=triton", "--format=json", cwd=tmp_path)
    assert json.loads(done.stdout)["verdict"] == "pass", done.stdout
