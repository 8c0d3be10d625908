import io
import json

from rich.console import Console

from memwatch.recording.records import Event, Run
from memwatch.units import GIB
from memwatch_reports import as_json, perfetto, terminal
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
