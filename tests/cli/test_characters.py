"""Every command's output fits an ASCII locale.

The cases in a subprocess are also the end-to-end tests of `report`, `diff` and `explain`.
"""

import json

import pytest
from typer.testing import CliRunner

from memwatch_cli.main import app
from tests.support.programs import memwatch
from tests.support.records import busy_worker, write


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "memwatch-runs/first", busy_worker(0), busy_worker(1, title="entraîner_模型.py"))
    (tmp_path / "log").write_text(
        "Out of memory: Killed process 7 (pythön) anon-rss:1024kB", encoding="utf-8"
    )
    config = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 2, "vocab_size": 512}))


def assert_is_readable_ascii(output):
    assert (len(output) > 100, output.isascii(), "\\u" in output) == (True, True, False)


@pytest.mark.parametrize("command", ["report", "diff memwatch-runs memwatch-runs", "explain log"])
def test_a_real_process_writes_ascii_and_never_imports_torch(command):
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = memwatch(*command.split(), env=locale | {"PYTHONPROFILEIMPORTTIME": "1"})
    lines = done.stderr.splitlines()
    assert (done.returncode, [line for line in lines if not line.startswith("import time:")]) == (0, [])
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert ("memwatch" in imported, "torch" in imported) == (True, False)
    assert_is_readable_ascii(done.stdout)


@pytest.mark.parametrize("command", ["top --once", "plan . --device=cpu", "check --help"])
def test_an_ascii_stream_gets_ascii(command):
    done = CliRunner(charset="ascii").invoke(app, command.split(), env={"COLUMNS": "100"})
    assert (done.exit_code, done.stderr) == (0, "")
    assert_is_readable_ascii(done.stdout_bytes.decode())
