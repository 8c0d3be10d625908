"""Programs that invite a wrong verdict: other mallocs, timers, a starved collector, and shared memory."""

import ctypes.util
import os
from pathlib import Path

import pytest

import memwatch
from memwatch.leakcheck.launcher import precise_environment
from tests.leaks import planted
from tests.support.planting import assert_named, check_in_one_process

LEAK_INTO_FREED_MEMORY = planted.much_freed_at_start, planted.entry_of_4_kib


def under(malloc):
    """Returns the options of `check_in_one_process` for that malloc, set up as `memwatch check` does."""
    options = {name: precise_environment()[name] for name in ("GLIBC_TUNABLES", "MALLOC_CONF")}
    if malloc == "the system's Python":
        if not os.path.exists("/usr/bin/python3"):
            pytest.skip("the system has no Python")
        return options | {
            "interpreter": "/usr/bin/python3",
            "PYTHONPATH": str(Path(memwatch.__file__).parents[1]),
        }
    if (library := ctypes.util.find_library(malloc)) is None:
        assert not os.environ.get("CI"), f"{malloc} is not installed"
        pytest.skip(f"{malloc} is not installed")
    return options | {"LD_PRELOAD": library}


@pytest.mark.parametrize("malloc", ["the system's Python", "tcmalloc_minimal", "jemalloc"])
def test_a_leak_into_freed_memory_is_found_and_its_absence_passes_under_each_malloc(malloc):
    verdict = check_in_one_process([LEAK_INTO_FREED_MEMORY], 64, **under(malloc))
    assert (verdict["result"], [x["held_by"] for x in verdict["findings"]]) == ("leak", ["planted.OPEN[*]"])
    verdict = check_in_one_process([planted.much_freed_at_start], 64, **under(malloc))
    assert (verdict["result"], max(verdict["smallest_leaks"].values()) <= 2048) == ("pass", True)
    assert [line for line in verdict["not_covered"] if "malloc" in line] == []


def test_a_probe_that_misses_the_planted_allocation_gives_no_pass_and_no_figure():
    verdict = check_in_one_process([LEAK_INTO_FREED_MEMORY], 64, **under("mimalloc"))
    assert (verdict["result"] != "pass", verdict["smallest_leaks"]) == (True, {})
    assert "planted small native blocks" in verdict["doubts"][0]


def test_what_timers_give_back_is_not_a_leak_and_hides_none():
    assert check_in_one_process([planted.entry_that_expires], 100, settle=2)["result"] == "pass"
    findings = check_in_one_process([planted.leak_beside_entries_that_expire], 64, settle=2)["findings"]
    (finding,) = (x for x in findings if x["held_by"] != "planted.PIXELS[*][*]" or x["kind"] == "leak")
    assert_named(finding, planted.closure)


def test_a_leak_is_not_cancelled_by_a_cache_whose_addresses_it_reuses():
    findings = check_in_one_process([planted.small_leak_at_the_addresses_of_expired_entries], 400)["findings"]
    assert [(x["held_by"], x["bytes_per_request"]) for x in findings if x["kind"] == "leak"] == [
        ("planted.LATE[*]", pytest.approx(2 << 10, rel=0.2))
    ]


def test_a_leak_that_strikes_one_request_in_a_hundred_is_found_over_all_kinds():
    (finding,) = check_in_one_process([planted.rare_leak] * 10, 1000)["findings"]
    assert (finding["kind"], finding["bytes_per_request"]) == ("leak", pytest.approx(10 << 10, rel=0.25))


def test_a_timer_that_outlasts_the_usual_wait_is_waited_for():
    assert check_in_one_process([planted.entry_with_its_own_timer], 100)["result"] == "pass"


@pytest.mark.parametrize("thresholds", ["100000000", "700,10,100000000"])
def test_garbage_that_a_starved_collector_would_keep_is_a_leak(thresholds):
    (finding,) = check_in_one_process([planted.cycle_that_grows_old], 100, PLANTED_THRESHOLDS=thresholds)[
        "findings"
    ]
    assert (finding["kind"], finding["held_by"]) == ("leak", "<cycle: planted.Request>.pixels")
    assert "out of reach" in finding["details"]["reasons"][0]


@pytest.mark.parametrize(
    ("pattern", "thresholds"),
    [
        (planted.cycle_that_grows_old, "700,10,10"),
        (planted.collectable_cycle, "20000,20,20"),
        (planted.nothing, "100000000"),
        (planted.nothing, "0"),
    ],
)
def test_a_collector_that_keeps_up_or_has_nothing_to_do_passes(pattern, thresholds):
    assert check_in_one_process([pattern], 100, PLANTED_THRESHOLDS=thresholds)["result"] == "pass"


def test_bounded_caches_of_views_pass():
    caches = planted.views_in_a_cache_that_fills, planted.views_in_a_declared_deque
    verdict = check_in_one_process([(planted.torch_imported_and_frozen, *caches)], 1000)
    assert (verdict["result"], {x["kind"] for x in verdict["findings"]}) == ("pass", {"bounded_growth"})


def test_a_prefix_cache_is_known_by_its_class_and_not_by_a_name():
    faults = [planted.list_named_like_a_prefix_cache, planted.list_stuck_on_a_prefix_cache]
    verdict = check_in_one_process([*faults, planted.engine_s_prefix_cache], 100)
    assert {x["trigger"]: x["kind"] for x in verdict["findings"]} == {
        **{fault.__name__: "leak" for fault in faults},
        "engine_s_prefix_cache": "bounded_growth",
    }


def test_shared_memory_that_is_closed_and_never_unlinked_has_its_line():
    verdict = check_in_one_process([planted.shared_memory_never_unlinked], 64)
    (finding,) = (x for x in verdict["findings"] if x["details"].get("resource") == "files in /dev/shm")
    assert (verdict["result"], finding["site"]) == (
        "leak",
        planted.site(planted.shared_memory_never_unlinked),
    )


def test_files_that_native_code_leaves_in_dev_shm_make_the_check_undecided():
    verdict = check_in_one_process([planted.segment_made_in_c], 64)
    assert (verdict["result"], "no watched process" in verdict["doubts"][0]) == ("undecided", True)
