"""The HTML report, in Chromium."""

from dataclasses import replace
from pathlib import Path

import pytest

from memwatch.recording.records import Event, Run
from memwatch.units import GIB
from memwatch_reports import page as report
from tests.support.records import START, busy_worker, gpu_ledger, process

playwright = pytest.importorskip("playwright.sync_api")


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report offline. A script error or a request for anything else fails the test."""
    problems = []
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 1400})

    def open_page(*processes):
        file = tmp_path / "report.html"
        file.write_text(report.render(Run(Path("run"), list(processes))), encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url != file.as_uri() and problems.append(request.url))
        page.goto(file.as_uri())
        page.wait_for_function("[...document.querySelectorAll('.chart')].every((chart) => chart.on)")
        return page

    yield open_page
    context.close()
    assert problems == []


def point(page, share):
    box = page.locator(".nsewdrag").first.bounding_box()
    return box["x"] + box["width"] * share, box["y"] + box["height"] / 2


def test_it_draws_stacked_owners_the_total_the_budget_and_events_for_each_rank(show):
    page = show(busy_worker(0), busy_worker(1))
    assert page.locator("h2").all_inner_texts() == ["Worker rank 0 cuda:0", "Worker rank 1 cuda:0"]
    assert page.locator(".finding .kind").all_inner_texts() == ["kv_exhausted"] * 2
    for chart in page.locator(".chart").all():
        drawn = [
            chart.locator(part).count() for part in (".js-fill", ".js-line", ".shapelayer path", ".point")
        ]
        assert drawn == [5, 1, 1, 2]


def test_a_budget_that_is_far_off_does_not_flatten_the_chart(show):
    page = show(process([gpu_ledger(budget_bytes=900 * GIB)] * 2))
    assert page.evaluate("document.querySelector('.chart').layout.yaxis.range[1]") < 50
    assert "900.00 GiB" in page.locator(".figures").inner_text()


def test_hovering_gives_the_ledger_and_events_of_that_moment(show):
    page = show(busy_worker())
    page.mouse.move(*point(page, 20 / 59))
    playwright.expect(page.locator("#tip")).to_contain_text("unattributed3.00 GiB")
    page.mouse.move(*point(page, 45 / 59))
    playwright.expect(page.locator("#tip")).to_contain_text("preemption ×1 (1.00 GiB)")


def test_dragging_zooms_every_chart_and_a_double_click_resets_them(show):
    page = show(busy_worker(0), busy_worker(1))
    second_range = "document.querySelectorAll('.chart')[1].layout.xaxis.range.map(Math.round).join()"
    page.mouse.move(*point(page, 10 / 59))
    page.mouse.down()
    page.mouse.move(*point(page, 30 / 59), steps=5)
    page.mouse.up()
    page.wait_for_function(f"{second_range} == '10,30'")
    page.wait_for_timeout(400)  # Or the drag counts as the first click.
    page.mouse.dblclick(*point(page, 0.5), delay=30)
    page.wait_for_function(f"{second_range} == '0,59'")


def test_it_follows_the_system_s_theme_and_the_button(show):
    page = show(busy_worker())
    light, dark = "rgb(26, 32, 43)", "rgb(232, 235, 240)"
    for change, ink in [
        (list, light),
        (lambda: page.emulate_media(color_scheme="dark"), dark),
        (page.locator("#theme").click, light),
    ]:
        change()
        playwright.expect(page.locator("body")).to_have_css("color", ink)
        playwright.expect(page.locator(".js-line")).to_have_css("stroke", ink)


def test_recorded_text_stays_text(show):
    name = "</script><img src=x onerror=alert(1)><!--"
    ledgers = [gpu_ledger(owners={name: GIB})] * 3
    page = show(
        process(ledgers, facts={"model": name}, host=name, events=[Event(START + 1, name, message=name)])
    )
    page.mouse.move(*point(page, 0.5))
    playwright.expect(page.locator("#tip")).to_contain_text(name)
    assert (page.locator("h1").inner_text(), page.locator("img").count()) == (name, 0)


def test_an_unknown_total_and_a_long_run_on_a_phone(show):
    ledgers = [gpu_ledger(inside=GIB * (second == 7777)) for second in range(20_000)]
    unknown = replace(ledgers[0], total_bytes=None, peak_bytes=None, unknown={"total_bytes": "denied"})
    page = show(process(ledgers), process([unknown], rank=1))
    totals = page.evaluate("run.cards[0].total")
    assert (len(totals) < 2000, max(totals)) == (True, ledgers[7777].total_bytes)
    assert page.locator(".figures").nth(1).locator("dd").all_inner_texts() == ["unknown"] * 3
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")


def test_a_pause_and_a_resume_have_their_own_marks_and_are_in_the_key(show):
    events = [Event(START + 1, "pause", 1, GIB), Event(START + 2, "resume")]
    page = show(process([gpu_ledger()] * 4, events=events))
    assert len({mark.get_attribute("d") for mark in page.locator(".chart .point").all()}) == 2
    assert [word in page.inner_text(".key") for word in ("pause", "resume")] == [True, True]
