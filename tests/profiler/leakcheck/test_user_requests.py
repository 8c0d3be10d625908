"""The file of a user's own requests."""

import pytest

from memwatch.errors import MemwatchError
from memwatch.leakcheck.user_requests import read_user_requests


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"url": "/sleep", "body": {}}', "line 2: its url"),
        ('{"a": 1}', "line 2: it has none"),
        ("[]", "line 2: it is not an object"),
        ("{", "line 2"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, named):
    (tmp_path / "own.jsonl").write_text(f'{{"prompt": "a"}}\n{line}')
    with pytest.raises(MemwatchError, match=named):
        read_user_requests(tmp_path / "own.jsonl")
