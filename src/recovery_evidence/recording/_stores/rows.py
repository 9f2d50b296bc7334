"""Records and events as the rows of any SQL store, and the checks on rows that come back.

A damaged row raises one of `DAMAGE`.
"""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from ... import (
    CleanupFacts,
    InterruptionEvidence,
    RetryDisposition,
    TerminalCategory,
    decide,
    wire,
)
from ..._bounds import MAX_LEASE_SECONDS
from ..._checks import check_type
from .._core.facts import ALL_FACTS
from .._core.model import Claim, Event, OperationState, Record, Stored, StoredEvent

Row = Mapping[str, Any]

DAMAGE = (LookupError, TypeError, ValueError)

_LATEST_TIME = 2.0**37  # some millennia on, and still a datetime


def from_stored(name: str, stored: Stored) -> dict[str, Any]:
    record, claim = stored.record, stored.record.claim
    return {
        "name": name,
        "revision": stored.steps,
        "step": stored.step_id,
        "state": record.state.value,
        **_from_claim(claim),
        "owner_host": claim and claim.host,
        "owner_pid": claim and claim.pid,
        "lease": claim and claim.lease_seconds,
        "marked": record.marked,
        "happened": record.known_committed,
        "receipt": record.receipt,
        "evidence": record.evidence and wire.dumps(record.evidence),
        "details": details_of(record),
        "claimed_at": stored.claimed_at,
        "changed_at": stored.changed_at,
    }


def from_event(name: str, number: int, stored: StoredEvent) -> dict[str, Any]:
    """`number` is the event's place in its history, from 1."""
    event = stored.event
    return {
        "name": name,
        "revision": number,
        "event": event.name,
        **_from_claim(stored.claim),
        "text": event.text,
        "evidence": event.evidence and wire.dumps(event.evidence),
        "category": event.category and event.category.value,
        "at": stored.at,
        "host": stored.host,
        "pid": stored.pid,
    }


def _from_claim(claim: Claim | None) -> dict[str, Any]:
    if claim is None:
        return dict.fromkeys(("attempt", "scope", "intent", "token"))
    return {
        "attempt": claim.number,
        "scope": claim.scope,
        "intent": claim.intent,
        "token": claim.token,
    }


def details_of(record: Record) -> str | None:
    """What only leases and reconciliation read, as a JSON object without the usual values."""
    facts = record.promised_facts
    details = {
        "own_receipt": record.has_own_receipt,
        "promised_facts": None if facts == ALL_FACTS else attrs.asdict(facts),
        "earlier_commit": record.has_earlier_commit,
        "voidable": record.voidable,
        "held_by": _held_by_of(record),
        # A worker of release 0.2 drops keys that it does not know, but keeps this list. No token
        # is negative, so a suspect one is stored as its complement, which that worker ignores.
        "voided_tokens": [*record.voided_tokens, *(~token for token in record.suspect_tokens)],
    }
    if not any(details.values()):
        return None
    return json.dumps({key: each for key, each in details.items() if each}, separators=(",", ":"))


def _held_by_of(record: Record) -> object:
    """A call of release 0.2 asks its hooks whatever the record's intent has become meanwhile.

    It could void card B's attempt, look for card A, and free an operation that has committed. So
    an amended record gets a form that release 0.2 refuses to read, and that call fails closed.
    """
    return {"after_amending": record.held_by} if record.was_amended else record.held_by


def to_stored(row: Row, read_at: float) -> Stored:
    check_type("revision", row["revision"], int)
    check_type("step", row["step"], int)
    times = _optional_time(row["claimed_at"]), _optional_time(row["changed_at"])
    return Stored(_to_record(row), row["revision"], row["step"], *times, read_at)


def _to_record(row: Row) -> Record:
    claim = _to_claim(row)
    if claim is not None:
        lease = _optional("lease", row["lease"], float)
        if lease is not None and not 0 < lease <= MAX_LEASE_SECONDS:
            raise ValueError("its lease is out of range")
        host = _optional("host", row["owner_host"], str)
        pid = _optional("pid", row["owner_pid"], int)
        claim = claim._replace(host=host, pid=pid, lease_seconds=lease)
    details = json.loads(row["details"] or "{}")
    check_type("details", details, dict)
    facts, tokens = details.get("promised_facts"), details.get("voided_tokens", ())
    held_by = details.get("held_by")
    was_amended = type(held_by) is dict
    record = Record(
        state=OperationState(row["state"]),
        claim=claim,
        marked=row["marked"] != 0,
        known_committed=row["happened"] != 0,
        receipt=_optional("receipt", row["receipt"], str),
        evidence=_to_evidence(row),
        has_own_receipt=details.get("own_receipt") is True,
        has_earlier_commit=details.get("earlier_commit") is True,
        promised_facts=ALL_FACTS if facts is None else CleanupFacts(**facts),
        was_amended=was_amended,
        voidable=details.get("voidable") is True,
        held_by=held_by["after_amending"] if was_amended else held_by,
        voided_tokens=tuple(token for token in tokens if token >= 0),
        suspect_tokens=tuple(~token for token in tokens if token < 0),
    )
    _check_consistent(record)
    return record


def _check_consistent(record: Record) -> None:
    state, evidence = record.state, record.evidence
    if state in (OperationState.READY, OperationState.QUARANTINED):
        safe = evidence is None or decide(evidence) is RetryDisposition.SAFE_TO_RETRY
        if (safe and not record.known_committed) is not (state is OperationState.READY):
            raise ValueError("its state contradicts its evidence")
    causes = ("end", "expiry") if state is OperationState.QUARANTINED else ()
    if record.held_by not in (None, *causes):
        raise ValueError("its state contradicts its details")
    if record.claim is None and state is not OperationState.WITHDRAWN:
        raise ValueError("it has no attempt")


def to_event(row: Row) -> StoredEvent:
    check_type("event", row["event"], str)
    check_type("host", row["host"], str)
    check_type("pid", row["pid"], int)
    category = None if row["category"] is None else TerminalCategory(row["category"])
    text = _optional("text", row["text"], str)
    event = Event(row["event"], text, _to_evidence(row), category=category)
    return StoredEvent(event, _to_claim(row), _time(row["at"]), row["host"], row["pid"])


def _to_claim(row: Row) -> Claim | None:
    if row["attempt"] is None:
        return None
    check_type("token", row["token"], int)
    claim = Claim(row["name"], row["attempt"], row["scope"], row["intent"], row["token"])
    claim.attempt_id()  # checks the other fields
    return claim


def _to_evidence(row: Row) -> InterruptionEvidence | None:
    return None if row["evidence"] is None else wire.loads(row["evidence"])


def _optional(field: str, value: Any, expected: type) -> Any:
    if value is not None:
        check_type(field, value, expected)
    return value


def _time(at: float) -> float:
    if not 0 <= at < _LATEST_TIME:
        raise ValueError("a time is out of range")
    return at


def _optional_time(at: float | None) -> float | None:
    return None if at is None else _time(at)
