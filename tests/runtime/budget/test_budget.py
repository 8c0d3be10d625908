"""The ceiling, its division, and the admission of steps under it."""

import re

import msgspec
import pytest
import torch

from memwatch import MemwatchError
from memwatch.probes.machine import Amount
from memwatch.units import GIB, MIB, parse_bytes
from memwatch_models.families import read_config
from memwatch_models.sharding import shard_of
from memwatch_runtime.budget.layout import MemoryNeeds, divide
from memwatch_runtime.budget.limit import Budget, choose_budget
from memwatch_runtime.budget.shapes import Shapes
from memwatch_runtime.devices import cpu
from memwatch_runtime.frontend.backlog import Backlog
from memwatch_runtime.ipc.messages import OutOfMemory, Prompt, SamplingParams, Submit
from memwatch_runtime.settings import EngineSettings
from tests.support.checkpoints import reference_greedy
from tests.support.engines import engine_for, generate, ids, random_prompts

CAPACITY, FREE = Amount(80 * GIB, "the card"), Amount(50 * GIB, "what is free")
NEEDS = MemoryNeeds({"baseline": 300 * MIB, "weights": GIB, "activations": 100 * MIB})


@pytest.mark.parametrize(
    ("settings", "sharers", "size", "source"),
    [
        ({}, 1, 46 * GIB, "90% of what is free"),
        ({}, 3, 16 * GIB, "divided among 3 ranks"),
        ({"memory_budget": 2 * GIB}, 2, 2 * GIB, "--memory-budget"),
        ({"mem_fraction_static": 0.5}, 1, 40 * GIB, "0.5 of the card"),
        ({"mem_fraction_static": 0.5}, 2, 20 * GIB, "divided among 2 ranks"),
    ],
)
def test_the_ceiling_and_where_it_came_from(settings, sharers, size, source):
    ceiling = choose_budget(EngineSettings(**settings), CAPACITY, FREE, GIB, sharers)
    assert (ceiling.size, source in ceiling.source) == (size, True)


@pytest.mark.parametrize(
    ("budget", "sharers", "named"), [(60, 1, "what is free"), (45, 2, "the card"), (30, 2, "what is free")]
)
def test_a_budget_that_the_device_cannot_back_is_refused(budget, sharers, named):
    with pytest.raises(MemwatchError, match=f"more than {named}"):
        choose_budget(EngineSettings(memory_budget=budget * GIB), CAPACITY, FREE, GIB, sharers)


@pytest.fixture
def division(checkpoint):
    """Of a model whose page is 1 MiB."""

    config = msgspec.structs.replace(read_config(checkpoint()), windows=(None,) * 128, context_length=65536)

    def divided(size, chosen=True, agree=int, **settings):
        settings = EngineSettings(**{"context_length": 4096} | settings)
        shapes = Shapes(config, settings, shard_of(config), cpu.DEFAULTS, cpu.dtypes("auto", "bfloat16"))
        return divide(Budget(size, "a flag", chosen, 80 * GIB), NEEDS, shapes, agree)

    return divided


def test_kv_gets_the_rest_of_a_chosen_budget_and_the_ranks_agree(division):
    assert 4 * GIB - MIB * 1.01 < sum(division(4 * GIB).plan.items.values()) <= 4 * GIB
    assert division(4 * GIB, agree=lambda offer: 300).plan.items["kv"] == 301 * MIB


@pytest.mark.parametrize(
    ("size", "settings", "pages"),
    [
        (64 * GIB, {}, 1024),  # The CPU's 1 GiB.
        (64 * GIB, {"context_length": None}, 4096),  # More, for one whole context.
        (2 * GIB + 478 * MIB, {}, 521),  # Never over half of the 1,047 MiB that are left.
        (64 * GIB, {"context_length": 256, "max_running_requests": 2}, 32),  # No more than could be in use.
        (64 * GIB, {"max_total_tokens": 17}, 2),
    ],
)
def test_the_default_pool(division, size, settings, pages):
    assert division(size, chosen=False, **settings).pages == pages


@pytest.mark.parametrize("settings", [{}, {"max_total_tokens": 32768}, {"context_length": None}])
def test_a_budget_that_is_too_small_says_what_needs_how_much_and_what_would_fit(division, settings):
    with pytest.raises(
        MemwatchError, match=r"(?s)weights +1\.00 GiB.*activations.*--chunked-prefill-size"
    ) as error:
        division(1490 * MIB, **settings)
    advised = parse_bytes(re.search(r"--memory-budget (\w+)", str(error.value))[1])
    assert division(advised, **settings).pages >= 256


def test_a_leader_is_given_only_so_many_tokens_at_once_in_order():
    backlog = Backlog(pool_tokens=0)
    for request_id in range(5):
        backlog.add(Submit(request_id, Prompt([0] * 100_000), SamplingParams(1)))
    assert [submit.request_id for submit in backlog.due()] == [0, 1]
    backlog.remove(2)
    assert (list(backlog.due()), backlog.waiting_tokens) == ([], 200_000)
    backlog.remove(0)
    assert [submit.request_id for submit in backlog.due()] == [3]


def test_a_step_is_not_begun_once_something_unplanned_has_taken_its_room(checkpoint):
    folder, devices, (prompt,) = checkpoint(), [], random_prompts(200)
    with engine_for(folder, devices.append) as (engine, recorder):
        (device,) = devices
        device.limit(device.held_bytes() + 100 * MIB)
        leaked = torch.ones(120 * MIB, dtype=torch.uint8)
        engine.handle(Submit(7, Prompt(prompt), SamplingParams(3)))
        while engine.step():
            engine.scheduler.pool.audit()
        assert engine.sent == [OutOfMemory(7, "prefill")]
        assert recorder.ledger("cpu").owners["kv/free"] < 64 << 10
        del leaked
        assert ids(generate(engine, [prompt], 3)[0]) == reference_greedy(folder, prompt, 3)


def test_the_spare_buffer_covers_a_prompt_that_fills_a_pool_of_part_of_a_page_more(checkpoint):
    config, settings = read_config(checkpoint()), EngineSettings(max_total_tokens=100, max_running_requests=2)
    shapes = Shapes(config, settings, shard_of(config, 0, 2), cpu.DEFAULTS, cpu.dtypes("auto", "bfloat16"))
    assert shapes.spare_bytes == 112 * config.hidden_size * 4
