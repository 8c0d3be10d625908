"""The host's ledger, mostly of the test's own process."""

import gc
import mmap
import weakref

import pytest
import torch

from memwatch import Recorder, record
from memwatch.probes.heap import HeapProbe
from memwatch.probes.tensors import is_tensor
from memwatch.recording.runs import open_run
from memwatch.units import MIB
from tests.support.programs import python


def mib(size, slack=3):
    return pytest.approx(size * MIB, abs=slack * MIB)


def tensor(size):
    return torch.ones(size * MIB, dtype=torch.uint8)


def earlier_tensors():
    """Returns a source of the tensors that earlier tests have left, so that they can be given an owner."""
    references = [weakref.ref(each) for each in filter(is_tensor, gc.get_objects())]
    return lambda: [reference() for reference in references]


@pytest.fixture
def recorder():
    gc.collect()
    with Recorder(None) as recorder:
        recorder.own("other-tests", earlier_tensors())
        yield recorder


def host(recorder):
    return recorder.ledgers()[0]


def test_a_tensor_is_unattributed_until_it_is_claimed_and_is_not_kept_alive(recorder):
    held = tensor(96)
    assert host(recorder).unattributed_bytes == mib(96)
    recorder.own("cache", held)
    assert (host(recorder).owners["cache"], host(recorder).unattributed_bytes) == (96 * MIB, mib(0))
    with torch.inference_mode():
        view = held.detach()[:1]
    del held
    assert host(recorder).owners["cache"] == 96 * MIB
    del view
    assert ("cache" in host(recorder).owners, host(recorder).unattributed_bytes) == (False, mib(0))


@pytest.mark.parametrize(("releases", "marked"), [(0, []), (1, []), (8, ["total_bytes"])])
def test_memory_given_back_during_a_reading_is_read_again_or_marked(recorder, monkeypatch, releases, marked):
    pages = mmap.mmap(-1, 128 * MIB, flags=mmap.MAP_PRIVATE)
    recorder.own("weights", weights := torch.frombuffer(pages, dtype=torch.uint8).fill_(1))
    read, parts = HeapProbe.resident_free_bytes, list(range(0, len(weights), 16 * MIB))[:releases]

    def after_the_owners_and_before_the_total(probe):
        if parts:
            pages.madvise(mmap.MADV_DONTNEED, parts.pop(), 16 * MIB)
        return read(probe)

    monkeypatch.setattr(HeapProbe, "resident_free_bytes", after_the_owners_and_before_the_total)
    ledger = host(recorder)
    assert list(ledger.estimated) == marked
    if not marked:
        assert (ledger.owners["weights"], ledger.unattributed_bytes) == ((128 - 16 * releases) * MIB, mib(0))


def test_tensors_from_before_the_recording_are_not_taken_for_baseline():
    gc.collect()
    with Recorder(None) as plain:
        baseline = host(plain).owners["baseline/interpreter"]
    _model = torch.nn.Linear(4096, 4096)
    with Recorder(None) as recorder:
        before = host(recorder)
        recorder.own("weights", _model)
        assert before.owners["baseline/interpreter"] == mib(baseline / MIB)
        assert before.unattributed_bytes - host(recorder).unattributed_bytes == mib(64)


def test_storages_are_counted_once_and_double_claims_are_reported(recorder):
    whole = tensor(40)
    recorder.own("first", lambda: {"views": [whole[:10], whole[10:20]]})
    assert (host(recorder).owners["first"], host(recorder).claimed_twice) == (40 * MIB, {})
    recorder.own("second", lambda: whole[:1])
    ledger = host(recorder)
    assert (ledger.owners["first"], ledger.claimed_twice) == (40 * MIB, {"first + second": 40 * MIB})
    assert "second" not in ledger.owners


def test_a_pool_counts_only_its_resident_rows(recorder):
    pool = torch.frombuffer(mmap.mmap(-1, 64 * MIB, flags=mmap.MAP_PRIVATE), dtype=torch.uint8).view(4, -1)
    rows = bytearray([0, 1, 1, 0])
    recorder.own_pool(pool, ["kv/free", "kv/active"], rows.copy)
    pool[:3] = 1
    assert (host(recorder).owners["kv/free"], host(recorder).owners["kv/active"]) == (mib(16, 2), 32 * MIB)
    rows[1] = 0
    assert (host(recorder).owners["kv/free"], host(recorder).owners["kv/active"]) == (mib(32, 2), 16 * MIB)


def test_reading_the_ledger_touches_nothing():
    untouched = torch.frombuffer(mmap.mmap(-1, 256 * MIB, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    with Recorder(None) as recorder:  # This searches the mappings for thread heaps.
        recorder.own("pool", untouched)
        assert host(recorder).owners["pool"] == 0


def test_weights_in_a_mapped_file_are_not_counted_again_as_libraries(recorder, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(64 * MIB))
    mapped = torch.from_file(str(tmp_path / "weights"), size=64 * MIB, dtype=torch.uint8)
    recorder.own("weights", mapped)
    assert host(recorder).owners["weights"] == 0  # In the page cache, but not in this process.
    mapped[: 32 * MIB].max()
    assert (host(recorder).owners["weights"], host(recorder).unattributed_bytes) == (mib(32), mib(0))


def test_shared_memory_is_not_taken_for_libraries(recorder):
    shared = tensor(40).share_memory_()
    libraries = host(recorder).owners["baseline/libraries"]
    assert host(recorder).unattributed_bytes == mib(40)
    recorder.own("batch", shared)
    assert (host(recorder).owners["baseline/libraries"], host(recorder).unattributed_bytes) == (
        mib(libraries / MIB),
        mib(0),
    )


def test_a_start_up_cost_is_measured_once(recorder):
    with recorder.startup("load", "baseline/table"):
        _table, weights = b"x" * (40 * MIB), tensor(36)
        recorder.own("weights", weights)
        assert host(recorder).owners["baseline/table"] == mib(40)
    _later = tensor(48)
    assert (host(recorder).owners["baseline/table"], host(recorder).unattributed_bytes) == (mib(40), mib(48))


@pytest.mark.parametrize("in_thread", [False, True])
def test_freed_heap_counts_only_while_it_is_resident(in_thread):
    source = """
        import ctypes, sys, threading, memwatch
        libc = ctypes.CDLL(None)
        recorder, blocks = memwatch.Recorder(None), []
        def show():
            ledger = recorder.ledgers()[0]
            print(ledger.owners["allocator/free"] / 2**20, ledger.unattributed_bytes / 2**20)
        thread = threading.Thread(target=lambda: blocks.extend(b"x" * n for n in [2**16] * 1600))
        thread.start() or thread.join() if sys.argv[1] == "True" else thread.run()
        show()
        blocks = blocks[49::50]
        show()
        libc.malloc_trim(0)
        show()
    """
    readings = [[float(x) for x in line.split()] for line in python(source, in_thread).stdout.splitlines()]
    assert readings == [pytest.approx(expected, abs=4) for expected in ([0, 100], [98, 2], [0, 2])]


def test_a_failing_source_is_unknown_and_not_zero(recorder):
    recorder.own("cache", lambda: {}["a prompt"])
    assert host(recorder).unknown == {"cache": "its source raised KeyError"}
    assert "cache" not in host(recorder).owners


def test_a_heap_that_cannot_be_read_is_unknown(monkeypatch):
    monkeypatch.setattr("memwatch.probes.heap.glibc", object)
    with Recorder(None) as recorder:
        assert "glibc" in host(recorder).unknown["allocator/free"]
        assert "allocator/free" not in host(recorder).owners


def test_owners_are_leaves_and_containers_are_not_held(recorder):
    recorder.own("kv/active", list)
    for name in ("kv", "kv/active/x", "unattributed", "allocator/free", "", "a b"):
        with pytest.raises(ValueError, match="owner"):
            recorder.own(name, list)
    with pytest.raises(TypeError, match="lambda"):
        recorder.own("cache", [])


def test_a_phase_s_peak_is_kept_with_its_owner_though_no_sample_saw_it(tmp_path):
    source = """
        import sys, memwatch
        with memwatch.record(sys.argv[1]) as recorder, recorder.phase("outer"):
            for size in (40, 200, 36):
                with recorder.phase("forward", "activations", size=size):
                    b"x" * (size << 20)
    """
    python(source, tmp_path)
    (process,) = open_run(tmp_path).processes
    outer, forward = process.phase_totals("cpu")
    peak, end = process.peak("cpu").ledger, process.last("cpu").ledger
    assert (forward.count, forward.shape, forward.rise_bytes) == (3, {"size": 200}, mib(200))
    assert [phase.rise_bytes for phase in process.phases[1:]] == [mib(40), mib(200), mib(36)]
    assert outer.peak_bytes == forward.peak_bytes == mib(end.peak_bytes / MIB)
    assert (peak.owners["activations"], peak.unattributed_bytes) == (mib(200), mib(0))
    assert "activations" not in end.owners


def test_repeats_share_a_record_but_lose_neither_a_peak_nor_a_leak(tmp_path):
    source = """
        import sys, memwatch
        with memwatch.record(sys.argv[1]) as recorder:
            for size in (0, 0, 200, 0, 0, 60):
                with recorder.repeating_phase("step", "activations", rows=1):
                    kept = b"x" * (size << 20)
                    kept = kept if size == 60 else None
            print(recorder.ledger("cpu").unattributed_bytes)
    """
    leaked = int(python(source, tmp_path).stdout)
    (process,) = open_run(tmp_path).processes
    (steps,) = process.phase_totals("cpu")
    assert (steps.count, steps.rise_bytes, leaked, len(process.phases) < 6) == (6, mib(200), mib(60), True)


def test_a_phase_owns_its_temporaries_only_while_it_runs(tmp_path):
    gc.collect()
    with record(tmp_path) as recorder:
        before = host(recorder).unattributed_bytes
        with recorder.phase("forward", "activations"):
            _kept = tensor(64)
            assert host(recorder).owners["activations"] == mib(64)
        assert host(recorder).unattributed_bytes - before == mib(64)


def test_a_counted_owner_has_what_its_function_returns_and_is_unknown_if_that_raises():
    with Recorder(None) as recorder:
        recorder.own_counted("queue", lambda: 7)
        recorder.own_counted("broken", lambda: 1 // 0)
        ledger = recorder.ledger("cpu")
    assert (ledger.owners["queue"], "broken" in ledger.owners) == (7, False)
    assert "ZeroDivisionError" in ledger.unknown["broken"]


@pytest.mark.parametrize("size", [-5, "12", None, 1 << 50])
def test_a_counted_owner_of_an_impossible_size_is_unknown(size):
    with Recorder(None) as recorder:
        recorder.own_counted("queue", lambda: size)
        assert "an integer from 0" in recorder.ledger("cpu").unknown["queue"]
        with pytest.raises(TypeError, match="must be a function"):
            recorder.own_counted("other", size)
