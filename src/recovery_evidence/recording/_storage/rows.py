"""Records and events as the rows of any SQL store, and the checks on rows that come back.

A damaged row raises one of `DAMAGE`.
"""

import json
import operator
from collections.abc import Mapping
from typing import Any, get_args

import attrs

from ... import (
    CleanupFacts,
    InterruptionEvidence,
    RetryDisposition,
    TerminalCategory,
    decide,
    wire,
)
from ..._util.bounds import MAX_LEASE_SECONDS
from ..._util.checks import check_type
from .._core.model import (
    ALL_FACTS,
    Claim,
    Event,
    Hold,
    OperationState,
    Receipt,
    Record,
    Stored,
    StoredEvent,
)
from .._errors import ReceiptForm

Row = Mapping[str, Any]

DAMAGE = (LookupError, TypeError, ValueError)

_LATEST_TIME = 2.0**37  # some millennia on, and still a datetime
_to_json = json.JSONEncoder(separators=(",", ":")).encode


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
        "receipt": record.receipt_text,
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
    """The fields that no SQL looks at, as a JSON object without the usual values."""
    facts, form = record.promised_facts, record.receipt and record.receipt.form
    details = {
        "form": None if form == "unknown" else form,
        "own_receipt": record.has_own_receipt,
        "promised_facts": None if facts == ALL_FACTS else attrs.asdict(facts),
        "voidable": record.voidable,
        "never_read_reference": record.never_read_reference,
        "held_by": record.held_by and record.held_by.value,
        "voided": record.voided_tokens,
        "suspect": record.suspect_tokens,
    }
    unusual = {key: each for key, each in details.items() if each}
    return _to_json(unusual) if unusual else None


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
        claim = attrs.evolve(claim, host=host, pid=pid, lease_seconds=lease)
    details = json.loads(row["details"] or "{}")
    check_type("details", details, dict)
    facts, held_by = details.get("promised_facts"), details.get("held_by")
    if type(held_by) is dict:  # as release 0.3 wrote it for an amended operation
        held_by = held_by["after_amending"]
    record = Record(
        state=OperationState(row["state"]),
        claim=claim,
        marked=row["marked"] != 0,
        known_committed=row["happened"] != 0,
        receipt=_to_receipt(row["receipt"], details.get("form", "unknown")),
        evidence=_to_evidence(row),
        has_own_receipt=details.get("own_receipt") is True,
        promised_facts=ALL_FACTS if facts is None else CleanupFacts(**facts),
        voidable=details.get("voidable") is True,
        never_read_reference=details.get("never_read_reference") is True,
        held_by=None if held_by is None else Hold(held_by),
        voided_tokens=tuple(map(operator.index, details.get("voided", ()))),
        suspect_tokens=tuple(map(operator.index, details.get("suspect", ()))),
    )
    _check_consistent(record)
    return _with_earlier_voids(record, details) if "voided_tokens" in details else record


def _to_receipt(text: Any, form: Any) -> Receipt | None:
    if form not in get_args(ReceiptForm):
        raise ValueError("its receipt has no known form")
    return None if text is None else Receipt(_optional("receipt", text, str), form)


def _with_earlier_voids(record: Record, details: Row) -> Record:
    """Releases 0.2 and 0.3 stored one list of tokens, with each suspect one as its complement."""
    voided = tuple(token for token in details["voided_tokens"] if token >= 0)
    suspect = tuple(~token for token in details["voided_tokens"] if token < 0)
    record = attrs.evolve(record, voided_tokens=voided, suspect_tokens=suspect)
    is_latest_void = record.claim is not None and record.claim.token in voided + suspect
    if record.state is not OperationState.QUARANTINED or not is_latest_void:
        return record
    # An owner of 0.2 stored its success as a commit even after a void, when it proves nothing.
    is_committed = record.known_committed and details.get("earlier_commit") is True
    is_announced = record.voidable and record.held_by is None
    return attrs.evolve(
        record,
        known_committed=is_committed,
        has_own_receipt=False,
        held_by=Hold.ANNOUNCED_VOID if is_announced else record.held_by,
    )


def _check_consistent(record: Record) -> None:
    state, evidence = record.state, record.evidence
    if state in (OperationState.READY, OperationState.QUARANTINED):
        safe = evidence is None or decide(evidence) is RetryDisposition.SAFE_TO_RETRY
        if (safe and not record.known_committed) is not (state is OperationState.READY):
            raise ValueError("its state contradicts its evidence")
    if record.held_by is not None and state is not OperationState.QUARANTINED:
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
    claim = Claim(
        operation=row["name"],
        number=row["attempt"],
        scope=row["scope"],
        intent=row["intent"],
        token=row["token"],
    )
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
