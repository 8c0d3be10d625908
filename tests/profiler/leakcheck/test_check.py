"""The check's decisions, on made-up processes."""

import heapq
import os
from contextlib import closing
from dataclasses import replace

import pytest

from memwatch.agent.channel import Channel
from memwatch.leakcheck import machine
from memwatch.leakcheck.processes import WatchedProcess, other_process
from memwatch.leakcheck.server_check import run_check
from memwatch.leakcheck.verdict import Verdict, verdict_of
from memwatch.probes.identity import start_ticks
from memwatch.probes.levels import HEAP, MAPPINGS
from memwatch.recording.records import Finding
from memwatch.units import KIB, MIB
from tests.support.simulation import SimulatedServer


@pytest.mark.parametrize(("seconds", "at_once"), [(0.64, 40), (0.64, 10_000), (1.6, 10_000)])
@pytest.mark.parametrize(("leaked", "result"), [(0, "pass"), (8 * KIB, "leak")])
def test_work_that_outlives_a_hang_up_is_not_a_leak_and_hides_none(seconds, at_once, leaked, result):
    """Each request holds 16 KiB until its work is done, in a pool of threads or in a task of its own."""
    free_at, done_at = [0.0] * at_once, []

    def start_work(server, kind):
        done_at.append(max(free_at[0], server.clock.now) + seconds)
        heapq.heapreplace(free_at, done_at[-1])

    def levels(server):
        unfinished = sum(at > server.clock.now for at in done_at)
        return {HEAP: 16 * KIB * unfinished + leaked * server.sent, MAPPINGS: 0}

    server = SimulatedServer(levels, start_work)
    check = server.new_check(horizon=300)
    check.run(server.kinds("hang-up: waiting", "hang-up: streaming"))
    verdict = verdict_of(check)
    assert (verdict.result, verdict.doubts) == (result, [])


def test_another_program_that_fills_dev_shm_does_not_spoil_a_pass(tmp_path, monkeypatch):
    """It writes at a steady rate, whether or not requests are being sent."""
    monkeypatch.setattr(machine, "SHARED_MEMORY", tmp_path)
    (tmp_path / "segment").touch()
    server = SimulatedServer(lambda server: {})
    server.clock.listeners.append(
        lambda: os.truncate(tmp_path / "segment", int(server.clock.now * 1600 * KIB))
    )
    check = server.new_check(machine.machine(), horizon=100)
    check.run(server.kinds("chat"))
    verdict = verdict_of(check)
    assert (verdict.result, "another program" in " ".join(verdict.not_covered)) == ("pass", True)


def verdict_on(server, *kinds, **options):
    check = server.new_check(horizon=200, **options)
    check.run(server.kinds(*kinds))
    return verdict_of(check)


def test_a_pass_states_the_smallest_leak_that_it_would_have_seen():
    verdict = verdict_on(SimulatedServer(lambda server: {}), "chat")
    assert f"No leak. A steady one of {verdict.smallest_leak_bytes} B a request" in verdict.sentence
    assert 512 <= verdict.smallest_leak_bytes < KIB


def test_a_process_that_starts_during_the_check_is_watched():
    server = SimulatedServer(lambda server: {})
    late = SimulatedServer(lambda _: {HEAP: 8 * KIB * server.sent})
    unseen = [[late.process]]
    (finding,) = verdict_on(server, "chat", new_processes=lambda: unseen.pop() if unseen else []).findings
    assert (finding.kind, finding.bytes_per_request) == ("leak", pytest.approx(8 * KIB, rel=0.05))


def test_a_process_that_may_end_and_does_is_listed_as_not_covered():
    server = SimulatedServer(lambda server: {})

    def ask(command, **_):
        if server.sent > 20:
            raise ConnectionRefusedError
        return server.answer(command)

    info = replace(server.process.info, start_ticks=-1)  # No live process has this identity.
    helper = WatchedProcess.with_agent(info, ask, may_end=True)
    check = server.new_check(helper)
    check.run(server.kinds("chat"))
    verdict = verdict_of(check)
    assert (verdict.result, verdict.not_covered) == ("pass", [f"{helper.name}, once it had ended"])
    assert helper.census() is None


def test_a_cache_that_filled_under_one_kind_is_not_counted_in_a_leak_under_the_next():
    def levels(server):
        return {HEAP: 64 * KIB * min(server.sent_of["fills"], 250) + 8 * KIB * server.sent_of["leaks"]}

    (finding,) = verdict_on(SimulatedServer(levels), "fills", "leaks").findings
    assert finding.details["per_request_by_kind"] == {"leaks": pytest.approx(8 * KIB, rel=0.05)}


def test_a_kind_that_grows_only_during_screening_is_not_a_trigger_of_a_known_leak():
    def levels(server):
        leaked = 8 * KIB * (server.sent_of["chat"] + server.sent_of["image"])
        return {HEAP: leaked + 64 * KIB * min(server.sent_of["fills"], 112)}

    (finding,) = verdict_on(SimulatedServer(levels), "chat", "image", "fills").findings
    assert (finding.trigger, list(finding.details["per_request_by_kind"])) == ("chat", ["chat", "image"])


def test_memory_that_is_being_freed_does_not_hide_a_leak():
    def levels(server):
        return {HEAP: 64 * KIB * max(0, 300 - server.sent) + 4 * KIB * server.sent}

    (finding,) = verdict_on(SimulatedServer(levels), "chat").findings
    assert (finding.kind, finding.bytes_per_request) == ("leak", pytest.approx(4 * KIB, rel=0.1))


def test_no_more_kinds_are_sent_once_a_leak_has_used_up_the_allowance():
    verdict = verdict_on(SimulatedServer(lambda server: {HEAP: 200 * MIB * server.sent}), "chat", "image")
    assert (verdict.result, verdict.not_covered) == ("leak", ["image: leaks had left no room for it"])


def test_the_time_limit_ends_a_wait_for_timers():
    server = SimulatedServer(lambda server: {HEAP: 8 * KIB * server.sent})
    check = server.new_check(settle_seconds=100_000)
    reason = run_check(check, lambda: server.kinds("chat"), server.deadline, None)
    assert "a wait for timers" in str(reason)


@pytest.mark.parametrize(("broken", "expected"), [("vitals", "not of the server"), ("census", "no census")])
def test_a_failure_of_an_agent_s_command_is_not_blamed_on_the_server(broken, expected):
    """The agent is a real channel in this process, which stays alive."""
    server = SimulatedServer(lambda server: {HEAP: 8 * KIB * server.sent})
    commands = {x: lambda x=x, **_: server.answer(x) for x in ("vitals", "census", "trace", "forget")}
    with closing(Channel(commands | {broken: lambda **_: 1 / 0})) as channel:
        pid = os.getpid()
        info = replace(server.process.info, pid=pid, start_ticks=start_ticks(pid), agent=channel.address)
        server.process = other_process(info, server.deadline)
        check = server.new_check(horizon=64)
        reason = run_check(check, lambda: server.kinds("completion"), server.deadline, None)
    verdict = verdict_of(check, doubts=[reason] if reason else [])
    assert (expected in str(verdict), "The server failed" in str(verdict)) == (True, False)
    assert verdict.result != "pass"


@pytest.mark.parametrize(
    ("kind", "sentence"), [("wrong_device", "1 found: wrong_device."), ("leak", "1 found. A leak is growth")]
)
def test_the_verdict_defines_a_leak_only_if_it_found_one(kind, sentence):
    assert Verdict("leak", 100, [Finding(kind, 1, 0, "", "")], {}, {}, []).sentence.startswith(sentence)
