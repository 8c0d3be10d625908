"""Reduces a timeline to what a chart can draw, without losing its peaks."""

from collections.abc import Sequence

from memwatch.recording.records import Sample, peak_key


def highest_in_each(samples: Sequence[Sample], start: float, end: float, count: int) -> list[Sample | None]:
    """Returns the highest sample in each of `count` equal intervals, or None for one with no sample."""
    buckets: list[Sample | None] = [None] * count
    for sample in samples:
        index = min(count - 1, max(0, int((sample.time - start) / max(end - start, 1e-9) * count)))
        if (best := buckets[index]) is None or peak_key(sample) > peak_key(best):
            buckets[index] = sample
    return buckets
