"""The journal file's format, and the SQL that reads and writes it.

`operations` holds each name's current record, and `events` the steps that led to it. `journal`
has one row, whose first column is the journal's mode. Releases before 0.4 stored that row twice in
a retired journal. `inline.py` explains the columns from `host` to `completed_at`.

Format 2 adds columns, which are NULL in the rows that format 1 wrote. In format 3, `details` can
say how a receipt is to be read. An upgrade rewrites no row, so its time does not grow with the
journal, and `rows.py` reads the rows of every format.
"""

FORMAT = 3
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
# For each earlier format, the statements that lead to the next one.
UPGRADES = {
    1: (
        *(
            f"ALTER TABLE operations ADD COLUMN {name} {kind}"
            for name, kind in ADDED_COLUMNS.items()
        ),
        "ALTER TABLE events ADD COLUMN category TEXT",
        "ALTER TABLE journal ADD COLUMN copy_id TEXT",
    ),
    # A worker of 0.2 or 0.3 checks the format only when it opens the file. But it needs this
    # column to claim, mark or replay, so the new name also stops one that has the file open.
    2: ("ALTER TABLE journal RENAME COLUMN restored TO mode",),
}


def upgrade_from(found: int) -> list[str]:
    statements = [each for older in range(found, FORMAT) for each in UPGRADES[older]]
    return [*statements, f"PRAGMA user_version = {FORMAT}"]


SCHEMA = (*_FORMAT_1, *upgrade_from(1))

FETCH = "SELECT * FROM journal LEFT JOIN operations ON name = ?"
FETCH_EVENTS = "SELECT * FROM events WHERE name = ? AND revision <= ? ORDER BY revision"
FETCH_MODE = "SELECT * FROM journal"
SET_MODE = "UPDATE journal SET mode = ?"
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

# The statements below work on many operations at once: to list, prune and move them.
_SCAN = "SELECT name, intent FROM operations WHERE name >= :start AND {} ORDER BY name LIMIT :rows"
SCAN = _SCAN.format("(:state IS NULL OR state = :state)")
SCAN_UNFINISHED = _SCAN.format("state = :state AND state != 'completed'")


_PAGE = "SELECT * FROM operations WHERE name >= :start AND {} ORDER BY name"
PAGE = _PAGE.format("(:state IS NULL OR state = :state)")
PAGE_UNFINISHED = _PAGE.format("state = :state AND state != 'completed'")

# Format 1 and inline steps leave a row's owner and times to its events, which pruning drops.
_EVENTS = "FROM events WHERE events.name = operations.name"
_CHANGED_AT = f"""coalesce(
    changed_at, completed_at, (SELECT at {_EVENTS} ORDER BY revision DESC LIMIT 1))"""
_CLAIM = f"{_EVENTS} AND events.token = operations.token ORDER BY revision LIMIT 1"
_DUE = f"""name > :after AND name <= :last AND state = 'completed' AND (:forget OR revision > 0)
    AND {_CHANGED_AT} < :before"""

BATCH_END = """SELECT max(name) FROM (
    SELECT name FROM operations WHERE name > :after ORDER BY name LIMIT :rows)"""
# Format 1 has no column `changed_at`, so this read adds an empty one. In later formats the real
# column comes first, and is the one that is used.
ANY_DUE = f"""SELECT 1 FROM (SELECT *, NULL AS changed_at FROM operations) AS operations
    WHERE {_DUE} LIMIT 1"""
FORGET = f"DELETE FROM operations WHERE {_DUE}"
EMPTY = f"""UPDATE operations SET
        revision = 0, step = random() & {2**63 - 1}, receipt = NULL, evidence = NULL,
        changed_at = {_CHANGED_AT},
        claimed_at = coalesce(claimed_at, started_at, (SELECT at {_CLAIM})),
        owner_host = coalesce(owner_host, host, (SELECT events.host {_CLAIM})),
        owner_pid = coalesce(owner_pid, pid, (SELECT events.pid {_CLAIM})),
        host = NULL, pid = NULL, started_at = NULL, marked_at = NULL, completed_at = NULL
    WHERE {_DUE}"""
DROP_LOOSE_EVENTS = """DELETE FROM events WHERE name > :after AND name <= :last AND NOT EXISTS (
    SELECT 1 FROM operations WHERE operations.name = events.name AND operations.revision > 0)"""

FETCH_STANDING = "SELECT *, (SELECT max(name) FROM operations) AS last_name FROM journal"
SET_COPY_ID = "UPDATE journal SET copy_id = ?"
