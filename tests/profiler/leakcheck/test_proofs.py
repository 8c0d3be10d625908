"""A check proves itself: a pass needs a control, a leak needs confirming, and every wait ends."""

import ctypes.util
import json
import os
import subprocess
import sys
import time

import pytest

from tests.leaks import planted
from tests.profiler.leakcheck.test_external_server import QUICK, check, paths
from tests.support.other_servers import command, free_port, running
from tests.support.planting import FOLDER, assert_named, environment, hunt
from tests.support.programs import memwatch, plant


def on_fastapi(folder, server, *options):
    start = sys.executable, FOLDER / "fastapi_server.py", (port := free_port()), *server
    return check(folder, f"127.0.0.1:{port}", *options, "--", *start)


def on_other(folder, faults, *options, python=sys.executable, before=(), **variables):
    start = *before, *command(port := free_port(), *faults, python=python)
    with environment(**variables) as env:
        return check(folder, f"127.0.0.1:{port}", *QUICK, *options, "--", *start, env=env)


def preloading(name):
    if (library := ctypes.util.find_library(name)) is None:
        assert not os.environ.get("CI"), f"{name} is not installed"
        pytest.skip(f"{name} is not installed")
    return "env", f"LD_PRELOAD={library}"


@pytest.mark.parametrize("malloc", ["the system's Python", "tcmalloc_minimal", "jemalloc"])
def test_a_leak_into_freed_memory_is_found_and_its_absence_passes_under_each_malloc(tmp_path, malloc):
    if malloc != "the system's Python":
        how = {"before": preloading(malloc)}
    elif os.path.exists("/usr/bin/python3"):
        how = {"python": "/usr/bin/python3"}
    else:
        pytest.skip("the system has no Python")
    faults = [("front", "any", planted.much_freed_at_start), ("front", "chat", planted.entry_of_4_kib)]
    status, verdict = on_other(tmp_path, faults, "--only=chat", **how)
    assert (status, [x["held_by"] for x in verdict["findings"]]) == (1, ["planted.OPEN[*]"])
    status, verdict = on_other(tmp_path, faults, "--only=stream: chat", **how)
    assert (status, verdict["smallest_leak_bytes"] <= 2048) == (0, True)
    assert [line for line in verdict["not_covered"] if "malloc" in line] == []


def test_a_probe_that_misses_the_planted_allocation_gives_no_pass_and_no_figure(tmp_path):
    faults = [("front", "any", planted.much_freed_at_start), ("front", "chat", planted.entry_of_4_kib)]
    status, verdict = on_other(tmp_path, faults, "--only=chat", before=preloading("mimalloc"))
    assert (status != 0, verdict["smallest_leak_bytes"]) == (True, None)
    assert "planted small native blocks" in verdict["doubts"][0]


def test_from_outside_the_stated_sensitivity_covers_what_freed_memory_could_hide(tmp_path):
    faults = ("front", "any", planted.much_freed_at_start), ("front", "chat", planted.entry_of_4_kib)
    with running(tmp_path, *faults) as (url, server):
        check(tmp_path, url, f"--pid={server.pid}", *QUICK, "--only=stream")
        status, verdict = check(tmp_path, url, f"--pid={server.pid}", *QUICK, "--only=chat")
    assert status == 2 or verdict["smallest_leak_bytes"] > 20 * 2**20 / verdict["requests"]["chat"]


@pytest.mark.parametrize("server", [("def", 0.02), ("async", 0.02), ("async", 0.05)], ids=str)
def test_a_server_that_goes_on_generating_after_a_hang_up_passes(tmp_path, server):
    status, verdict = on_fastapi(tmp_path, server, "--only=hang-up", "--horizon=300")
    assert (status, verdict["doubts"]) == (0, [])


def test_a_series_for_each_unknown_path_is_a_leak(tmp_path):
    status, verdict = on_fastapi(tmp_path, ("async", 0, "labels"), *QUICK, "--only=chat,rejected")
    (finding,) = verdict["findings"]
    assert (status, finding["trigger"]) == (1, "rejected: unknown route")
    assert "LATENCY._metrics" in finding["held_by"]


def test_what_timers_give_back_is_no_leak_and_hides_none():
    assert hunt([planted.entry_that_expires], 100, PLANTED_SETTLE="2")["result"] == "pass"
    findings = hunt([planted.leak_beside_entries_that_expire], 64, PLANTED_SETTLE="2")["findings"]
    (finding,) = (x for x in findings if x["held_by"] != "planted.PIXELS[*][*]" or x["kind"] == "leak")
    assert_named(finding, planted.closure)


def test_a_leak_is_not_cancelled_by_a_cache_whose_addresses_it_reuses():
    findings = hunt([planted.small_leak_at_the_addresses_of_expired_entries], 400)["findings"]
    assert [(x["held_by"], x["bytes_per_request"]) for x in findings if x["kind"] == "leak"] == [
        ("planted.LATE[*]", pytest.approx(2 << 10, rel=0.2))
    ]


def test_a_leak_that_strikes_one_request_in_a_hundred_is_found_over_all_kinds():
    (finding,) = hunt([planted.rare_leak] * 10, 1000)["findings"]
    assert (finding["kind"], finding["bytes_per_request"]) == ("leak", pytest.approx(10 << 10, rel=0.25))


def test_a_timer_that_outlasts_the_usual_wait_is_waited_for():
    assert hunt([planted.entry_with_its_own_timer], 100)["result"] == "pass"


@pytest.mark.parametrize("thresholds", ["100000000", "700,10,100000000"])
def test_garbage_that_a_starved_collector_would_keep_is_a_leak(thresholds):
    (finding,) = hunt([planted.cycle_that_grows_old], 100, PLANTED_THRESHOLDS=thresholds)["findings"]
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
    assert hunt([pattern], 100, PLANTED_THRESHOLDS=thresholds)["result"] == "pass"


def test_bounded_caches_of_views_pass():
    verdict = hunt([planted.views_in_a_cache_that_fills, planted.views_in_a_declared_deque], 1000)
    assert (verdict["result"], {x["kind"] for x in verdict["findings"]}) == ("pass", {"bounded_growth"})


def test_a_prefix_cache_is_known_by_its_class_and_not_by_a_name():
    faults = [planted.list_named_like_a_prefix_cache, planted.list_stuck_on_a_prefix_cache]
    verdict = hunt([*faults, planted.engine_s_prefix_cache], 100)
    assert {x["trigger"]: x["kind"] for x in verdict["findings"]} == {
        **{fault.__name__: "leak" for fault in faults},
        "engine_s_prefix_cache": "bounded_growth",
    }


def test_shared_memory_that_is_closed_and_never_unlinked_has_its_process_and_line(tmp_path):
    status, verdict = on_other(tmp_path, [("1", "chat", planted.shared_memory_never_unlinked)], "--only=chat")
    (finding,) = (x for x in verdict["findings"] if x["details"].get("resource") == "files in /dev/shm")
    assert (status, finding["rank"], finding["site"]) == (
        1,
        1,
        planted.site(planted.shared_memory_never_unlinked),
    )


def test_another_program_that_fills_dev_shm_does_not_spoil_a_pass_and_native_code_does(tmp_path):
    source = "import planted, time\nfor _ in range(9000): planted.segment_never_unlinked(); time.sleep(0.005)"
    with (
        environment() as env,
        subprocess.Popen([sys.executable, "-c", source], env=os.environ | env) as other,
    ):
        try:
            status, verdict = on_other(tmp_path, [], "--only=chat")
        finally:
            other.kill()
    assert (status, "another program" in " ".join(verdict["not_covered"])) == (0, True)
    status, verdict = on_other(tmp_path, [("0", "chat", planted.segment_made_in_c)], "--only=chat")
    assert (status, "no watched process" in verdict["doubts"][0]) == (2, True)


@pytest.mark.parametrize("refused_at", [0, 150])
def test_a_request_that_the_user_asked_for_and_the_server_refuses_is_no_pass(tmp_path, refused_at):
    lines = [{"kind": kind, "messages": ["a"]} for kind in ["plain"] + ["mine"] * 200]
    lines[1 + refused_at]["temperature"] = -1
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, verdict = on_other(tmp_path, [], "--requests=own.jsonl")
    assert (status, "answered 400" in verdict["doubts"][0]) == (2, True)


def test_a_kind_that_only_names_and_the_server_refuses_is_no_pass(tmp_path):
    status, verdict = on_other(tmp_path, [], "--only=chat,completion")
    assert (status, "completion: /v1/completions answered 404" in verdict["doubts"][0]) == (2, True)


def test_only_flush_pauses_nothing(tmp_path):
    with running(tmp_path) as (url, server):
        assert check(tmp_path, url, f"--pid={server.pid}", *QUICK, "--disruptive", "--only=flush")[0] == 0
    assert not {"/sleep?level=1", "/release_memory_occupation"} & paths(tmp_path)


def test_a_server_that_never_starts_or_never_ends_a_reply_is_undecided_at_the_time_limit(tmp_path):
    hung = plant(tmp_path, "import time; time.sleep(600)", "frontend")
    done = memwatch("check", "model", "--time-limit=2", cwd=tmp_path, env=hung)
    assert (done.returncode, "before the server answered" in done.stdout) == (2, True)
    began = time.monotonic()
    status, verdict = on_other(tmp_path, [("front", "chat", planted.hang)], "--only=chat", "--time-limit=5")
    assert (status, "time limit" in verdict["doubts"][0], time.monotonic() - began < 120) == (2, True, True)


def test_forced_colour_does_not_hide_the_server_s_address(checkpoint, tmp_path):
    options = "--device=cpu", "--only=flush", "--time-limit=120"
    assert memwatch("check", checkpoint(), *options, cwd=tmp_path, env={"FORCE_COLOR": "1"}).returncode == 0


@pytest.mark.parametrize(("broken", "said"), [("vitals", "not of the server"), ("census", "no census")])
def test_a_failure_of_the_check_is_not_blamed_on_the_server(checkpoint, tmp_path, broken, said):
    fault = f"""
        from memwatch.agent.inspector import Inspector
        from starlette.requests import Request
        Inspector.{broken} = lambda *_, **__: 1 / 0
        stream, kept = Request.stream, []
        Request.stream = lambda self: kept.append(bytes(8192)) or stream(self)
    """
    options = "--device=cpu", "--only=completion", "--horizon=64", "--settle=0.2", "--format=json"
    done = memwatch("check", checkpoint(), *options, cwd=tmp_path, env=plant(tmp_path, fault, "frontend"))
    assert (said in done.stdout, "The server failed" in done.stdout, done.returncode > 0) == (
        True,
        False,
        True,
    )
