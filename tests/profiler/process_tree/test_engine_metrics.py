"""Reading an engine's counts from its Prometheus page."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from memwatch.process_tree import engine_metrics
from tests.support.programs import wait_for

PAGES = {
    "/vllm": b"""vllm:request_success_total{reason="stop"} 7
vllm:request_success_total{reason="length"} 2
vllm_kv_cache_usage_perc{engine="0"} 0.25
vllm_kv_cache_usage_perc{engine="1"} 0.5
vllm:num_requests_waiting NaN
""",
    "/other": b"http_requests_total 9\n",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + PAGES[self.path])


@pytest.fixture
def scraper_of(monkeypatch):
    """Returns a function that starts a scraper of one of `PAGES`."""
    monkeypatch.setattr(engine_metrics, "_PERIOD_SECONDS", 0.02)
    stop = threading.Event()

    def start(path):
        scraper = engine_metrics.MetricsScraper(f"http://127.0.0.1:{server.server_port}{path}")
        scraper.start(stop)
        return scraper

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield start
        stop.set()
        server.shutdown()


def test_requests_are_summed_and_the_fullest_kv_pool_is_taken(scraper_of, caplog):
    scraper = scraper_of("/vllm")
    assert wait_for(lambda: scraper.counters) == {"served": 9, "kv_use_ppm": 500_000}
    scraper.warn_if_empty()
    assert caplog.text == ""


def test_a_page_without_an_engine_s_series_gives_a_warning_with_the_reason(scraper_of, caplog):
    scraper = scraper_of("/other")
    wait_for(lambda: scraper.warn_if_empty() or "SGLang needs --enable-metrics" in caplog.text)
    assert scraper.counters == {}
