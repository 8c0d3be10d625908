"""The live page in Chromium, served by the real routes over readings that each test makes up."""

import socket
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI, Response

from memwatch.recording.live import unreachable
from memwatch.recording.records import Run, Sample
from memwatch.units import GIB
from memwatch_runtime.frontend.http.monitoring import monitoring_routes
from memwatch_runtime.frontend.metrics import Metrics
from tests.support.programs import wait_for
from tests.support.records import gpu_ledger, process, write

playwright = pytest.importorskip("playwright.sync_api")
playwright.expect.set_options(timeout=30_000)
expect = playwright.expect


class Server:
    """Four ranks that have been steady for ten minutes."""

    def __init__(self):
        self.dispatcher = SimpleNamespace(metrics=Metrics(), open={}, refusal=None)
        self.model, self.folder, self.started = "first-model", None, time.time() - 600
        self.active, self.wants_key = 0, False
        #: Turns rank 0's reading into what the front end gets.
        self.change = lambda reading: reading
        app = FastAPI()
        app.include_router(monitoring_routes(self.read, self.dispatcher))

        @app.middleware("http")
        async def refuse(request, answer):
            if self.wants_key:
                return Response(status_code=401, headers={"WWW-Authenticate": 'Basic realm="memwatch"'})
            return await answer(request)

        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        self._uvicorn = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],))
        self._thread.start()
        wait_for(lambda: self._uvicorn.started)

    def read(self):
        first, *others = (self.reading(rank) for rank in range(4))
        return Run(self.folder, [self.change(first), *others])

    def reading(self, rank):
        step = (time.time() - self.started) / 200
        ledger = gpu_ledger(self.active)
        samples = [Sample(self.started + at * step, ledger, {"requests": 50 * at}) for at in range(201)]
        each = process([], "running", rank, started=self.started, facts={"model": self.model})
        return replace(each, samples=samples)

    def stop(self):
        self._uvicorn.should_exit = True
        self._thread.join()


@pytest.fixture
def server():
    yield (server := Server())
    server.stop()


@pytest.fixture
def page(browser, server):
    context, problems = browser.new_context(has_touch=True, viewport={"width": 1280, "height": 700}), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.goto(server.url)
    page.wait_for_function("[...document.querySelectorAll('.chart')].every((chart) => chart.on)")
    expect(page.locator(".clear")).to_contain_text("No findings.")
    expect(page.locator("#live")).to_have_text("live")
    yield page
    context.close()
    assert problems == []


def notice_when_scrolled_down(page, text):
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    notice = page.get_by_text(text).first
    expect(notice).to_be_in_viewport()
    assert page.evaluate("scrollY") > 700
    return notice


def test_it_updates_after_a_touch_scroll_and_keeps_a_selection(server, page):
    for kind in ("pointerdown", "pointercancel"):
        page.locator(".nsewdrag").first.dispatch_event(kind)
    page.locator("h2").first.select_text()
    selected, server.active = page.evaluate("String(getSelection())"), 7 * GIB
    expect(page.locator(".ledger").first).to_contain_text("7.00 GiB")
    page.wait_for_function("run.cards[0].owners.some((owner) => owner.bytes[0] == 7 * 2 ** 30)")
    assert page.evaluate("String(getSelection())") == selected != ""


def test_a_stopped_server_is_shown_as_lost_with_the_age_of_its_figures(server, page):
    server.stop()
    notice = notice_when_scrolled_down(page, "The server does not answer")
    expect(notice).not_to_have_text(notice.inner_text())  # The age keeps counting.
    assert " s old" in notice.inner_text()
    assert set(page.locator(".card .status").all_inner_texts()) == {"no contact"}
    assert "now" not in page.locator("dt, th").all_inner_texts()
    assert ("No findings" in page.inner_text("body"), page.inner_text("#live")) == (False, "not live")


def test_a_server_that_takes_the_request_and_never_answers_is_not_live(server, page):
    released = threading.Event()
    server.change = lambda reading: (released.wait(60), reading)[1]
    try:
        notice_when_scrolled_down(page, "The server does not answer")
    finally:
        released.set()
    expect(page.locator("#live")).to_have_text("live")
    expect(page.locator(".clear")).to_contain_text("No findings.")
    assert set(page.locator(".card .status").all_inner_texts()) == {"running"}


@pytest.mark.parametrize(
    ("change", "state", "said"),
    [
        (lambda x: replace(x, samples=x.samples[:-10]), "silent", r"rank 0 is silent"),
        (lambda x: replace(x, status="killed"), "killed", "rank 0 was killed"),
        (lambda x: unreachable(x.info, x.devices, "it is stopped"), "unreachable", "rank 0 does not answer"),
    ],
    ids=["hung", "killed", "hung and not recorded"],
)
def test_a_rank_that_is_hung_or_lost_is_shown_as_such(server, page, change, state, said):
    server.change = change
    notice = notice_when_scrolled_down(page, said)
    assert (" s old" in notice.inner_text()) == (state != "unreachable")
    assert page.locator(".card .status").all_inner_texts() == [state, *["running"] * 3]
    assert ("No findings" in page.inner_text("body"), page.inner_text("#live") == "live") == (False, False)


def test_a_paused_server_says_so_until_it_resumes(server, page):
    server.dispatcher.refusal = "the server is paused, with weights released"
    notice = notice_when_scrolled_down(page, "The server is paused, with weights released")
    assert set(page.locator(".card .status").all_inner_texts()) == {"paused"}
    server.dispatcher.refusal = None
    expect(notice).to_have_count(0)
    assert set(page.locator(".card .status").all_inner_texts()) == {"running"}


def test_after_a_restart_the_header_is_the_new_run_s_and_the_zoom_is_reset(server, page, tmp_path):
    page.evaluate("zoomAll([400, 500])")
    server.model, server.folder, server.started = "second-model", tmp_path, time.time() - 20
    expect(page.locator("h1")).to_have_text("second-model")
    expect(page.locator("header")).to_contain_text(str(tmp_path))
    expect(page).to_have_title("memwatch · second-model")
    page.wait_for_function("document.querySelector('.chart').layout.xaxis.range[0] == 0")
    notice_when_scrolled_down(page, "The server restarted")


def test_a_restart_that_adds_a_key_asks_for_it(server, page):
    server.wants_key = True
    notice_when_scrolled_down(page, "The server asks for a key")
    assert "does not answer" not in page.inner_text("body")


def test_a_recording_that_has_stopped_does_not_stand_for_the_present(server, page, tmp_path):
    write(tmp_path, *(replace(x, samples=x.samples[:50]) for x in server.read().processes))
    server.folder, server.active = tmp_path, 7 * GIB
    expect(page.locator("header")).to_contain_text(str(tmp_path))
    expect(page.locator(".ledger").first).to_contain_text("7.00 GiB")
