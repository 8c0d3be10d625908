"""`memwatch check --url`, on a server that is not ours."""

import json
import time

import pytest

from memwatch.probes.identity import start_ticks
from tests.leaks import planted
from tests.support.other_servers import command, free_port, running
from tests.support.planting import assert_named, environment
from tests.support.programs import memwatch

QUICK = "--horizon=100", "--rate=2000", "--settle=0.5"


def check(folder, url, *arguments, env=None):
    done = memwatch("check", f"--url={url}", "--format=json", *arguments, cwd=folder, env=env)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout) if done.stdout else done.stderr


def started(folder, faults, *options):
    with environment() as env:
        return check(
            folder, f"127.0.0.1:{(port := free_port())}/v1", *options, "--", *command(port, *faults), env=env
        )


def paths(folder):
    return {line.split()[1] for line in (folder / "log").read_text().splitlines()}


def test_each_kind_of_leak_is_named_in_its_process_with_its_trigger(tmp_path):
    faults = {
        ("1", "image", planted.tensor_on_a_finished_request): (1, "image"),
        ("front", "rejected", planted.entry_before_validation): (None, "rejected: bad option"),
        ("0", "chat", planted.missing_free): (0, "chat"),
        ("1", "stream", planted.segment_never_unlinked): (1, "stream: chat"),
        ("front", "chat", planted.bare_descriptor): (None, "chat"),
    }
    status, verdict = started(tmp_path, faults, *QUICK, "--only=chat,stream,rejected: bad option,image")
    assert (status, len(verdict["findings"])) == (1, len(faults))
    for (*_, fault), place in faults.items():
        found = [x for x in verdict["findings"] if (x["rank"], x["trigger"]) == place]
        assert_named(*found, fault)
    assert any(line.startswith("stream: completion") for line in verdict["not_covered"])
    assert not any(start_ticks(process["pid"]) for process in verdict["processes"])


def test_its_healthy_modes_pass(tmp_path):
    healthy = [("front", "any", planted.declared_lru_cache), ("0", "chat", planted.cache_that_fills)]
    healthy += [("1", "any", planted.late_allocation), ("1", "stream", planted.workload_peak)]
    status, verdict = started(tmp_path, healthy, "--rate=2000")
    assert (status, {finding["kind"] for finding in verdict["findings"]}) == (0, {"bounded_growth"})
    assert [process["watched"] for process in verdict["processes"]] == ["agent"] * 4
    assert {"chat", "hang-up: streaming", "rejected: too long"} <= verdict["requests"].keys()


def test_from_outside_growth_is_undecided_with_its_rate_and_only_generation_is_sent(tmp_path):
    with running(tmp_path, ("1", "chat", planted.large_cache), KEY="k3y") as (url, server):
        options = f"--pid={server.pid}", "--api-key=k3y", *QUICK
        assert check(tmp_path, url, *options, "--only=stream")[0] == 0
        status, verdict = check(tmp_path, url, *options, "--only=chat")
        assert (status, [finding["kind"] for finding in verdict["findings"]]) == (2, ["growth"])
        assert verdict["findings"][0]["bytes_per_request"] == pytest.approx(64 << 10, rel=0.2)
        assert paths(tmp_path) == {"/v1/models", "/v1/completions", "/v1/chat/completions"}

        assert "401" in check(tmp_path, url, f"--pid={server.pid}", *QUICK)[1]
        status, verdict = check(tmp_path, url, *options, "--disruptive", "--only=flush,pause")
        assert (status, list(verdict["requests"])) == (0, ["flush", "pause"])
        assert {"/reset_prefix_cache", "/wake_up"} <= paths(tmp_path)


def test_with_nothing_to_see_it_says_so_and_sends_nothing(tmp_path):
    with running(tmp_path) as (url, _):
        status, verdict = check(tmp_path, url)
        assert (status, "--pid" in verdict["doubts"][0]) == (2, True)
        assert "already answers" in check(tmp_path, url, "--", "true")[1]
    assert paths(tmp_path) == {"/v1/models", "/memory"}
    assert "does not answer" in check(tmp_path, url)[1]
    assert "ended before it answered" in check(tmp_path, url, "--", "false")[1]


def test_a_user_s_own_requests_are_sent_at_no_more_than_the_rate(tmp_path):
    lines = [
        {"kind": "mine", "messages": [{"role": "user", "content": "{unique}\u2028"}], "user": "mine"},
        {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "b"}]}},
    ]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "own.jsonl").write_bytes(text.encode("utf-16"))
    began = time.monotonic()
    status, verdict = started(
        tmp_path,
        [("0", "mine", planted.closure)],
        "--requests=own.jsonl",
        "--horizon=64",
        "--rate=80",
        "--settle=0.5",
    )
    assert (status, list(verdict["requests"]), verdict["findings"][0]["trigger"]) == (
        1,
        ["mine", "chat"],
        "mine",
    )
    assert time.monotonic() - began > sum(verdict["requests"].values()) / 80


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"url": "/sleep", "body": {}}', "line 2: its url"),
        ('{"a": 1}', "line 2: it has none"),
        ("{", "line 2"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, named):
    (tmp_path / "own.jsonl").write_text(f'{{"prompt": "a"}}\n{line}')
    status, said = check(tmp_path, f"127.0.0.1:{free_port()}", "--requests=own.jsonl")
    assert (status, named in said) == (2, True)
