from pathlib import Path

from memwatch_cli import reference


def test_the_command_reference_is_current():
    page = Path(__file__).parents[2] / "docs/cli.md"
    assert page.read_text(encoding="utf-8") == reference.markdown(), f"Run `{reference.REGENERATE}`."
