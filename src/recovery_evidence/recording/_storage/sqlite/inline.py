"""The three events that live in an operation's own row.

Most operations only start, mark and complete. Those steps are kept as three times in the row,
with the owner's `host` and `pid`, which makes each a single narrow write. Any other step first
moves them to the `events` table.
"""

import sqlite3

from ... import _process
from ..._core.machine import NEW
from ..._core.model import Event, Stored, StoredEvent
from .. import rows

_EVENTS = ("started", "marked", "completed")

# Each of these changes one row if the writer knew the record and the journal is live.
_LIVE = "(SELECT mode FROM journal) = 0"
_START = f"""INSERT INTO operations (
        revision, state, attempt, marked, happened,
        name, step, started_at, token, scope, intent, host, pid, lease
    ) SELECT 1, 'running', 1, 0, 0, ?, ?, ?, ?, ?, ?, ?, ?, ? WHERE {_LIVE}
    ON CONFLICT DO NOTHING"""
_UNCHANGED = f"name = ? AND step = ? AND started_at IS NOT NULL AND {_LIVE}"
_MARK = f"""UPDATE operations SET revision = 2, marked = 1, step = ?, marked_at = ?, details = ?
    WHERE {_UNCHANGED}"""
_COMPLETE = f"""UPDATE operations SET revision = 3, state = 'completed', happened = 1,
    step = ?, completed_at = ?, details = ?, receipt = ? WHERE {_UNCHANGED}"""


def write(db: sqlite3.Connection, name: str, before: Stored, after: Stored, event: Event) -> bool:
    """Store a step in one statement, without reading first. False if it needs a transaction."""
    record, claim, stamp = after.record, after.record.claim, (after.step_id, after.changed_at)
    if claim is None or claim.pid != _process.pid or event.category is not None:
        return False
    values: tuple[object, ...]
    match before.steps, event.name:
        case 0, "started" if before.record is NEW:
            owner = (claim.token, claim.scope, claim.intent, claim.host, claim.pid)
            statement, values = _START, (name, *stamp, *owner, claim.lease_seconds)
        case 1, "marked":
            statement, values = _MARK, (*stamp, rows.details_of(record), name, before.step_id)
        case 2, "completed":
            result = rows.details_of(record), record.receipt_text
            statement, values = _COMPLETE, (*stamp, *result, name, before.step_id)
        case _:
            return False
    return db.execute(statement, values).rowcount == 1


def events(row: rows.Row) -> list[StoredEvent]:
    bare = {**row, "text": None, "evidence": None, "category": None}
    return [
        rows.to_event(bare | {"event": name, "at": at})
        for name in _EVENTS
        if (at := row[f"{name}_at"]) is not None
    ]
