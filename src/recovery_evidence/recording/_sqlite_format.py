"""The journal file's format, and the SQL that reads and writes it.

`operations` holds each name's current record, and `events` the steps that led to it. Most
operations only start, mark and complete. Those three plain steps are kept as times in the
operation's own row, which makes each a single narrow write. Any other step first moves them to
`events`.
"""

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"RcEv")
PAGE_BYTES = 1024  # a step changes one short row, and a commit writes whole pages

SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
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

# Each of these changes one row if the writer guessed the record right, and none if not.
PLAIN_START = """INSERT INTO operations (
        revision, state, attempt, marked, happened,
        started_at, name, token, scope, intent, host, pid
    ) SELECT 1, 'running', 1, 0, 0, ?, ?, ?, ?, ?, ?, ? WHERE (SELECT restored FROM journal) = 0
    ON CONFLICT DO NOTHING"""
PLAIN_MARK = """UPDATE operations SET revision = 2, marked = 1, marked_at = ?
    WHERE name = ? AND token = ? AND revision = 1"""
PLAIN_COMPLETE = """UPDATE operations
    SET revision = 3, state = 'completed', happened = 1, completed_at = ?
    WHERE name = ? AND token = ? AND revision = 2"""

FETCH = "SELECT * FROM journal LEFT JOIN operations ON name = ?"
FETCH_EVENTS = "SELECT * FROM events WHERE name = ? ORDER BY revision"
PUT = (
    "REPLACE INTO operations VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL, NULL, NULL)"
)
PUT_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
SET_RESTORED = "UPDATE journal SET restored = ?"

ALL_UNFINISHED = "SELECT name FROM operations WHERE state != 'completed'"
_SCAN = "SELECT name, intent FROM operations WHERE name > :after AND {} ORDER BY name LIMIT :rows"
SCAN = _SCAN.format("(:state IS NULL OR state = :state)")
SCAN_UNFINISHED = _SCAN.format("state = :state AND state != 'completed'")
