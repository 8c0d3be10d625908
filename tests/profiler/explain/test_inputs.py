"""Telling inputs apart, and refusing those that cannot be read."""

import gzip
import pickle
import random
import time
from contextlib import suppress

import pytest

from memwatch.errors import MemwatchError
from memwatch.explain import inputs
from memwatch.recording.records import Finding
from memwatch.units import GIB
from memwatch_cli.output import emit
from memwatch_reports import explanation as views
from tests.support.commands import invoke
from tests.support.memory_errors import MESSAGES, explain, snapshot
from tests.support.records import process, write


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (gzip.compress(b"log"), "compressed"),
        (b"\x7fELF\x02" + bytes(40) + b"\x01", "neither text"),
        (snapshot()[:-40], "not a whole memory snapshot"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "not a whole memory snapshot"),
        (
            pickle.dumps([{"total_size": 1, "blocks": [{"size": 1, "state": "inactive"}] * 9000}] * 9000),
            "far more",
        ),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_named(content, named):
    done = explain(content)
    assert (done.exit_code, named in done.stderr) == (2, True)


def test_damaged_logs_and_snapshots_never_give_a_traceback(tmp_path):
    pick, damaged = random.Random(0), tmp_path / "damaged"
    for original in [snapshot()] * 150 + [message.encode() for message, *_ in MESSAGES] * 6:
        content = bytearray(original)
        for _ in range(pick.randint(1, 4)):
            at = pick.randrange(len(content))
            content[at : at + pick.randint(0, 6)] = pick.choice([pick.randbytes(2), b"0", b"9" * 30, b"."])
        damaged.write_bytes(content)
        view = pick.choice([views.as_text, views.as_json])
        try:
            with suppress(MemwatchError):  # The command turns this into a message and status 2.
                emit(view(inputs.explain(damaged)), None)
        except Exception as error:
            pytest.fail(f"{error!r} from {content}")


def test_in_a_folder_of_runs_the_crashed_one_is_explained_even_after_a_restart(tmp_path):
    for name, status, age in (("night", "failed", 9000), ("morning", "finished", 100)):
        ended = time.time() - age
        each = process(
            [], status, started=ended - 5, ended=ended, failure="MemoryError" * (status == "failed") or None
        )
        write(tmp_path / name, each)
    said = invoke("explain", tmp_path).stdout
    assert ("MemoryError" in said, str(tmp_path / "night") in said, "No memory error" in said) == (
        True,
        True,
        False,
    )


def test_a_recorded_failure_is_divided_as_it_was_at_that_moment(tmp_path):
    details = {"owners": {"weights": 3 * GIB}, "unattributed_bytes": 0, "device_free_bytes": GIB}
    details["other_processes"] = [{"pid": 7, "name": "python", "bytes": 5 * GIB}]
    failure = Finding("other_process", 100, 0, "It failed.", "Stop them.", details=details)
    write(tmp_path, process([], findings=[failure]))
    (found,) = inputs.explain(tmp_path).failures
    assert list(found.parts.items()) == [("other processes", 5 * GIB), ("weights", 3 * GIB), ("free", GIB)]
    assert "Largest others on the device: python 7 with 5.00 GiB" in invoke("report", tmp_path).stdout
