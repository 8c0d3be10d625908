"""Markup in a model's name, a file's name or a holder's path stays text in every view."""

import json
from dataclasses import replace

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from memwatch.recording.records import Finding
from memwatch.recording.runs import open_run
from memwatch_cli.main import app
from memwatch_reports.prometheus import MemoryCollector
from tests.support.records import busy_worker, write

TAG, STYLE, ESCAPE = "<img src=x onerror=alert(1)>", "[blink]", "\x1b[2J"
NAME = f'{TAG}{STYLE}{ESCAPE}"}} 1\nplanted 2 {{{{7*7}}}}'


def recorded(tmp_path):
    finding = Finding("leak", 100, 0, NAME, NAME, site=NAME, held_by=NAME, stack=[NAME], trigger=NAME)
    worker = busy_worker(facts={"model": NAME}, findings=[finding], host=NAME, title=NAME)
    owned = [
        replace(x, ledger=replace(x.ledger, owners={**x.ledger.owners, NAME: 1})) for x in worker.samples
    ]
    write(folder := tmp_path / NAME, replace(worker, samples=owned))
    return folder


def test_in_a_terminal(tmp_path):
    folder, plain = recorded(tmp_path), tmp_path / "plain"
    write(plain, busy_worker())
    for command in (["report"], ["top"], ["diff", str(plain)], ["explain"], ["report", str(folder / "none")]):
        output = CliRunner().invoke(app, [*command, str(folder)], env={"COLUMNS": "400"}).output
        assert (ESCAPE in output, TAG + STYLE in output or command == ["explain"]) == (False, True), command


def test_in_the_page(tmp_path, browser):
    assert (
        CliRunner().invoke(app, ["report", str(recorded(tmp_path)), "-o", str(tmp_path / "a.html")]).exit_code
        == 0
    )
    page = browser.new_page()
    page.goto((tmp_path / "a.html").as_uri())
    page.wait_for_function("!!document.querySelector('.chart').on")
    assert (page.locator("img").count(), TAG in page.inner_text("body"), "{{7*7}}" in page.content()) == (
        0,
        True,
        True,
    )


def test_in_metrics_and_json(tmp_path):
    (registry := CollectorRegistry()).register(MemoryCollector(open_run(folder := recorded(tmp_path)), 0))
    samples = [
        x
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for x in family.samples
    ]
    assert all(sample.name.startswith("memwatch_") for sample in samples)
    assert NAME in {sample.labels.get("owner") for sample in samples}
    report = json.loads(CliRunner().invoke(app, ["report", str(folder), "--format=json"]).stdout)
    assert report["findings"][0]["held_by"] == NAME
