"""An engine's request count and KV use, from its Prometheus page."""

from __future__ import annotations

import urllib.request
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

#: The counter that each series is stored as. KV use is in millionths of the pool.
_SERIES = {
    "served": ("sglang:num_requests_total", "vllm:request_success_total", "memwatch_requests_total"),
    "running_requests": ("sglang:num_running_reqs", "vllm:num_requests_running"),
    "waiting_requests": ("sglang:num_queue_reqs", "vllm:num_requests_waiting"),
    "kv_use_ppm": ("sglang:token_usage", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
}
# Some releases and proxies write `_` for `:`.
_COUNTERS = {name.replace(":", "_"): counter for counter, names in _SERIES.items() for name in names}
_MAX_BYTES = 32 << 20


def scrape(url: str, timeout: float) -> dict[str, int]:
    """Raises `OSError`, or `ValueError` if the page has none of those series."""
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
