import json
from pathlib import Path

import pytest

from harness.servers import serving
from memwatch.units import GIB, MIB
from tests.support.clients import generate
from tests.support.commands import invoke
from tests.support.programs import plant
from tests.support.records import gpu_ledger, process, write

WARM_UP_THAT_KEEPS_64_MIB = """
    import torch
    from memwatch_runtime.worker import profile_run
    small_steps, tables = profile_run.small_steps, []
    profile_run.small_steps = lambda *x: (tables.append(bytes([1]) * (64 << 20)), small_steps(*x))
"""


def regressions(*arguments):
    done = invoke("diff", *arguments, "--format=json")
    found = [(x["kind"], x["rank"], x["owner"], x["bytes"]) for x in json.loads(done.stdout)["findings"]]
    assert done.exit_code == bool(found)
    return found


def recorded(folder, steps=4, owners=(), **info):
    ledger = gpu_ledger()
    owners = ledger.owners | dict(owners)
    write(folder, process([gpu_ledger(owners=owners, total_bytes=sum(owners.values()))] * steps, **info))
    return folder


def test_a_start_up_regression_is_named_and_two_clean_runs_pass(checkpoint, tmp_path):
    harmless = WARM_UP_THAT_KEEPS_64_MIB.replace("64 << 20", "1")
    for name, source in (("a", harmless), ("b", harmless), ("c", WARM_UP_THAT_KEEPS_64_MIB)):
        options = "--device=cpu", f"--run-dir={tmp_path / name}"
        with serving(checkpoint(), *options, env=plant(tmp_path, source)) as server:
            for length in (5, 50, 200):
                generate(server, input_ids=list(range(length)))
    assert invoke("report", tmp_path / "a", "-o", tmp_path / "baseline.json").exit_code == 0
    assert (tmp_path / "baseline.json").stat().st_size < 32 << 10
    for before in (tmp_path / "a", tmp_path / "baseline.json"):
        assert regressions(before, tmp_path / "b") == regressions(tmp_path / "c", before) == []
        expected = ("regression", 0, "baseline/kernels", pytest.approx(64 * MIB, rel=0.05))
        assert regressions(before, tmp_path / "c") == [expected]
    assert regressions(tmp_path / "a", tmp_path / "c", "--tolerance=80MiB") == []
    said = invoke("diff", tmp_path / "a", tmp_path / "c").stdout
    assert "more on cpu at start, in baseline/kernels" in " ".join(said.split())


def test_growth_that_shrinks_the_kv_pool_is_found_but_a_larger_pool_or_a_change_of_owner_is_not(tmp_path):
    before = recorded(tmp_path / "a", facts={"max_total_tokens": 9, "torch": "2.11"})
    squeezed = {"communication": 7 * GIB, "kv/free": 13 * GIB}
    after = recorded(tmp_path / "b", owners=squeezed, facts={"max_total_tokens": 5, "torch": "[red]2.13"})
    assert regressions(before, after) == [("regression", 0, "communication", 7 * GIB)]
    assert regressions(after, before) == []
    assert "[red]2.13" in invoke("diff", before, after).stdout
    moved = recorded(
        tmp_path / "c", owners={"weights": 14 * GIB, "workspace": GIB}, facts={"max_total_tokens": 9}
    )
    assert regressions(before, moved) == []


def test_two_peaks_of_one_height_at_different_moments_pass_and_a_higher_one_does_not(tmp_path):
    def peaking(name, owner, size):
        rest = gpu_ledger()
        peak = gpu_ledger(owners=rest.owners | {owner: size}, total_bytes=rest.total_bytes + size)
        write(tmp_path / name, process([rest, peak, rest, rest]))
        return tmp_path / name

    start_up, load = peaking("a", "activations", 46 * MIB), peaking("b", "vision/cache", 44 * MIB)
    assert regressions(start_up, load) == regressions(load, start_up) == []
    assert regressions(start_up, peaking("c", "activations", 146 * MIB)) == [
        ("regression", 0, "activations", 100 * MIB)
    ]


def test_different_workloads_get_a_warning(tmp_path):
    done = invoke("diff", recorded(tmp_path / "a"), recorded(tmp_path / "b", steps=40))
    assert (done.exit_code, "workloads differ (requests 3 and 39)" in done.stdout) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_baseline_still_opens_however_it_was_saved(tmp_path, encoding):
    """`baseline-1.json` stands for a file that a user saved in format 1, so never regenerate it."""
    stored = Path(__file__).with_name("baseline-1.json").read_text()
    (tmp_path / "saved.json").write_text(stored, encoding, newline="\r\n")
    after = recorded(tmp_path / "b", owners={"weights": 16 * GIB})
    assert regressions(tmp_path / "saved.json", after) == [("regression", 0, "weights", GIB)]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", "neither a run nor"),
        ("[1]", "not a report"),
        ('{"format": 2, "ledgers": []}', "later memwatch"),
        ('{"format": 1, "ledgers": [{}]}', "not a whole report"),
        ('{"format": 1, "ledgers": []}', "no process and moment"),
    ],
)
def test_a_bad_baseline_is_named(tmp_path, content, named):
    (tmp_path / "bad.json").write_text(content)
    done = invoke("diff", tmp_path / "bad.json", recorded(tmp_path / "b"))
    assert (done.exit_code, named in done.stderr) == (2, True)
