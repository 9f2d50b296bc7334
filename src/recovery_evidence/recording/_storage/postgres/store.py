"""Records in PostgreSQL rows."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

from ...._util.bounds import (
    MAX_BATCH_ROWS,
    MAX_BULK_WAIT_SECONDS,
    MAX_CONNECTIONS,
    MAX_SCHEMA_BYTES,
)
from ...._util.checks import check_text
from ... import _process
from ..._core.machine import MAYBE_LOST, NEW
from ..._core.model import Event, EventName, OperationState, Record, Stored, StoredEvent
from ..._errors import JournalError
from .. import rows
from ..protocol import OPEN_MODES, WHY_CLOSED, Entry, Mode, Standing, new_step_id, stamp, takes_step
from .address import Address
from .bulk import BulkSql, fill_values
from .connection import Connection, Fault, ReadOnly, Rows
from .format import EVENT_FIELDS, Sql
from .head import FAILED_OVER, Head, as_array, check_takes_writes, decode
from .pool import Pool
from .schema import (
    ON_A_STANDBY,
    check_timeline_is_readable,
    find_or_create,
    in_transaction,
)

_T = TypeVar("_T")

_IF_OPEN, _IN_ANY_MODE = {"modes": as_array(OPEN_MODES)}, {"modes": as_array(list(Mode))}


class PostgresStore:
    def __init__(
        self,
        url: str,
        schema: str,
        create: bool,
        trust_failover: bool,
        prepare: bool,
        first_mode: Mode = Mode.LIVE,
        connections: int = 1,
    ) -> None:
        address = Address(url)
        check_text("schema", schema, MAX_SCHEMA_BYTES, 1)
        if "\0" in schema or len(schema.encode()) > MAX_SCHEMA_BYTES:
            raise ValueError(f"schema: expected at most {MAX_SCHEMA_BYTES} bytes, and no NUL")
        if type(connections) is not int or not 1 <= connections <= MAX_CONNECTIONS:
            raise ValueError(f"connections: expected a whole number from 1 to {MAX_CONNECTIONS}")
        self.threads = connections
        self.location = f"{address}#{schema}"
        # The checks in `testing` pickle this, to send it from a fork to its parent through a
        # private pipe. It holds the password, so nothing may store or log it.
        self.reopen = partial(PostgresStore, url, schema, False, trust_failover, prepare)
        self._sql = Sql(schema, trust_failover, prepare, first_mode.value)
        self._bulk = BulkSql(self._sql)
        self._pool = Pool(address, connections)
        self._head = Head(self._sql)
        if not trust_failover:
            self._use(partial(check_timeline_is_readable, self._sql))
        self._use(partial(find_or_create, self._sql, schema, create))
        self._use(self._head.read)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a PostgresJournal cannot be pickled, since the pickle would hold its password: "
            "open one in each process"
        )

    def close(self) -> None:
        self._pool.close()

    # Reading.

    def read(self, name: str) -> Stored:
        return self._use(lambda connection: self._read(connection, name)[0])

    def _read(self, connection: Connection, name: str) -> tuple[Stored, rows.Row]:
        row = self._head.ask(connection, self._sql.read, {"name": name})
        if row["name"] is not None:
            return decode(f"operation {name!r}", rows.to_stored, row, row["now"]), row
        is_whole = row["mode"] is Mode.LIVE and not row["failed_over"]
        return Stored(NEW if is_whole else MAYBE_LOST), row

    def events(self, name: str) -> list[StoredEvent]:
        def read(connection: Connection) -> list[StoredEvent]:
            found = connection.run(self._sql.events, {"name": name})
            return [decode(f"operation {name!r}", rows.to_event, row) for row in found]

        return self._use(read)

    def scan(
        self, state: OperationState | None, start: str = ""
    ) -> Iterator[tuple[str, str | None]]:
        statement = {None: self._sql.scan, OperationState.COMPLETED: self._sql.scan_completed}.get(
            state, self._sql.scan_unfinished
        )

        def read_page(connection: Connection) -> Rows:
            return connection.run(statement, {"name": start, "state": state and state.value})

        while page := self._use(read_page):
            for row in page:
                yield row["name"], row["intent"]
            if len(page) < MAX_BATCH_ROWS:
                return
            start = page[-1]["name"] + "\0"  # the least name that is greater

    def counts(self) -> dict[OperationState, int]:
        def count(connection: Connection) -> dict[OperationState, int]:
            return {
                decode("its list of states", OperationState, row["state"]): row["count"]
                for row in connection.run(self._sql.counts)
            }

        return self._use(count, MAX_BULK_WAIT_SECONDS)

    # Writing.

    def swap(
        self, name: str, before: Stored, record: Record, event: Event, synced: bool
    ) -> Stored | None:
        # If the server crashes and comes back in the middle of a restore, the restore goes on. It
        # would never notice that an unsynced quarantine had been lost.
        synced = synced or event.name == "restored"
        step_id = new_step_id()
        values = _values(name, stamp(before, record, event, step_id, 0.0), event)
        statement, is_new = self._sql.update, None
        if before.changed_at is None:  # an unknown name, whose record depends on the mode
            statement, is_new = self._sql.insert, before.record.state is OperationState.READY
        modes, was_sent = _modes_for(event.name, is_new), False
        values.update(before_step=before.step_id, synced=synced, modes=modes, not_after=math.inf)

        def write(connection: Connection) -> float | None:
            nonlocal was_sent
            may_have_landed, was_sent = was_sent, True
            # A claim can be delayed until its caller has given up. It would then have no owner, so
            # the server is told when to stop accepting it.
            if event.name == "started":
                values["not_after"] = connection.deadline + self._head.clock_offset
            row = self._head.write(connection, statement, values)
            # A repeat writes nothing if an earlier try, whose reply was lost, has landed. Only now
            # can that be looked up: the repeat has waited for any try that was still running.
            if row["written_at"] is None and may_have_landed:
                row = self._head.write(connection, self._sql.find_step, values | _IN_ANY_MODE)
            if row["written_at"] is None and not takes_step(row["mode"], event):
                raise Fault(WHY_CLOSED[row["mode"]])
            written_at: float | None = row["written_at"]
            return written_at

        # A claim that fails costs nothing. A later step that fails can strand an attempt.
        if (now := self._use(write, patient=event.name != "started")) is None:
            return None
        return stamp(before, record, event, step_id, now, seen_synced=synced)

    def confirm(self, name: str, stored: Stored) -> bool:
        def confirm(connection: Connection) -> bool:
            if stored.seen_synced:
                current, row = self._read(connection, name)
                if row["is_standby"]:  # it may not have heard yet that the owner was fenced
                    raise ReadOnly(ON_A_STANDBY)
                is_current = current.revision == stored.revision
            else:
                values = {"name": name, "step": stored.step_id, "synced": True}
                row = self._head.write(connection, self._sql.confirm, values | _IF_OPEN)
                is_current = row["written_at"] is not None
            check_takes_writes(row, OPEN_MODES)
            return is_current

        return self._use(confirm, patient=True)

    def prune(self, age_seconds: float, forget: bool) -> int:
        cutoff = self._use(self._head.read)["now"] - age_seconds
        statement, after, count = self._sql.forget if forget else self._sql.empty, "", 0

        def prune_page(connection: Connection) -> rows.Row:
            values = {"after": after, "cutoff": cutoff, "step": new_step_id(), "synced": True}
            row = self._head.write(connection, statement, values | _IF_OPEN)
            check_takes_writes(row, OPEN_MODES)
            return row

        while (page := self._use(prune_page))["last"] is not None:
            after, count = page["last"], count + page["pruned"]
        return count

    def change_mode(self, mode: Mode, allowed: Collection[Mode]) -> None:
        allowed = set(allowed)

        def change(connection: Connection) -> None:
            connection.script(self._sql.lock)  # waits for every write in flight
            head = self._head.read(connection)
            if mode is Mode.RESTORING:  # a restore is what a failover calls for
                head["failed_over"] = False
            check_takes_writes(head, allowed)
            connection.run(self._sql.accept_timeline)
            connection.run(self._sql.set_mode, {"mode": mode.value})
            allowed.add(mode)  # if the commit's reply is lost, the next try finds this mode

        self._use(lambda connection: in_transaction(connection, partial(change, connection)))

    # Listing and moving.

    def page(self, state: OperationState | None, start: str, histories: bool) -> list[Entry]:
        statement = {
            None: self._bulk.page,
            OperationState.COMPLETED: self._bulk.page_completed,
        }.get(state, self._bulk.page_unfinished)

        def read(connection: Connection) -> list[Entry]:
            entries = {}
            for row in connection.run(statement, {"name": start, "state": state and state.value}):
                stored = decode(f"operation {row['name']!r}", rows.to_stored, row, row["now"])
                entries[row["name"]] = Entry(row["name"], stored, [])
            if histories and entries:
                names = {"name": start, "last": max(entries)}
                for row in connection.run(self._bulk.events, names):
                    if entry := entries.get(row["name"]):
                        entry.events.append(decode(f"operation {entry.name!r}", rows.to_event, row))
            return list(entries.values())

        return self._use(read, MAX_BULK_WAIT_SECONDS if histories else None)

    def standing(self) -> Standing:
        return self._use(self._standing)

    def _standing(self, connection: Connection) -> Standing:
        row = self._head.ask(connection, self._bulk.standing)
        fault = FAILED_OVER if row["failed_over"] else None
        return Standing(row["mode"], row["copy_id"], row["last_name"], fault)

    def swap_standing(self, before: Standing, mode: Mode, copy_id: str | None) -> bool:
        is_swapped = False

        def swap(connection: Connection) -> None:
            nonlocal is_swapped
            connection.script(self._sql.lock)  # waits for every write in flight
            found = self._standing(connection)
            if found.fault:
                raise Fault(found.fault)
            if is_swapped := found.allows(before, mode, copy_id):
                connection.run(self._sql.accept_timeline)
                connection.run(self._bulk.set_standing, {"mode": mode.value, "copy_id": copy_id})

        self._use(lambda connection: in_transaction(connection, partial(swap, connection)))
        return is_swapped

    def fill(self, copy_id: str | None, entries: list[Entry]) -> bool:
        values = {"copy_id": copy_id, "synced": True, "modes": as_array([Mode.FILLING])}
        values |= fill_values(entries)

        def write(connection: Connection) -> rows.Row:
            return self._head.write(connection, self._bulk.fill, values)

        return bool(self._use(write, MAX_BULK_WAIT_SECONDS)["is_stored"])

    # Shared.

    def _use(
        self, work: Callable[[Connection], _T], seconds: float | None = None, patient: bool = False
    ) -> _T:
        try:
            return self._pool.use(work, seconds, patient)
        except Fault as fault:
            raise JournalError(f"journal {self.location!r}: {fault}") from None


def _values(name: str, after: Stored, event: Event) -> dict[str, Any]:
    """The parameters of a step. The server fills in its time."""
    noted = StoredEvent(event, event.late or after.record.claim, 0.0, _process.host, _process.pid)
    columns = rows.from_event(name, after.steps, noted)
    values = rows.from_stored(name, after)
    for column, field in EVENT_FIELDS.items():
        values[field] = columns[column]
    return values


@cache
def _modes_for(event: EventName, is_new: bool | None) -> str:
    """The modes in which the journal may take this step.

    For a name with no row, `is_new` says what the step assumed. Such a name is new in a live
    journal, but may have been lost from a restored one. It is None for a name that has a row.
    """
    modes = [mode for mode in Mode if takes_step(mode, Event(event))]
    return as_array([mode for mode in modes if is_new in (None, mode is Mode.LIVE)])
