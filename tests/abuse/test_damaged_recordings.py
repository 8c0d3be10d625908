"""Recordings and baselines with damaged bytes, or with sound bytes and senseless values."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from memwatch import Plan
from memwatch.recording.records import Finding
from memwatch_cli.main import app
from tests.support.records import busy_worker, write

BASELINE = Path(__file__).parents[1] / "cli/baseline-1.json"
ODD = [None, -1, 0, 1e308, 2**62, "", "x", "\ud800", [], [[]], {}, {"a": None}, True, float("nan")]


def scrambled(value, rng):
    """With one value, at any depth, replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = scrambled(value[key], rng)
        return value
    return rng.choice(ODD)


def damage(path, rng):
    if rng.random() < 0.2:
        content = bytearray(path.read_bytes())
        for _ in range(rng.randint(1, 30)):
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content[: rng.choice([None, None, rng.randrange(len(content))])])
        return
    with closing(sqlite3.connect(path)) as db, db:
        table = rng.choice(["process", "process", "samples", "samples", "phases", "events"])
        column = rng.choice([row[1] for row in db.execute(f"PRAGMA table_info({table})") if row[1] != "id"])
        row, value = rng.choice(db.execute(f"SELECT rowid, {column} FROM {table}").fetchall()[-2:])
        is_json = str(value).startswith("{")
        value = (
            json.dumps(scrambled(json.loads(value), rng))
            if is_json
            else rng.choice([-1, 1e308, "x", b"\xff"])
        )
        db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (value, row))


def assert_no_traceback(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    if not isinstance(done.exception, SystemExit | None):
        raise done.exception
    assert done.exit_code in (0, 1, 2)


@pytest.mark.parametrize("seed", range(120))
def test_a_damaged_recording_is_read_or_named(tmp_path, seed):
    rng, plan = random.Random(seed), Plan(40 << 30, "given", {"weights": 15 << 30, "kv": 20 << 30})
    info = {"findings": [Finding("leak", 100, 0, "m", "r", stack=["a.py:1"])], "plans": {"cuda:0": plan}}
    path, _ = write(tmp_path, busy_worker(facts={"model": "m"}, **info), busy_worker(rank=1))
    damage(path, rng)
    for format in ("text", "json", rng.choice(["html", "perfetto"])):
        assert_no_traceback("report", tmp_path, f"--format={format}")
    assert_no_traceback(*rng.choice([("explain", tmp_path), ("top", tmp_path), ("diff", tmp_path, tmp_path)]))


def test_a_damaged_baseline_is_read_or_named(tmp_path):
    for seed in range(200):
        (tmp_path / "a.json").write_text(
            json.dumps(scrambled(json.loads(BASELINE.read_text()), random.Random(seed)))
        )
        assert_no_traceback("diff", tmp_path / "a.json", BASELINE)
