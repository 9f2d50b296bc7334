"""What one read says of an operation, and what a lookup answers about it."""

from datetime import UTC, datetime
from typing import Generic, TypeVar, final

import attrs

from .. import AttemptId, InterruptionEvidence
from ._core.model import OperationState, Stored

_T_co = TypeVar("_T_co", covariant=True)


@final
@attrs.frozen(kw_only=True)
class Snapshot:
    """An operation as one atomic read found it. Its times are on the journal's clock, in UTC.

    Attributes:
        name: The operation's name.
        state: Where it stands.
        revision: Text that changes with every stored step. Pass it to `resolve`, `recover` or
            `correct_receipt` to act only on what you saw.
        attempt: The latest attempt, or None if there has been none.
        reference: That attempt's reference, which `void` is to cancel.
        marked: Whether that attempt has stored a mark.
        receipt: The text that was stored for the effect, or None.
        evidence: The evidence of the latest interruption, with what was learnt since, or None.
        host: The machine on which the latest attempt ran.
        pid: The id of its process.
        changed_at: When the last step was stored, or None for an unknown name.
        lease_ends_at: When the running attempt's lease ends, or None if there is none.
    """

    name: str
    state: OperationState
    revision: str
    attempt: AttemptId | None
    reference: str | None
    marked: bool
    receipt: str | None = attrs.field(repr=False)
    evidence: InterruptionEvidence | None
    host: str | None
    pid: int | None
    changed_at: datetime | None
    lease_ends_at: datetime | None


@final
@attrs.frozen
class Found(Generic[_T_co]):
    """What `find` answers when the outside system shows that the effect happened.

    Attributes:
        value: The function's result under `once`. For `Operation.reconcile`, it is the receipt's
            text, or None.
    """

    value: _T_co


def snapshot_of(name: str, stored: Stored) -> Snapshot:
    record, claim, lease_ends_at = stored.record, stored.record.claim, None
    if record.state is OperationState.RUNNING and claim and claim.lease_seconds:
        lease_ends_at = (stored.claimed_at or 0.0) + claim.lease_seconds
    return Snapshot(
        name=name,
        state=record.state,
        revision=stored.revision,
        attempt=claim.attempt_id() if claim else None,
        reference=claim.reference() if claim else None,
        marked=record.marked,
        receipt=record.receipt_text,
        evidence=record.evidence,
        host=claim.host if claim else None,
        pid=claim.pid if claim else None,
        changed_at=_datetime(stored.changed_at),
        lease_ends_at=_datetime(lease_ends_at),
    )


def _datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
