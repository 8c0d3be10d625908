import io
import json
import pickle
from dataclasses import replace

import pytest
from rich.console import Console

from memwatch import Plan
from memwatch.errors import MemwatchError
from memwatch.recording.records import Allocation, Event, Finding, Run
from memwatch.units import GIB
from memwatch_reports import as_json, perfetto, states, terminal, top, torch_viewer
from tests.support.records import START, busy_worker, gpu_ledger, process

UNKNOWN = gpu_ledger(
    total_bytes=None, peak_bytes=None, unknown={"total_bytes": "denied", "graphs": "no total"}
)


def text(*processes):
    out = io.StringIO()
    Console(file=out, width=80).print(terminal.render(Run(None, list(processes))))
    return out.getvalue()


def row(output, label):
    lines = (line.lstrip(" ■") for line in output.splitlines())
    return next(line.removeprefix(label).split() for line in lines if line.startswith(f"{label} "))


def test_text_shows_the_timeline_the_peak_and_the_end():
    output = text(busy_worker())
    assert row(output, "unattributed") == ["3.00", "GiB", "7.8%", "0", "B"]
    assert row(output, "total") == ["38.59", "GiB", "35.59", "GiB"]
    assert row(output, "prefill")[-2:] == ["tokens", "4,096"]
    assert row(output, "38.59 GiB")[0].count("█") == 1
    assert output.index("kv_exhausted") < output.index("at peak (20.0 s)") < output.index("eviction ×3")
    assert "…" not in output


def test_text_shows_unknown_as_unknown_with_its_reason():
    output = text(process([UNKNOWN]))
    assert row(output, "total") == row(output, "graphs") == row(output, "unattributed") == ["unknown"] * 2
    assert "total is unknown: denied" in output


def test_recorded_text_stays_text_in_a_terminal():
    name = "[/bold][red]x\x1b[2J:smile:"
    output = text(
        process([gpu_ledger()], facts={"model": name}, host=name, events=[Event(START, name, message=name)])
    )
    assert output.count("[/bold][red]x\ufffd[2J:smile:") >= 3
    assert "\x1b" not in output


def test_json_has_the_published_shape():
    report = json.loads(as_json.render(Run(None, [busy_worker(), process([UNKNOWN], rank=1)])))
    known, unknown = report["ledgers"]
    assert report["format"] == 1
    assert [known[key] for key in ("pid", "role", "rank", "device", "budget_bytes")] == [
        100,
        "worker",
        0,
        "cuda:0",
        40 * GIB,
    ]
    assert sum(known["owners"].values()) + known["unattributed_bytes"] == known["total_bytes"]
    assert known["at_peak"]["unattributed_bytes"] == 3 * GIB
    assert [unknown[key] for key in ("total_bytes", "peak_bytes", "unattributed_bytes")] == [None] * 3
    assert report["findings"][0].keys() >= {
        *("kind", "pid", "rank", "owner", "bytes", "bytes_per_request"),
        *("trigger", "site", "held_by", "message", "remedy"),
    }


def test_perfetto_has_counters_slices_and_marks_for_each_process():
    run = Run(None, [busy_worker(), process([UNKNOWN], host="node-b")])
    events = json.loads(perfetto.render(run))["traceEvents"]
    counters = [event for event in events if event["ph"] == "C"]
    assert (counters[20]["ts"], counters[20]["args"]["unattributed"]) == (20_000_000, 3 * GIB)
    assert (counters[-1]["pid"] != counters[0]["pid"], "total" in counters[-1]["args"]) == (True, False)
    assert [(e["name"], e["dur"]) for e in events if e["ph"] == "X"] == [("prefill", 250_000)]
    assert [e["name"] for e in events if e["ph"] == "i"] == ["eviction", "preemption"]


def test_a_plan_is_shown_against_the_highest_that_each_item_reached():
    planned = process([gpu_ledger()], plans={"cuda:0": Plan(40 * GIB, "a flag", {"weights": 16 * GIB})})
    assert row(text(planned).partition(" highest")[2], "weights")[:5] == [
        "16.00",
        "GiB",
        "40.0%",
        "15.00",
        "GiB",
    ]
    (ledger,) = as_json.summary(Run(None, [planned]))["ledgers"]
    assert (ledger["plan"], ledger["plan_highest"]) == ({"weights": 16 * GIB}, {"weights": 15 * GIB})


def test_a_recorded_pause_lasts_until_everything_is_resumed():
    def pause(*events):
        events = [Event(START, kind, message=owners) for kind, owners in events]
        return states.recorded_pause(Run(None, [process([gpu_ledger()], "running", events=events)]))

    paused = [("pause", "kv, weights"), ("eviction", ""), ("resume", "weights")]
    assert (pause(*paused), pause(*paused, ("resume", "kv"))) == (
        "the server is paused, with kv released",
        "",
    )


def test_top_gives_the_use_of_kv_and_counts_the_findings_that_do_not_fit():
    worker = process([gpu_ledger()], findings=[Finding("stall", 100, 0, "It stalled.", "Look.")] * 6)
    sample = replace(worker.samples[0], counters={"kv_pages_active": 1, "kv_pages_free": 3})
    report = as_json.summary(Run(None, [replace(worker, samples=[sample])]), live=True)
    Console(file=(out := io.StringIO()), width=80).print(top.render(top.Screen("run", report), (80, 24)))
    screen = out.getvalue()
    assert (row(screen, "worker rank 0")[-1], screen.count("It stalled."), row(screen, "and")) == (
        "25%",
        4,
        ["2", "more"],
    )


def test_a_snapshot_has_a_block_for_each_traced_line_and_needs_a_traced_run():
    traced = process([gpu_ledger()], allocations=[Allocation("cuda:0", ["app.py:41"], GIB, 3)])
    (segment,) = pickle.loads(torch_viewer.render(Run(None, [traced, busy_worker(1)])))["segments"]
    assert (segment["total_size"], segment["frames"][0]["filename"]) == (GIB, "app.py")
    with pytest.raises(MemwatchError, match="--watch trace"):
        torch_viewer.render(Run(None, [busy_worker()]))
