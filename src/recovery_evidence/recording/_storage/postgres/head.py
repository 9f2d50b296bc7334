"""Running the statements whose answer starts with the *head*: the one row of the table `journal`.

The head holds the journal's format and mode, the server's clock, and whether the server has failed
over. It comes back with each read and write, so checking it costs no round trip.
"""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

from .. import rows
from ..protocol import WHY_CLOSED, Mode
from .connection import NO_VALUES, Connection, Fault, Statement, Values
from .format import FORMAT, Sql
from .schema import check_format, in_transaction

_T = TypeVar("_T")

FAILED_OVER = (
    "the server's timeline has changed, so it may be a promoted replica that lacks marks: stop the "
    "workers and the old primary, call restored(), withdraw the names that were lost, and only "
    "then call release(); if the change lost nothing, as with pg_upgrade, the manual's page on "
    "restoring has the statement that accepts it"
)


class Head:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        # The server's clock less our monotonic one. It errs low, by the time that a reply travels.
        self.clock_offset = 0.0

    def read(self, connection: Connection) -> dict[str, Any]:
        return self.ask(connection, self._sql.head)

    def ask(
        self, connection: Connection, statement: Statement, values: Values = NO_VALUES
    ) -> dict[str, Any]:
        """Run a statement, and give its one row once the head in it has been checked."""
        found = connection.run(statement, values)
        if not found:
            raise Fault("its own record is corrupt (it is missing)")
        row = found[0]
        check_format(row["format"])
        row["mode"] = decode("its own record", Mode, row["mode"])
        self.clock_offset = row["now"] - time.monotonic()
        return row

    def write(self, connection: Connection, statement: Statement, values: Values) -> rows.Row:
        """Run a statement that changes nothing unless the journal's mode is in its `modes`."""
        row = self.ask(connection, statement, values)
        # A journal takes no write until it has this format and a timeline. No timeline is stored
        # as long as only workers with `trust_failover` have used it.
        if row["format"] != FORMAT or row["failed_over"] is None:
            in_transaction(connection, partial(self._bring_up_to_date, connection))
            row = self.ask(connection, statement, values)
        if row["failed_over"] is not False:
            raise Fault(FAILED_OVER)
        return row

    def _bring_up_to_date(self, connection: Connection) -> None:
        connection.script(self._sql.lock)  # waits for every write in flight
        head = self.read(connection)
        if head["format"] != FORMAT:
            connection.run(self._sql.upgrade)
        if head["failed_over"] is None:
            connection.run(self._sql.accept_timeline)


def as_array(modes: Collection[Mode]) -> str:
    """The text of a statement's parameter `modes`."""
    return "{" + ",".join(str(mode.value) for mode in modes) + "}"


def check_takes_writes(head: rows.Row, modes: Collection[Mode]) -> None:
    if head["failed_over"]:
        raise Fault(FAILED_OVER)
    if head["mode"] not in modes:
        raise Fault(WHY_CLOSED[head["mode"]])


def decode(what: str, convert: Callable[..., _T], *arguments: object) -> _T:
    """Call `convert` on something that was stored, and report damage to it as a fault."""
    try:
        return convert(*arguments)
    except rows.DAMAGE as error:
        raise Fault(f"{what} is corrupt ({error})") from error
