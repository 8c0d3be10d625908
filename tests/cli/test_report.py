import json

import pytest

from tests.support.commands import invoke
from tests.support.records import busy_worker, write


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Returns the working folder, which has one recorded run of two ranks."""
    write(tmp_path / "memwatch-runs/first", busy_worker(0), busy_worker(1))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "serve"),
        (["serve", "--help"], "--max-total-tokens"),
        (["report"], "worker rank 1"),
        (["report", "--format=json"], '"ledgers"'),
        (["report", "--format=html"], "<!doctype html>"),
        (["report", "memwatch-runs/first", "--format=perfetto"], "traceEvents"),
    ],
)
def test_help_and_each_format_go_to_standard_output(arguments, expected):
    done = invoke(*arguments)
    assert (done.exit_code, expected in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("name", "start"), [("r.html", "<!doctype"), ("r.json", "{"), ("r.txt", "memwatch-runs")]
)
def test_the_output_file_s_ending_chooses_the_format(folder, name, start):
    assert invoke("report", "-o", name).stdout == ""
    assert (folder / name).read_text(encoding="utf-8").startswith(start)


def test_a_damaged_rank_is_mentioned_and_the_json_stays_clean(folder):
    damaged = min(folder.rglob("*.sqlite"))
    damaged.write_bytes(b"x" * 5000)
    done = invoke("report", "--format=json")
    assert [ledger["rank"] for ledger in json.loads(done.stdout)["ledgers"]] == [1]
    assert f"{damaged.name} is damaged" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["missing"], "no recording at missing"),
        (["-o", "no/folder/x"], "cannot write"),
        (["-o", "a.sqlite"], "recording"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(arguments, named):
    done = invoke("report", *arguments)
    assert (done.exit_code, done.stderr.count("\n"), named in done.stderr) == (2, 1, True)
