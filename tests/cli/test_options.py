import pytest

from memwatch import __version__
from tests.support.commands import invoke


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--memory-budget=lots", "--memory-budget"),
        ("--memory-budget=0", "not a size that a device could have"),
        ("--mem-fraction-static=1.5", "at most 1"),
    ],
)
def test_a_bad_budget_is_refused(tmp_path, option, named):
    done = invoke("plan", tmp_path, option)
    assert (done.exit_code, named in done.stderr) == (2, True)


def test_version():
    assert invoke("--version").stdout == f"memwatch {__version__}\n"
