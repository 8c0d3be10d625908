"""The tables of a recording. A change here needs a new `FORMAT` and a migration in the reader."""

FORMAT = 1
APPLICATION_ID = 0x4D454D57  # "MEMW"
SUFFIX = ".sqlite"
DEFAULT_MAX_BYTES = 16 << 20

CREATE = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE process (id INTEGER PRIMARY KEY CHECK (id = 1), info TEXT NOT NULL);
CREATE TABLE samples (
    time REAL NOT NULL, device TEXT NOT NULL, total_bytes INTEGER, in_use_bytes INTEGER NOT NULL,
    phase TEXT, ledger TEXT NOT NULL, counters TEXT NOT NULL
);
CREATE TABLE phases (
    time REAL NOT NULL, name TEXT NOT NULL, device TEXT NOT NULL, seconds REAL NOT NULL,
    count INTEGER NOT NULL, peak_bytes INTEGER, rise_bytes INTEGER, startup INTEGER NOT NULL,
    shape TEXT NOT NULL
);
CREATE TABLE events (
    time REAL NOT NULL, kind TEXT NOT NULL, count INTEGER NOT NULL, nbytes INTEGER, message TEXT NOT NULL
);
COMMIT;
"""
