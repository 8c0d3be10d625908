"""Work is counted in lines of Python run, not in time. `python -m benchmarks.scale` has the times."""

import sys

import pytest

from harness.large_run import write_run
from harness.scheduler_load import SchedulerLoad
from memwatch.analysis.findings import analyse
from memwatch.recording.runs import open_run
from memwatch_reports import page


def lines_per_step(**sizes):
    load, lines = SchedulerLoad(**sizes), 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        load.run(64)
    finally:
        sys.settrace(before)
    return lines / 64


def test_the_scheduler_s_work_follows_the_batch_and_neither_the_queue_nor_the_cache():
    usual = lines_per_step(batch=16, queued=16, pages=1000)
    assert lines_per_step(batch=16, queued=1000, pages=10_000) == pytest.approx(usual, rel=0.1)
    assert lines_per_step(batch=256, queued=1000, pages=10_000) <= 16 * usual


def test_the_odd_rank_of_64_is_found_and_the_page_stays_small(tmp_path):
    write_run(tmp_path, ranks=64, hours=0.5, odd=41, max_bytes=256 << 10)
    assert max(file.stat().st_size for file in tmp_path.iterdir()) <= 256 << 10
    run = open_run(tmp_path)
    assert {finding.rank for finding in analyse(run)} == {41}
    assert page.render(run).count('class="chart"') <= 10
