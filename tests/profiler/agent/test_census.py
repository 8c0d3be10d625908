"""The census and the tracer measure a program without changing what it keeps or does."""

import json

import pytest

from tests.support.programs import python

PRELUDE = """
    import gc, json, sys, time, tracemalloc, weakref, memwatch
    from memwatch.recording.runs import open_run
    class Thing: pass
"""


def run(source, *arguments, **options):
    return json.loads(python(PRELUDE + source, *arguments, **options).stdout)


def test_it_sees_what_is_frozen_and_keeps_nothing_alive_even_with_the_collector_off():
    source = """
    gc.disable()
    inspector, held = memwatch.Recorder(None).inspector, [Thing()]
    gc.freeze()
    inspector.census()
    held[0].data, held[0].later = bytes(1 << 20), Thing()
    grown, alive = inspector.census()["grown"], weakref.ref(held[0].later)
    del held[0]
    print(json.dumps([grown[0]["path"], alive() is None]))
    """
    assert run(source) == ["__main__.held[*].data", True]


# With malloc, Python does not count its blocks, so the census cannot estimate its size beforehand.
@pytest.mark.parametrize("allocator", ["pymalloc", "malloc"])
def test_a_census_stays_within_the_budget_or_is_refused(allocator):
    source = """
    from memwatch.errors import NoRoomError
    held, recorder, outcomes = [bytes(40) for _ in range(300_000)], memwatch.Recorder(None), []
    for room in (20 << 20, 160 << 20):
        budget = recorder.ledger("cpu").total_bytes + room
        recorder.plan("cpu", memwatch.Plan(budget, "the test", {}))
        try:
            taken = bool(recorder.inspector.census(largest=True)["largest"])
        except NoRoomError:
            taken = False
        outcomes.append([taken, recorder.ledger("cpu").peak_bytes <= budget])
    print(json.dumps(outcomes))
    """
    assert run(source, env={"PYTHONMALLOC": allocator}) == [[False, True], [True, True]]


def test_the_profiler_s_own_memory_is_not_growth(tmp_path):
    source = """
    recorder = memwatch.record(sys.argv[1])
    recorder.inspector.census()
    for number in range(3000):
        with recorder.phase("step", rows=number):
            pass
    print(json.dumps(sum(holder["size"] for holder in recorder.inspector.census()["grown"])))
    """
    assert run(source, tmp_path) < 16 << 10


def test_a_sample_of_allocations_names_the_line_that_keeps_growing_and_not_one_that_frees(tmp_path):
    source = """
    import torch
    from memwatch.agent import allocations, recorder as module
    module.SAMPLE_SECONDS = allocations.LISTING_SECONDS = allocations.LISTING_SHARE = 0.1
    recorder, kept = memwatch.record(sys.argv[1]), []
    recorder.trace()
    while not any(line.rises > 2 for line in recorder._sampler.info.allocations):
        kept.append(torch.empty(256)); line = sys._getframe().f_lineno
        passing = [torch.empty(256) for _ in range(200)]
    recorder.close()
    lines = open_run(recorder.run_dir).processes[0].info.allocations
    top = max(lines, key=lambda x: x.grown * (x.rises > 2))
    named, is_a_sample = top.stack[0] == f"<string>:{line}", top.size < len(kept) * 512
    print(json.dumps([named, is_a_sample, tracemalloc.is_tracing()]))
    """
    assert run(source, tmp_path) == [True, True, False]


def test_sampling_survives_debug_allocators_and_a_program_that_stops_tracemalloc():
    source = """
    recorder = memwatch.Recorder(None)
    recorder.trace()
    for stop in (False, True):
        stop and tracemalloc.stop()
        until = time.monotonic() + 0.5
        while time.monotonic() < until:
            made = [str(number) for number in range(1000)]
    recorder.close()
    print(len(made))
    """
    assert run(source) == run(source, flags=["-X", "dev"]) == 1000


def test_a_view_of_a_buffer_is_given_as_the_reason_why_the_buffer_is_kept():
    source = """
    inspector, held = memwatch.Recorder(None).inspector, []
    inspector.census()
    held.append(memoryview(bytes(1 << 20))[:8])
    print(json.dumps(inspector.census()["grown"][0]["reasons"]))
    """
    assert "a view pins the whole buffer" in " ".join(run(source))
