import json

import pytest

from tests.support.programs import memwatch
from tests.support.records import busy_worker, write


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "memwatch-runs/first", busy_worker(0), busy_worker(1))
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
def test_help_and_reports_never_import_torch(folder, arguments, expected):
    done = memwatch(*arguments, cwd=folder, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, expected in done.stdout) == (0, True)
    assert ("memwatch" in imported, "torch" in imported) == (True, False)


@pytest.mark.parametrize(
    ("name", "start"), [("r.html", "<!doctype"), ("r.json", "{"), ("r.txt", "memwatch-runs")]
)
def test_the_output_file_s_ending_chooses_the_format(folder, name, start):
    assert memwatch("report", "-o", name, cwd=folder).stdout == ""
    assert (folder / name).read_text(encoding="utf-8").startswith(start)


def test_a_damaged_rank_is_mentioned_and_the_json_stays_clean(folder):
    damaged = min(folder.rglob("*.sqlite"))
    damaged.write_bytes(b"x" * 5000)
    done = memwatch("report", "--format=json", cwd=folder)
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
def test_a_mistake_gets_one_line_and_status_2(folder, arguments, named):
    done = memwatch("report", *arguments, cwd=folder)
    assert (done.returncode, done.stderr.count("\n"), named in done.stderr) == (2, 1, True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["report"],
        ["diff", "memwatch-runs", "memwatch-runs"],
        ["top", "--once"],
        ["explain", "log"],
        ["plan", "MODEL", "--device=cpu"],
        ["check", "--help"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_an_ascii_locale_gets_ascii(folder, checkpoint, arguments):
    write(folder / "memwatch-runs/first", busy_worker(2, title="entraîner_模型.py"))
    (folder / "log").write_text("Out of memory: Killed process 7 (pythön) anon-rss:1024kB", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = memwatch(*(checkpoint() if x == "MODEL" else x for x in arguments), cwd=folder, env=locale)
    assert (done.returncode, done.stderr) == (0, "")
    assert (len(done.stdout) > 100, done.stdout.isascii(), "\\u" in done.stdout) == (True, True, False)
