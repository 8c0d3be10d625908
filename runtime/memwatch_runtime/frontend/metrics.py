"""The front end's counts of requests and tokens, and their latencies. No label comes from a request."""

import time
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Histogram

_OUTCOMES = ("stop", "length", "error", "abort")
_BUCKET_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


@dataclass(slots=True)
class RequestTimer:
    """When one sequence was submitted, and when its latest token arrived."""

    submitted: float = field(default_factory=time.monotonic)
    last_token: float | None = None


class Metrics:
    """The Prometheus series that describe traffic. `/metrics` serves them beside those of memory."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "memwatch", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(
                f"{name}_seconds", text, (), "memwatch", registry=registry, buckets=_BUCKET_SECONDS
            )

        ended = counter("requests", "Sequences that have ended. A stop string counts as stop.", "outcome")
        self._ended = {outcome: ended.labels(outcome) for outcome in _OUTCOMES}
        self.refused = counter("http_errors", "Requests that a route refused.", "status")
        self._prompt = counter("prompt_tokens", "Tokens of the prompts that were computed or found cached.")
        self._cached = counter("cached_prompt_tokens", "Prompt tokens that the prefix cache supplied.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._time_to_first_token = histogram(
            "time_to_first_token", "From submitting a sequence to its first token."
        )
        self._time_between_tokens = histogram(
            "time_between_tokens", "From one token of a sequence to its next."
        )
        self._duration = histogram("request_duration", "From submitting a sequence to its end.")

    def count_token(self, timer: RequestTimer, now: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._generated.inc()
        if timer.last_token is None:
            self._time_to_first_token.observe(now - timer.submitted)
            self._prompt.inc(prompt_tokens)
            self._cached.inc(cached_tokens)
        else:
            self._time_between_tokens.observe(now - timer.last_token)
        timer.last_token = now

    def count_end(self, timer: RequestTimer, outcome: str) -> None:
        self._ended[outcome].inc()
        self._duration.observe(time.monotonic() - timer.submitted)
