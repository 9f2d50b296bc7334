"""Records in SQLite rows."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import _machine, _process
from . import _sqlite_format as sql
from . import _sqlite_rows as rows
from ._errors import AttemptRefusedError, StateConflictError
from ._model import (
    COMPLETED,
    RUNNING,
    Event,
    OperationState,
    Record,
    Step,
)
from ._sqlite_file import JournalFile
from ._store import A, Change, Stamped

_PAGE_ROWS = 500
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
        return self._record(self._file.use(self._fetch, name))

    def apply(self, name: str, step: Callable[[Record, A], Step], argument: A) -> Change:
        return self._file.use(self._apply_plain, name, step, argument) or self._file.use(
            self._apply_any, name, step, argument
        )

    def _apply_any(
        self, db: sqlite3.Connection, name: str, step: Callable[[Record, A], Step], argument: A
    ) -> Change:
        # Syncing is chosen outside a transaction, so the step runs first and the transaction
        # checks that it still applies. Each repeat means that another writer made progress.
        while True:
            row = self._fetch(db, name)
            before = self._record(row)
            after, event = step(before, argument)
            if event is None:  # such as a second mark, which relies on the first
                self._file.check_still_there()
                return before, after, None
            self._file.prepare_commit(db, synced=event.name not in _UNSYNCED)
            db.execute("BEGIN IMMEDIATE")
            if self._fetch(db, name) == row:
                rows.write(db, name, row, after, event)
                db.execute("COMMIT")
                self._file.confirm_commit()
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
        if event is None or claim is None or event.name != rows.PLAIN_EVENTS[revision]:
            return None
        values: tuple[object, ...] = (time.time(), name, claim.token)
        if revision == 0:
            values += (claim.scope, claim.intent, _process.host, _process.pid)
        self._file.prepare_commit(db, synced=event.name not in _UNSYNCED)
        if db.execute(_PLAIN_WRITES[revision], values).rowcount != 1:
            return None
        self._file.confirm_commit()
        if after.state is RUNNING:
            self._plain[name] = after, revision + 1
        return before, after, event

    def events(self, name: str) -> list[Stamped]:
        # In this order, a step in between moves plain events from one read into the next.
        head = self._file.use(self._fetch, name)
        later = self._file.use(_query, sql.FETCH_EVENTS, (name,))
        with self._decoding(name):
            return [rows.stamped(row) for row in later] or rows.plain_events(head)

    def scan(self, state: OperationState | None) -> Iterator[tuple[str, str | None]]:
        query = sql.SCAN if state in (None, COMPLETED) else sql.SCAN_UNFINISHED
        values = {"after": "", "state": None if state is None else state.value, "rows": _PAGE_ROWS}
        while page := self._file.use(_query, query, values):
            for name, intent in page:
                if type(name) is not str or name <= str(values["after"]):
                    raise self._file.error("its list of names is corrupt")
                yield name, intent
            if len(page) < _PAGE_ROWS:
                return
            values["after"] = name

    def restore(self) -> list[tuple[str, Record, Record, Event]]:
        return self._file.use(self._set_restored, True)

    def release(self) -> None:
        self._file.use(self._set_restored, False)

    def _set_restored(
        self, db: sqlite3.Connection, restored: bool
    ) -> list[tuple[str, Record, Record, Event]]:
        changes = []
        self._file.prepare_commit(db, synced=True)
        db.execute("BEGIN IMMEDIATE")
        db.execute(sql.SET_RESTORED, (restored,))
        for (name,) in _query(db, sql.ALL_UNFINISHED, ()) if restored else ():
            row = self._fetch(db, name)
            before = self._record(row)
            after, event = _machine.restore(before)
            if event is not None:
                rows.write(db, name, row, after, event)
                changes.append((name, before, after, event))
        db.execute("COMMIT")
        self._file.confirm_commit()
        return changes

    def _fetch(self, db: sqlite3.Connection, name: str) -> sqlite3.Row:
        found = _query(db, sql.FETCH, (name,))
        if len(found) != 1:
            raise self._file.error("its own record is corrupt")
        return found[0]

    def _record(self, row: sqlite3.Row) -> Record:
        with self._decoding(row[1]):
            return rows.record(row)

    @contextmanager
    def _decoding(self, name: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            raise self._file.error(f"operation {name!r} is corrupt ({error})") from error


def _query(db: sqlite3.Connection, query: str, values: Any) -> list[sqlite3.Row]:
    return db.execute(query, values).fetchall()
