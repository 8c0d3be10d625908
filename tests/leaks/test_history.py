"""Growth in an ordinary run."""

import random
from dataclasses import replace

import pytest

from memwatch.findings import analyse
from memwatch.leaks.history import outlooks
from memwatch.ledger import Ledger
from memwatch.recording.records import Allocation, Run, Sample
from memwatch.units import GIB, KIB, MIB
from tests.support.records import START, process


def run(unattributed, requests=20_000, cached=lambda sent: 0, **info):
    """With a workload's peaks on top of most samples."""
    peaks, samples = random.Random(0), []
    for sent in range(0, requests, requests // 400):
        owners = {"weights": 4 * GIB, "kv/cached": cached(sent)}
        total = sum(owners.values()) + unattributed(sent) + peaks.choice([0, 0, 9 * MIB, 40 * MIB])
        samples.append(Sample(START + sent, Ledger("cpu", total, owners), {"served": sent}))
    return Run(None, [replace(process([], **info), samples=samples)])


@pytest.mark.parametrize(
    ("growing", "verdict", "kinds"),
    [
        (run(lambda sent: 0), "steady", []),
        (run(lambda sent: sent * 4 * KIB), "leak", ["leak"]),
        (run(lambda sent: min(sent, 6000) * 8 * KIB), "bounded", ["bounded_growth"]),
        (run(lambda sent: 30 * MIB * (sent > 9000)), "bounded", ["bounded_growth"]),
        (run(lambda sent: 30 * MIB * (sent > 17_000)), "too early", []),
        (run(lambda sent: sent * 64 * KIB, requests=800), "too early", []),
        (run(lambda sent: sent * 4 * KIB, cached=lambda sent: sent * 64 * KIB), "too early", []),
    ],
    ids=["flat", "slope", "cache", "step", "late step", "short run", "prefix cache filling"],
)
def test_verdicts(growing, verdict, kinds):
    assert [outlook.verdict for *_, outlook in outlooks(growing)] == [verdict]
    assert [finding.kind for finding in analyse(growing)] == kinds


@pytest.mark.parametrize("step", [0, 200 * MIB])
def test_a_rate_is_right_though_scraped_counts_lag_and_there_is_a_step(step):
    sent = [800 * at for at in range(1, 9)]
    counted = [count - 200 * (at % 2 == 0) for at, count in enumerate(sent)]
    samples = [
        Sample(START + n, Ledger("cpu", n * 64 * KIB + step * (n > 2000), {}), {"served": count})
        for n, count in zip(sent, counted, strict=True)
    ]
    (finding,) = analyse(Run(None, [replace(process([], watched="agent"), samples=samples)]))
    assert finding.bytes_per_request == pytest.approx(64 * KIB, rel=0.1)


def test_a_leak_has_its_rate_and_the_traced_line_that_keeps_growing():
    lines = [
        Allocation("cpu", ["load.py:1"], GIB, 1, grown=GIB, rises=1),
        Allocation("cpu", ["cache.py:41", "app.py:7"], MIB, 90, grown=MIB // 2, rises=30),
    ]
    (finding,) = analyse(run(lambda sent: sent * 4 * KIB, allocations=lines))
    assert finding.bytes_per_request == pytest.approx(4 * KIB, rel=0.1)
    assert (finding.site, finding.stack) == ("cache.py:41", ["app.py:7"])
