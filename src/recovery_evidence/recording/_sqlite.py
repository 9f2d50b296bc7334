"""Records in SQLite rows."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator

from .. import InterruptionEvidence, RetryDisposition, decide, wire
from . import _machine, _process
from . import _sqlite_format as sql
from ._errors import AttemptRefusedError, JournalError, StateConflictError
from ._model import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    Claim,
    Event,
    EventName,
    OperationState,
    Record,
    Step,
)
from ._sqlite_file import JournalFile
from ._store import A, Change, Stamped

_PAGE_ROWS = 500
_STATES = {state.value: state for state in OperationState}
_PLAIN_EVENTS: tuple[EventName, ...] = ("started", "marked", "completed")
_PLAIN_WRITES = (sql.PLAIN_START, sql.PLAIN_MARK, sql.PLAIN_COMPLETE)

# Losing one of these to a power cut leaves the operation either untouched or running.
_UNSYNCED = frozenset({"started", "completed", "ended_without_effect"})


class SqliteStore:
    def __init__(self, path: str | os.PathLike[str], create: bool) -> None:
        self._file = JournalFile(path, create)
        self._plain: dict[str, tuple[Record, int]] = {}  # running here, with their revisions

    def close(self) -> None:
        self._file.close()

    def load(self, name: str) -> Record:
        with self._file as db:
            return self._record(self._fetch(db, name))

    def apply(self, name: str, step: Callable[[Record, A], Step], argument: A) -> Change:
        with self._file as db:
            if change := self._apply_plain(db, name, step, argument):
                return change
            # Syncing is chosen outside a transaction, so the step runs first and the transaction
            # checks that it still applies. Each repeat means that another writer made progress.
            while True:
                row = self._fetch(db, name)
                before = self._record(row)
                after, event = step(before, argument)
                if event is None:
                    return before, after, None
                self._file.prepare_commit(db, synced=event.name not in _UNSYNCED)
                db.execute("BEGIN IMMEDIATE")
                if self._fetch(db, name) == row:
                    _write(db, name, row, after, event)
                    db.execute("COMMIT")
                    return before, after, event
                db.execute("ROLLBACK")

    def _apply_plain(
        self, db: sqlite3.Connection, name: str, step: Callable[[Record, A], Step], argument: A
    ) -> Change | None:
        """Take a plain step from a guessed record, without reading. None if that does not fit."""
        before, revision = self._plain.pop(name, (_machine.NEW, 0))
        try:
            after, event = step(before, argument)
        except (AttemptRefusedError, StateConflictError):
            return None
        claim = after.claim
        if event is None or claim is None or event.name != _PLAIN_EVENTS[revision]:
            return None
        values: tuple[object, ...] = (name, claim.token, time.time())
        if revision == 0:
            values += (claim.scope, claim.intent, _process.host, _process.pid)
        self._file.prepare_commit(db, synced=event.name not in _UNSYNCED)
        if db.execute(_PLAIN_WRITES[revision], values).rowcount != 1:
            return None
        if after.state is RUNNING:
            self._plain[name] = after, revision + 1
        return before, after, event

    def events(self, name: str) -> list[Stamped]:
        with self._file as db:
            # In this order, a step in between moves plain events from one read into the next.
            head = self._fetch(db, name)
            rows = db.execute(sql.FETCH_EVENTS, (name,)).fetchall()
        return [
            (
                Event(row["event"], row["text"], self._evidence(row)),
                _claim(row),
                row["at"],
                row["host"],
                row["pid"],
            )
            for row in rows
        ] or _plain_events(head)

    def scan(self, state: OperationState | None) -> Iterator[tuple[str, str | None]]:
        query = sql.SCAN if state in (None, COMPLETED) else sql.SCAN_UNFINISHED
        values = {"after": "", "state": None if state is None else state.value, "rows": _PAGE_ROWS}
        while True:
            with self._file as db:
                page = db.execute(query, values).fetchall()
            yield from page
            if len(page) < _PAGE_ROWS:
                return
            values["after"] = page[-1]["name"]

    def restore(self) -> list[tuple[str, Record, Record, Event]]:
        changes = []
        with self._file as db:
            self._file.prepare_commit(db, synced=True)
            db.execute("BEGIN IMMEDIATE")
            db.execute(sql.SET_RESTORED, (1,))
            for (name,) in db.execute(sql.ALL_UNFINISHED).fetchall():
                row = self._fetch(db, name)
                before = self._record(row)
                after, event = _machine.restore(before)
                if event is not None:
                    _write(db, name, row, after, event)
                    changes.append((name, before, after, event))
            db.execute("COMMIT")
        return changes

    def release(self) -> None:
        with self._file as db:
            self._file.prepare_commit(db, synced=True)
            db.execute(sql.SET_RESTORED, (0,))

    def _fetch(self, db: sqlite3.Connection, name: str) -> sqlite3.Row:
        rows: list[sqlite3.Row] = db.execute(sql.FETCH, (name,)).fetchall()
        if len(rows) != 1:
            raise self._file.error("its own record is corrupt")
        return rows[0]

    def _record(self, row: sqlite3.Row) -> Record:
        if row["name"] is None:
            return _machine.NEW if row["restored"] == 0 else _machine.MAYBE_LOST
        state, evidence = _STATES.get(row["state"]), self._evidence(row)
        marked, happened = row["marked"] != 0, row["happened"] != 0
        if state is READY or state is QUARANTINED:
            safe = evidence is None or decide(evidence) is RetryDisposition.SAFE_TO_RETRY
            if (safe and not happened) is not (state is READY):
                state = None
        if state is None:
            raise self._corrupt("state", row)
        return Record(state, _claim(row), marked, happened, row["receipt"], evidence)

    def _evidence(self, row: sqlite3.Row) -> InterruptionEvidence | None:
        try:
            return None if row["evidence"] is None else wire.loads(row["evidence"])
        except (wire.WireError, TypeError) as error:
            raise self._corrupt("evidence", row) from error

    def _corrupt(self, part: str, row: sqlite3.Row) -> JournalError:
        return self._file.error(f"the {part} of operation {row['name']!r} is corrupt")


def _claim(row: sqlite3.Row) -> Claim | None:
    if row["attempt"] is None:
        return None
    return Claim(row["name"], row["attempt"], row["scope"], row["intent"], row["token"])


def _claim_columns(claim: Claim | None) -> tuple[object, ...]:
    return (None,) * 4 if claim is None else (claim.number, claim.scope, claim.intent, claim.token)


def _plain_events(row: sqlite3.Row) -> list[Stamped]:
    return [
        (Event(name), _claim(row), at, row["host"], row["pid"])
        for name in _PLAIN_EVENTS
        if (at := row[f"{name}_at"]) is not None
    ]


def _write(db: sqlite3.Connection, name: str, row: sqlite3.Row, record: Record, why: Event) -> None:
    revision = (row["revision"] or 0) + 1
    evidence = record.evidence and wire.dumps(record.evidence)
    facts = (record.marked, record.happened, record.receipt, evidence)
    db.execute(sql.PUT, (name, revision, record.state.value, *_claim_columns(record.claim), *facts))
    events = [
        *_plain_events(row),
        (why, why.late or record.claim, time.time(), _process.host, _process.pid),
    ]
    for number, (event, claim, *stamp) in enumerate(events, revision - len(events) + 1):
        evidence = event.evidence and wire.dumps(event.evidence)
        details = (*_claim_columns(claim), event.text, evidence)
        db.execute(sql.PUT_EVENT, (name, number, event.name, *details, *stamp))
