"""Reduces a timeline to what a chart can draw, without losing its peaks."""

from collections.abc import Sequence

from memwatch.recording.records import Sample, height


def highest_in_each(samples: Sequence[Sample], start: float, end: float, count: int) -> list[Sample | None]:
    """The highest sample in each of `count` equal stretches of time; None where there is none."""
    stretches: list[Sample | None] = [None] * count
    for sample in samples:
        index = min(count - 1, max(0, int((sample.time - start) / max(end - start, 1e-9) * count)))
        if (best := stretches[index]) is None or height(sample) > height(best):
            stretches[index] = sample
    return stretches
