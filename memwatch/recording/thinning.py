"""Shrinks a recording by merging its older rows, in SQL so that no row passes through Python."""

from __future__ import annotations

import sqlite3
from typing import NamedTuple


class _Rule(NamedTuple):
    """Says how the rows of one table are merged."""

    table: str
    #: Rows form a group if they lie in one window of time and agree in these columns.
    series: str
    #: Each of these is a sort order. The first row of a group in any of them is kept.
    keep: tuple[str, ...]
    #: For these columns, a kept row gets this SQL aggregate over its whole group.
    merged: dict[str, str]


_RULES = (
    # The highest sample has the peak, and growth is judged by the lowest.
    _Rule("samples", "device", ("total_bytes DESC, in_use_bytes DESC", "in_use_bytes"), {}),
    _Rule(
        "phases",
        "name, device",
        ("peak_bytes DESC",),
        {"seconds": "SUM", "count": "SUM", "rise_bytes": "MAX"},
    ),
    _Rule("events", "kind", ("time",), {"count": "SUM", "nbytes": "SUM"}),
)
# A table with fewer rows is left whole, so that rare events outlast any number of steps.
_FEW_ROWS = 64


def thin(db: sqlite3.Connection) -> None:
    """Roughly halves the larger tables. The newest quarter of each stays as it is."""
    counts = {rule.table: db.execute(f"SELECT COUNT(*) FROM {rule.table}").fetchone()[0] for rule in _RULES}
    for rule in _RULES:
        if counts[rule.table] > max(_FEW_ROWS, max(counts.values()) // 16):
            _thin_table(db, rule, counts[rule.table])


def _thin_table(db: sqlite3.Connection, rule: _Rule, rows: int) -> None:
    table = rule.table
    (first,) = db.execute(f"SELECT MIN(time) FROM {table}").fetchone()
    (cutoff,) = db.execute(
        f"SELECT time FROM {table} ORDER BY time LIMIT 1 OFFSET {rows * 3 // 4}"
    ).fetchone()
    (series,) = db.execute(f"SELECT COUNT(*) FROM (SELECT DISTINCT {rule.series} FROM {table})").fetchone()
    seconds = max(cutoff - first, 1e-6) / max(1, rows // 4 // series // len(rule.keep))
    columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
    merged = ", ".join(
        f"{rule.merged[column]}({column}) OVER merged AS {column}" if column in rule.merged else column
        for column in columns
    )
    is_first = " OR ".join(f"ROW_NUMBER() OVER (merged ORDER BY {order}) = 1" for order in rule.keep)
    db.execute(
        f"""CREATE TEMP TABLE thinned AS
        SELECT {", ".join(columns)} FROM (
            SELECT {merged}, {is_first} AS stays
            FROM {table} WHERE time < :cutoff
            WINDOW merged AS (PARTITION BY {rule.series}, CAST((time - :first) / :seconds AS INTEGER))
        ) WHERE stays UNION ALL SELECT * FROM {table} WHERE time >= :cutoff ORDER BY time""",
        {"first": first, "cutoff": cutoff, "seconds": seconds},
    )
    # The table is written afresh, since deleting rows in place would leave pages half full and free none.
    db.execute(f"DELETE FROM {table}")
    db.execute(f"INSERT INTO {table} SELECT * FROM thinned")
    db.execute("DROP TABLE thinned")
