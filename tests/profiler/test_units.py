"""Parsing sizes."""

import pytest

from memwatch.units import GIB, parse_bytes


def test_sizes_as_people_write_them():
    assert [parse_bytes(text) for text in ("2GiB", "2 gib", "2Gi", "2g", "2048MiB", "2147483648")] == [
        2 * GIB
    ] * 6
    assert [parse_bytes(text) for text in ("40GB", "1.5KiB", "12 bytes")] == [40 * 10**9, 1536, 12]
    for text in ("", "GiB", "-1GiB", "2 GiBs", "1e9", "nan", "9" * 400):
        with pytest.raises(ValueError, match="not a size"):
            parse_bytes(text)
