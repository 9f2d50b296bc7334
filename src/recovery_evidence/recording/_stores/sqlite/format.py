"""The journal file's format, and the SQL that reads and writes it.

`operations` holds each name's current record, and `events` the steps that led to it. `journal`
has one row, whose `restored` is the journal's mode; `bulk.py` says why a retired one has it twice.
`inline.py` explains the columns from `host` to `completed_at`.

Format 2 only adds columns to format 1. They are NULL in the rows that format 1 wrote. A worker of
format 1 that still has the file open can take inline steps, which mean the same in both formats.
Its other writes list too few values, and fail.
"""

FORMAT = 2
READABLE_FORMATS = (1, 2)
APPLICATION_ID = int.from_bytes(b"RcEv")
PAGE_BYTES = 1024  # a step changes one short row, and a commit writes whole pages

_FORMAT_1 = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    "CREATE TABLE journal (restored INTEGER NOT NULL)",
    "INSERT INTO journal VALUES (0)",
    """CREATE TABLE operations (
        name TEXT PRIMARY KEY, revision INTEGER NOT NULL, state TEXT NOT NULL,
        attempt INTEGER, scope TEXT, intent TEXT, token INTEGER,
        marked INTEGER NOT NULL, happened INTEGER NOT NULL, receipt TEXT, evidence TEXT,
        host TEXT, pid INTEGER, started_at REAL, marked_at REAL, completed_at REAL
    ) WITHOUT ROWID""",
    # Completed operations are nearly all of a journal, and would only slow the index down.
    "CREATE INDEX unfinished ON operations (state, name, intent) WHERE state != 'completed'",
    """CREATE TABLE events (
        name TEXT, revision INTEGER, event TEXT NOT NULL,
        attempt INTEGER, scope TEXT, intent TEXT, token INTEGER, text TEXT, evidence TEXT,
        at REAL NOT NULL, host TEXT NOT NULL, pid INTEGER NOT NULL,
        PRIMARY KEY (name, revision)
    ) WITHOUT ROWID""",
)
ADDED_COLUMNS = {
    "step": "INTEGER",
    "lease": "REAL",
    "details": "TEXT",
    "owner_host": "TEXT",
    "owner_pid": "INTEGER",
    "claimed_at": "REAL",
    "changed_at": "REAL",
}
UPGRADE = (
    *(f"ALTER TABLE operations ADD COLUMN {name} {kind}" for name, kind in ADDED_COLUMNS.items()),
    "ALTER TABLE events ADD COLUMN category TEXT",
    "ALTER TABLE journal ADD COLUMN copy_id TEXT",
    f"PRAGMA user_version = {FORMAT}",
)
SCHEMA = (*_FORMAT_1, *UPGRADE)

FETCH = "SELECT * FROM journal LEFT JOIN operations ON name = ?"
FETCH_EVENTS = "SELECT * FROM events WHERE name = ? AND revision <= ? ORDER BY revision"
FETCH_MODE = "SELECT restored FROM journal"
SET_MODE = "UPDATE journal SET restored = ?"
COUNTS = "SELECT state, count(*) FROM operations GROUP BY state"

PUT = """REPLACE INTO operations (
        name, revision, state, attempt, scope, intent, token, marked, happened, receipt, evidence,
        step, lease, details, owner_host, owner_pid, claimed_at, changed_at
    ) VALUES (
        :name, :revision, :state, :attempt, :scope, :intent, :token, :marked, :happened, :receipt,
        :evidence, :step, :lease, :details, :owner_host, :owner_pid, :claimed_at, :changed_at
    )"""
PUT_EVENT = """INSERT INTO events VALUES (
        :name, :revision, :event, :attempt, :scope, :intent, :token, :text, :evidence,
        :at, :host, :pid, :category
    )"""
HAS = "SELECT 1 FROM operations WHERE name = ?"

_SCAN = "SELECT name, intent FROM operations WHERE name >= :start AND {} ORDER BY name LIMIT :rows"
SCAN = _SCAN.format("(:state IS NULL OR state = :state)")
SCAN_UNFINISHED = _SCAN.format("state = :state AND state != 'completed'")
