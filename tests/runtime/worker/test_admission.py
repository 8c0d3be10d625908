"""A step begins only if the budget has room for it."""

import gc

import torch

from memwatch.units import MIB
from memwatch_runtime.ipc.messages import OutOfMemory, Prompt, SamplingParams, Submit
from tests.support.checkpoints import reference_greedy
from tests.support.engines import engine_for, generate, ids, random_prompts


def test_a_step_is_not_begun_once_something_unplanned_has_taken_its_room(checkpoint):
    folder, devices, (prompt,) = checkpoint(), [], random_prompts(200)
    with engine_for(folder, devices.append) as (engine, recorder):
        (device,) = devices
        gc.collect()  # Garbage from earlier tests would otherwise make room whenever it was freed.
        device.empty_cache()
        device.set_budget(device.held_bytes() + 100 * MIB)
        leaked = torch.ones(120 * MIB, dtype=torch.uint8)
        engine.handle(Submit(7, Prompt(prompt), SamplingParams(3)))
        while engine.step():
            engine.scheduler.pool.audit()
        assert engine.sent == [OutOfMemory(7, "prefill")]
        assert recorder.ledger("cpu").owners["kv/free"] < 64 << 10
        del leaked
        assert ids(generate(engine, [prompt], 3)[0]) == reference_greedy(folder, prompt, 3)
