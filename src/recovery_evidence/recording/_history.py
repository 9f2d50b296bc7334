"""An operation's stored events, grouped by attempt for people to read."""

from datetime import UTC, datetime
from typing import final

import attrs

from .. import AttemptId, InterruptionEvidence
from ._model import Claim, EventName
from ._store import Stamped

_ENDINGS = frozenset(
    {"completed", "ended_without_effect", "interrupted", "recovered", "restored"}
    | {"late_success", "late_end"}
)


@final
@attrs.frozen(kw_only=True)
class Note:
    """One thing that was recorded about an attempt, and the process that recorded it."""

    event: EventName
    at: datetime
    host: str
    pid: int
    text: str | None
    """An operator's note, or a receipt."""
    evidence: InterruptionEvidence | None


@final
@attrs.frozen(kw_only=True)
class AttemptRecord:
    """One attempt in a history. Its notes only ever grow."""

    id: AttemptId
    host: str
    pid: int
    started_at: datetime
    ended_at: datetime | None
    evidence: InterruptionEvidence | None
    """As of its end. What was learnt later is in the notes."""
    notes: tuple[Note, ...]


def history(events: list[Stamped]) -> tuple[AttemptRecord, ...]:
    notes: dict[Claim, list[Note]] = {}
    for event, claim, seconds, host, pid in events:
        if claim is not None:
            note = Note(
                event=event.name,
                at=datetime.fromtimestamp(seconds, UTC),
                host=host,
                pid=pid,
                text=event.text,
                evidence=event.evidence,
            )
            notes.setdefault(claim, []).append(note)
    return tuple(_attempt_record(claim, its_notes) for claim, its_notes in notes.items())


def _attempt_record(claim: Claim, notes: list[Note]) -> AttemptRecord:
    ending = next((note for note in notes if note.event in _ENDINGS), None)
    return AttemptRecord(
        id=claim.attempt_id(),
        host=notes[0].host,
        pid=notes[0].pid,
        started_at=notes[0].at,
        ended_at=ending.at if ending else None,
        evidence=ending.evidence if ending else None,
        notes=tuple(notes),
    )
