"""Reads an engine's request counts and KV use from its Prometheus page."""

from __future__ import annotations

import http.client
import logging
import threading
import urllib.request
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

#: For each counter that is stored, the series that it comes from. KV use is in millionths of the pool.
_SERIES = {
    "served": ("sglang:num_requests_total", "vllm:request_success_total", "memwatch_requests_total"),
    "running_requests": ("sglang:num_running_reqs", "vllm:num_requests_running"),
    "waiting_requests": ("sglang:num_queue_reqs", "vllm:num_requests_waiting"),
    "kv_use_ppm": ("sglang:token_usage", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
}
# Some releases and proxies write `_` for `:`.
_COUNTERS = {name.replace(":", "_"): counter for counter, names in _SERIES.items() for name in names}
_MAX_BYTES = 32 << 20
_PERIOD_SECONDS, _TIMEOUT_SECONDS = 1, 5
_log = logging.getLogger("memwatch")


def scrape(url: str, timeout: float) -> dict[str, int]:
    """Returns the page's counters. Raises `OSError`, or `ValueError` if it has none of the known series."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=timeout) as response:
        lines = response.read(_MAX_BYTES).decode(errors="replace").splitlines()
    wanted = [line for line in lines if line[:60].replace(":", "_").startswith(tuple(_COUNTERS))]
    values = defaultdict(list)
    for family in text_string_to_metric_families("\n".join(wanted)):
        for sample in family.samples:
            if (counter := _COUNTERS.get(sample.name.replace(":", "_"))) and 0 <= sample.value < 2**62:
                values[counter].append(sample.value)
    if not values:
        raise ValueError("it has none of SGLang's or vLLM's series; SGLang needs --enable-metrics")
    return {name: round(max(x) * 1e6 if name == "kv_use_ppm" else sum(x)) for name, x in values.items()}


class MetricsScraper:
    """Reads an engine's metrics page every second, on a thread of its own. Without a URL it does nothing."""

    def __init__(self, url: str | None) -> None:
        self._url, self._error = url, ""
        #: The counts from the last page that could be read.
        self.counters: dict[str, int] = {}

    def start(self, stop: threading.Event) -> None:
        if self._url:
            threading.Thread(target=self._scrape_until, args=[self._url, stop], daemon=True).start()

    def warn_if_empty(self) -> None:
        if self._url and not self.counters:
            _log.warning("memwatch read no counts from --metrics-url: %s", self._error or "no answer")

    def _scrape_until(self, url: str, stop: threading.Event) -> None:
        while not stop.wait(_PERIOD_SECONDS):
            try:
                self.counters = scrape(url, _TIMEOUT_SECONDS)
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._error = str(error)
