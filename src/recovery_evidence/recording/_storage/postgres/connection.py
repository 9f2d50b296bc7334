"""One connection to the server, on which every wait has a deadline.

It uses psycopg's `pq` layer, for three things that a cursor cannot do. A wait ends on time even
if the server is frozen. A prepared statement is named after its text, so a pooler can never run
another client's statement in its place. And no interrupt is answered with a cancel request.
"""

import hashlib
import selectors
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from .address import Address

Rows = list[dict[str, Any]]
Values = Mapping[str, object]  # of a statement's parameters, by name

NO_VALUES: Values = {}

# `select` fails on high descriptors, and `epoll` costs three more system calls.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
_SETTLE_SECONDS = 1.0

# By type id. Results come in binary, which no setting of the server changes.
_DECODERS: dict[int, Callable[[bytes], Any]] = {
    psycopg.postgres.types[name].oid: decoder
    for names, decoder in (
        (("bytea", "text"), bytes.decode),
        (("int4", "int8"), partial(int.from_bytes, signed=True)),
        (("float8",), lambda data: struct.unpack("!d", data)[0]),
        (("bool",), any),
    )
    for name in names
}


class Fault(Exception):
    """What went wrong, in words that hold no password."""


class Unreachable(Fault):
    """No primary server was reached, so nothing was written."""


class ReadOnly(Unreachable):
    """The connection leads to a server that takes no writes. A new one may lead to the primary."""


class Lost(Fault):
    """No answer came. The statement may have run, or may yet run."""


class Collided(Fault):
    """The server rolled the statement back because of another, so it can be sent again."""


class _AlreadyPrepared(Fault):
    """The server has a statement of this name, and so of this text."""


class Statement:
    """SQL with parameters from $1 on, whose names and types are in `parameters`."""

    def __init__(self, text: str, parameters: Mapping[str, str], prepare: bool) -> None:
        self.text = text.encode()
        self.name = hashlib.sha256(self.text).hexdigest()[:32].encode() if prepare else None
        self.parameters = list(parameters)
        self.formats = [int(kind == "bytea") for kind in parameters.values()]  # 1 is binary


class Connection:
    """Each call ends by `deadline`, a time on the monotonic clock, which its user may move."""

    _pg: PGconn
    _replies: selectors.BaseSelector

    def __init__(self) -> None:
        self.deadline = 0.0
        self._is_open = False
        self._prepared: set[bytes] = set()
        self._unreplicated: list[bool] = []

    def open(self, address: Address, deadline: float) -> None:
        """Each of the address's candidates gets an equal share of the time that is left."""
        self.close()
        candidates, problems = address.candidates(), []
        for number, settings in enumerate(candidates):
            now = time.monotonic()
            try:
                return self._log_in(settings, now + (deadline - now) / (len(candidates) - number))
            except Fault as fault:
                problems.append(str(fault))
        raise Unreachable("; ".join(dict.fromkeys(problems)) or "its host's name was not found")

    def _log_in(self, settings: bytes, deadline: float) -> None:
        self.close()
        self._prepared, self._unreplicated = set(), []
        self._pg = pq.PGconn.connect_start(settings)
        pg = self._pg
        status: int = pq.PollingStatus.WRITING
        while pg.status not in (pq.ConnStatus.OK, pq.ConnStatus.BAD):
            _wait(pg, _READ if status == pq.PollingStatus.READING else _WRITE, deadline)
            status = pg.connect_poll()
        if pg.status != pq.ConnStatus.OK:
            raise Unreachable(_one_line(pg.error_message.decode(errors="replace")))
        pg.nonblocking = 1
        pg.notice_handler = partial(_note_cancelled_wait, self._unreplicated)
        self._replies = _Selector()
        self._replies.register(pg.socket, _READ)
        self._is_open = True

    def close(self) -> None:
        self._is_open = False
        if hasattr(self, "_pg"):
            self._pg.finish()

    @property
    def is_idle(self) -> bool:
        """It is open, in no transaction, and has no answer left to read."""
        return self._is_open and self._pg.transaction_status == pq.TransactionStatus.IDLE

    def settle(self) -> bool:
        """Wait briefly for a statement that an exception cut short. True if it ended well.

        The caller will next ask what became of its write, and should not overtake that write.
        """
        self.deadline = min(self.deadline, time.monotonic() + _SETTLE_SECONDS)
        with suppress(Fault):
            if self._is_open:
                self._exchange(lambda: None)
                return True
        return False

    def script(self, text: str) -> None:
        """Run statements that have no parameters and no results."""
        self._exchange(self._pg.send_query, text.encode())

    def run(self, statement: Statement, values: Values = NO_VALUES) -> Rows:
        pg, name, formats = self._pg, statement.name, statement.formats
        given = map(values.__getitem__, statement.parameters)
        data = [None if each is None else str(each).encode() for each in given]
        if name is None:
            send = partial(pg.send_query_params, statement.text, data, None)
        else:
            if name not in self._prepared:
                # The server may have it already, if an exception kept us from noting that below.
                with suppress(_AlreadyPrepared):
                    self._exchange(pg.send_prepare, name, statement.text)
                self._prepared.add(name)
            send = partial(pg.send_query_prepared, name, data)
        (result,) = self._exchange(send, formats, pq.Format.BINARY)
        return _decode(result)

    def _exchange(self, send: Callable[..., None], *arguments: object) -> list[PGresult]:
        pg, results, broke = self._pg, [], None
        try:
            send(*arguments)
            while pg.flush():
                _wait(pg, _READ | _WRITE, self.deadline)
                pg.consume_input()
            while True:
                while pg.is_busy():
                    _select(self._replies, self.deadline)
                    pg.consume_input()
                if (result := pg.get_result()) is None:
                    break
                results.append(result)
        except psycopg.OperationalError as error:
            broke = _one_line(str(error))  # the error itself can hold the connection's settings
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise _fault(result, is_broken=broke is not None or pg.status != pq.ConnStatus.OK)
        if broke is not None:
            raise Lost(broke)
        if self._unreplicated:
            raise Fault("the wait for a synchronous standby was cancelled")
        return results


def _wait(pg: PGconn, events: int, deadline: float) -> None:
    with _Selector() as selector:
        selector.register(pg.socket, events)
        _select(selector, deadline)


def _select(selector: selectors.BaseSelector, deadline: float) -> None:
    if not selector.select(deadline - time.monotonic()):
        raise Lost("the server did not answer in time")


def _note_cancelled_wait(seen: list[bool], notice: PGresult) -> None:
    # If someone cancels a commit that waits for a standby, it succeeds with only this warning.
    if notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"SyncRepWaitForLSN":
        seen.append(True)


def _fault(result: PGresult, is_broken: bool) -> Fault:
    code = result.error_field(pq.DiagnosticField.SQLSTATE)
    text = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    message = _one_line(text.decode(errors="replace"))
    # These codes say that the connection failed, or that the server is shutting down.
    if is_broken or code is None or code.startswith((b"08", b"57P")):
        return Lost(message)
    if code in (b"40001", b"40P01"):  # a serialization failure or a deadlock
        return Collided(message)
    if code == b"25006":  # a write in a read-only transaction, as on a standby
        return ReadOnly(message)
    if code == b"42P05":
        return _AlreadyPrepared(message)
    if code == b"26000":  # a prepared statement is missing
        return Fault(f"{message}; through a pooler without prepared statements, use prepare=False")
    return Fault(message)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _decode(result: PGresult) -> Rows:
    rows: Rows = [{} for _ in range(result.ntuples)]
    for column in range(result.nfields):
        name = (result.fname(column) or b"").decode()
        decoder = _DECODERS.get(result.ftype(column), bytes)
        for number, row in enumerate(rows):
            data = result.get_value(number, column)
            try:
                row[name] = None if data is None else decoder(data)
            except UnicodeDecodeError:
                raise Fault(f"a stored {name} is corrupt (it is not UTF-8)") from None
    return rows
