"""Records in SQLite rows."""

import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

from attrs import evolve

from ...._util.bounds import MAX_BATCH_BYTES, MAX_BATCH_ROWS
from ... import _process
from ..._core.machine import MAYBE_LOST, NEW
from ..._core.model import Event, OperationState, Record, Stored, StoredEvent
from .. import rows
from ..protocol import (
    OPEN_MODES,
    USUAL_EVENT_BYTES,
    WHY_CLOSED,
    Entry,
    Mode,
    Standing,
    new_step_id,
    stamp,
    takes_step,
)
from . import format as sql
from . import inline
from .file import JournalFile

_LONGEST_PAUSE_SECONDS = 0.1


class SqliteStore:
    threads = 1  # the file takes one write at a time

    def __init__(
        self, path: str | os.PathLike[str], create: bool, first_mode: Mode = Mode.LIVE
    ) -> None:
        self._file = JournalFile(path, create, first_mode)
        self.location = self._file.path

    def __reduce__(self) -> tuple[object, ...]:
        return SqliteStore, (self.location, False)

    def close(self) -> None:
        self._file.close()

    def read(self, name: str) -> Stored:
        return self._file.use(self._read, name)

    def swap(
        self, name: str, before: Stored, record: Record, event: Event, synced: bool
    ) -> Stored | None:
        return self._file.use(self._swap, name, before, record, event, synced)

    def _swap(
        self,
        db: sqlite3.Connection,
        name: str,
        before: Stored,
        record: Record,
        event: Event,
        synced: bool,
    ) -> Stored | None:
        self._file.prepare_commit(db, synced=synced)
        after = stamp(before, record, event, new_step_id(), time.time())
        if not (self._file.is_upgraded and inline.write(db, name, before, after, event)):
            db.execute("BEGIN IMMEDIATE")
            row = self._fetch(db, name)
            if not takes_step(row["mode"], event):
                raise self._file.error(WHY_CLOSED[row["mode"]])
            # Each replay first tries to claim its name as a new one. The length of the history
            # refutes that guess without decoding the row.
            is_stale = (row["revision"] or 0) != before.steps
            if is_stale or not _is_same(self._decode(db, row), before):
                db.execute("ROLLBACK")
                return None
            self._file.upgrade(db)
            latest = StoredEvent(
                event, event.late or record.claim, after.read_at, _process.host, _process.pid
            )
            _put(db, name, after, [*inline.events(row), latest])
            db.execute("COMMIT")
        self._file.finish_commit(db)
        return after

    def confirm(self, name: str, stored: Stored) -> bool:
        return self._file.use(self._confirm, name, stored)

    def _confirm(self, db: sqlite3.Connection, name: str, stored: Stored) -> bool:
        row = self._fetch(db, name)
        if row["mode"] not in OPEN_MODES:
            raise self._file.error(WHY_CLOSED[row["mode"]])
        self._file.check_still_there()
        return _is_same(self._decode(db, row), stored)

    def events(self, name: str) -> list[StoredEvent]:
        return self._file.use(lambda db: self._events(db, self._fetch(db, name)))

    def scan(
        self, state: OperationState | None, start: str = ""
    ) -> Iterator[tuple[str, str | None]]:
        query = sql.SCAN if state in (None, OperationState.COMPLETED) else sql.SCAN_UNFINISHED
        values = {"start": start, "state": state and state.value, "rows": MAX_BATCH_ROWS}
        while page := self._file.use(_query, query, values):
            for name, intent in page:
                if type(name) is not str or name < str(values["start"]):
                    raise self._file.error("its list of names is corrupt")
                yield name, intent
            if len(page) < MAX_BATCH_ROWS:
                return
            values["start"] = name + "\0"  # the least name that is greater

    def counts(self) -> dict[OperationState, int]:
        with _Decoding(self._file, "its list of states"):
            found = self._file.use(_query, sql.COUNTS, ())
            return {OperationState(state): count for state, count in found}

    def page(self, state: OperationState | None, start: str, histories: bool) -> list[Entry]:
        return self._file.use(self._page, state, start, histories)

    def _page(
        self, db: sqlite3.Connection, state: OperationState | None, start: str, histories: bool
    ) -> list[Entry]:
        query = sql.PAGE if state in (None, OperationState.COMPLETED) else sql.PAGE_UNFINISHED
        entries: list[Entry] = []
        size = 0
        with closing(db.execute(query, {"start": start, "state": state and state.value})) as found:
            for each in found:
                row = {**dict.fromkeys(sql.ADDED_COLUMNS), **each}
                if type(row["name"]) is not str or row["name"] < start:
                    raise self._file.error("its list of names is corrupt")
                events = self._events(db, row) if histories else []
                entries.append(Entry(row["name"], self._decode(db, row), events))
                texts = len(row["receipt"] or "") + len(row["evidence"] or "")
                size += (1 + len(events)) * (USUAL_EVENT_BYTES + texts)
                if len(entries) == MAX_BATCH_ROWS or size > MAX_BATCH_BYTES:
                    break
        return entries

    def prune(self, age_seconds: float, forget: bool) -> int:
        before, count = time.time() - age_seconds, 0
        values = {"before": before, "forget": forget, "after": "", "rows": MAX_BATCH_ROWS}
        if problem := self.standing().why_closed:
            raise self._file.error(problem)
        while last := self._file.use(_query, sql.BATCH_END, values)[0][0]:
            values["last"] = last
            if self._file.use(_query, sql.ANY_DUE, values):
                started = time.monotonic()
                count += self._file.use(self._prune, values)
                # SQLite's lock has no queue. Without a pause between batches, the workers that
                # are waiting for it would never get a turn.
                time.sleep(min(time.monotonic() - started, _LONGEST_PAUSE_SECONDS))
            values["after"] = last
        return count

    def _prune(self, db: sqlite3.Connection, values: dict[str, Any]) -> int:
        self._begin_bulk_write(db, OPEN_MODES)
        count = db.execute(sql.FORGET if values["forget"] else sql.EMPTY, values).rowcount
        db.execute(sql.DROP_LOOSE_EVENTS, values)
        self._commit_bulk_write(db)
        return count

    def change_mode(self, mode: Mode, allowed: Collection[Mode]) -> None:
        def change(db: sqlite3.Connection) -> None:
            self._begin_bulk_write(db, allowed)
            db.execute(sql.SET_MODE, (mode.value,))
            self._commit_bulk_write(db)

        self._file.use(change)

    def standing(self) -> Standing:
        return self._file.use(self._standing)

    def _standing(self, db: sqlite3.Connection) -> Standing:
        found = _query(db, sql.FETCH_STANDING, ())
        return Standing(self._mode(found), dict(found[0]).get("copy_id"), found[0]["last_name"])

    def swap_standing(self, before: Standing, mode: Mode, copy_id: str | None) -> bool:
        return self._file.use(self._swap_standing, before, mode, copy_id)

    def _swap_standing(
        self, db: sqlite3.Connection, before: Standing, mode: Mode, copy_id: str | None
    ) -> bool:
        self._begin_bulk_write(db, tuple(Mode))
        found = self._standing(db)
        is_allowed = found.allows(before, mode, copy_id)
        if is_allowed:
            db.execute(sql.SET_COPY_ID, (copy_id,))
            if mode is not found.mode:  # a file that 0.3 retired has a trigger against this write
                db.execute(sql.SET_MODE, (mode.value,))
        self._commit_bulk_write(db)
        return is_allowed

    def fill(self, copy_id: str | None, entries: list[Entry]) -> bool:
        return self._file.use(self._fill, copy_id, entries)

    def _fill(self, db: sqlite3.Connection, copy_id: str | None, entries: list[Entry]) -> bool:
        self._begin_bulk_write(db, tuple(Mode))
        is_our_copy = self._standing(db)[:2] == (Mode.FILLING, copy_id)
        for entry in entries if is_our_copy else ():
            if not _query(db, sql.HAS, (entry.name,)):
                _put(db, *entry)
        self._commit_bulk_write(db)
        return is_our_copy

    def _begin_bulk_write(self, db: sqlite3.Connection, allowed: Collection[Mode]) -> None:
        """Open a synced transaction. After an error, the file's `use` rolls it back."""
        self._file.prepare_commit(db, synced=True)
        db.execute("BEGIN IMMEDIATE")
        if (mode := self._mode(_query(db, sql.FETCH_MODE, ()))) not in allowed:
            raise self._file.error(WHY_CLOSED[mode])
        self._file.upgrade(db)

    def _commit_bulk_write(self, db: sqlite3.Connection) -> None:
        db.execute("COMMIT")
        self._file.finish_commit(db, large=True)

    def _read(self, db: sqlite3.Connection, name: str) -> Stored:
        return self._decode(db, self._fetch(db, name))

    def _fetch(self, db: sqlite3.Connection, name: str) -> rows.Row:
        """The operation's row with the journal's mode. An unknown name's columns are None."""
        found = _query(db, sql.FETCH, (name,))
        mode = self._mode(found)
        return {**dict.fromkeys(sql.ADDED_COLUMNS), **found[0], "mode": mode}

    def _mode(self, found: list[sqlite3.Row]) -> Mode:
        with _Decoding(self._file, "its own record"):
            (value,) = {row[0] for row in found}
            return Mode(value)

    def _decode(self, db: sqlite3.Connection, row: rows.Row) -> Stored:
        with _Decoding(self._file, f"operation {row.get('name')!r}"):
            if row["name"] is None:
                return Stored(NEW if row["mode"] is Mode.LIVE else MAYBE_LOST)
            if row["changed_at"] is None:
                return _decode_by_events(row, self._events(db, row))
            return rows.to_stored(row, time.time())

    def _events(self, db: sqlite3.Connection, row: rows.Row) -> list[StoredEvent]:
        with _Decoding(self._file, f"operation {row.get('name')!r}"):
            # Another worker may have moved the row's events to the table since we read the row.
            # They are still the same events, so the row's own are used if it has any.
            return inline.events(row) or [
                rows.to_event({"category": None, **each})
                for each in _query(db, sql.FETCH_EVENTS, (row["name"], row["revision"]))
            ]


class _Decoding:
    """Turns an error from decoding a damaged row into a `JournalError`.

    A time limit can raise anything in here. `contextmanager` would assign to that exception's
    `__traceback__`, which fails for a frozen dataclass, so this is a class.
    """

    def __init__(self, file: JournalFile, what: str) -> None:
        self._file = file
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, rows.DAMAGE):
            raise self._file.error(f"{self._what} is corrupt ({error})") from error


def _decode_by_events(row: rows.Row, events: list[StoredEvent]) -> Stored:
    """Decode a row that format 1 or an inline step wrote.

    Such a row lacks the owner and the times, so they are taken from its events.
    """
    own = [each for each in events if each.claim and each.claim.token == row["token"]]
    changed_at = events[-1].at if events else 0.0
    filled = {**row, "changed_at": changed_at}
    if own:
        filled |= {"owner_host": own[0].host, "owner_pid": own[0].pid, "claimed_at": own[0].at}
    if row["step"] is None:
        filled["step"] = (row["token"] or 0) ^ int(changed_at * 1e6)
    stored = rows.to_stored(filled, time.time())
    if any(e.event.name in ("receipt", "late_receipt") and e.event.text is not None for e in own):
        return stored._replace(record=evolve(stored.record, has_own_receipt=True))
    return stored


def _is_same(current: Stored, expected: Stored) -> bool:
    # An unknown name is ready in a live journal, and quarantined in a restored one. Its revision is
    # the same in both, so the states are compared too.
    return current.revision == expected.revision and current.record.state is expected.record.state


def _put(db: sqlite3.Connection, name: str, stored: Stored, newest: list[StoredEvent]) -> None:
    db.execute(sql.PUT, rows.from_stored(name, stored))
    for number, event in enumerate(newest, stored.steps - len(newest) + 1):
        db.execute(sql.PUT_EVENT, rows.from_event(name, number, event))


def _query(db: sqlite3.Connection, query: str, values: Any) -> list[sqlite3.Row]:
    return db.execute(query, values).fetchall()
