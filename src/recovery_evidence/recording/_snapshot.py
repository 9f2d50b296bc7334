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
    """An operation as one atomic read found it. The times are on the journal's clock, in UTC."""

    name: str
    state: OperationState
    revision: str
    """Opaque text that changes with every stored step."""
    attempt: AttemptId | None
    """The current attempt. `reference`, `marked`, `host` and `pid` are its own."""
    reference: str | None
    marked: bool
    receipt: str | None = attrs.field(repr=False)
    evidence: InterruptionEvidence | None
    host: str | None
    pid: int | None
    changed_at: datetime | None
    """None for an unknown name."""
    lease_ends_at: datetime | None
    """None unless an attempt is running under a lease."""


@final
@attrs.frozen
class Found(Generic[_T_co]):
    """What a lookup answers when the effect happened: its receipt, or the function's result."""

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
        receipt=record.receipt,
        evidence=record.evidence,
        host=claim.host if claim else None,
        pid=claim.pid if claim else None,
        changed_at=_datetime(stored.changed_at),
        lease_ends_at=_datetime(lease_ends_at),
    )


def _datetime(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
