"""Rows to and from records and events.

A damaged row raises LookupError, TypeError or ValueError.
"""

import sqlite3
import time

from .. import InterruptionEvidence, RetryDisposition, decide, wire
from .._checks import check_type
from . import _machine, _process
from . import _sqlite_format as sql
from ._model import QUARANTINED, READY, Claim, Event, EventName, OperationState, Record
from ._store import Stamped

PLAIN_EVENTS: tuple[EventName, ...] = ("started", "marked", "completed")

_LATEST_TIME = 2.0**37  # some millennia on, and still a datetime


def record(row: sqlite3.Row) -> Record:
    if row["name"] is None:
        return _machine.NEW if row["restored"] == 0 else _machine.MAYBE_LOST
    state, evidence = OperationState(row["state"]), _evidence(row)
    marked, happened = row["marked"] != 0, row["happened"] != 0
    if state is READY or state is QUARANTINED:
        safe = evidence is None or decide(evidence) is RetryDisposition.SAFE_TO_RETRY
        if (safe and not happened) is not (state is READY):
            raise ValueError("its state contradicts its evidence")
    plain_events(row)  # the next write moves these, so they must be sound too
    check_type("revision", row["revision"], int)
    return Record(state, _claim(row), marked, happened, _text(row["receipt"]), evidence)


def _evidence(row: sqlite3.Row) -> InterruptionEvidence | None:
    return None if row["evidence"] is None else wire.loads(row["evidence"])


def _text(value: str | None) -> str | None:
    if value is not None:
        check_type("text", value, str)
    return value


def _claim(row: sqlite3.Row) -> Claim | None:
    if row["attempt"] is None:
        return None
    claim = Claim(row["name"], row["attempt"], row["scope"], row["intent"], row["token"])
    claim.attempt_id()  # checks the fields
    return claim


def _stamp(event: Event, at: float, row: sqlite3.Row) -> Stamped:
    if not 0 <= at < _LATEST_TIME:
        raise ValueError("a time is out of range")
    check_type("host", row["host"], str)
    check_type("pid", row["pid"], int)
    return event, _claim(row), at, row["host"], row["pid"]


def stamped(row: sqlite3.Row) -> Stamped:
    check_type("event", row["event"], str)
    return _stamp(Event(row["event"], _text(row["text"]), _evidence(row)), row["at"], row)


def _claim_columns(claim: Claim | None) -> tuple[object, ...]:
    return (None,) * 4 if claim is None else (claim.number, claim.scope, claim.intent, claim.token)


def plain_events(row: sqlite3.Row) -> list[Stamped]:
    return [
        _stamp(Event(name), at, row)
        for name in PLAIN_EVENTS
        if (at := row[f"{name}_at"]) is not None
    ]


def write(db: sqlite3.Connection, name: str, row: sqlite3.Row, record: Record, why: Event) -> None:
    revision = (row["revision"] or 0) + 1
    evidence = record.evidence and wire.dumps(record.evidence)
    facts = (record.marked, record.happened, record.receipt, evidence)
    db.execute(sql.PUT, (name, revision, record.state.value, *_claim_columns(record.claim), *facts))
    events = [
        *plain_events(row),
        (why, why.late or record.claim, time.time(), _process.host, _process.pid),
    ]
    for number, (event, claim, *stamp) in enumerate(events, revision - len(events) + 1):
        evidence = event.evidence and wire.dumps(event.evidence)
        details = (*_claim_columns(claim), event.text, evidence)
        db.execute(sql.PUT_EVENT, (name, number, event.name, *details, *stamp))
