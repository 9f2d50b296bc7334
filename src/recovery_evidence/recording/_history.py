"""An operation's stored events, grouped by attempt for people to read."""

from datetime import UTC, datetime
from typing import final

import attrs

from .. import AttemptId, InterruptionEvidence, TerminalCategory
from ._core.model import EventName, StoredEvent

_ENDINGS = frozenset(
    {"completed", "ended_without_effect", "interrupted", "expired", "recovered", "restored"}
    | {"late_success", "late_end"}
)


@final
@attrs.frozen(kw_only=True)
class Note:
    """One thing that was recorded about an attempt.

    Attributes:
        event: What happened, such as "started", "marked" or "completed".
        at: When it was stored, in UTC.
        host: The machine that stored it.
        pid: The id of the process that stored it.
        text: A person's note or a receipt, if the event has one.
        evidence: The evidence that the event stored, if any.
    """

    event: EventName
    at: datetime
    host: str
    pid: int
    text: str | None
    evidence: InterruptionEvidence | None


@final
@attrs.frozen(kw_only=True)
class AttemptRecord:
    """One attempt in an operation's history.

    Pruning drops an attempt's notes. If another is added afterwards, as by `correct_receipt`, the
    machine, the process and the start are those of that note.

    Attributes:
        id: Which attempt it is.
        host: The machine on which it ran.
        pid: The id of its process.
        started_at: When it was claimed, in UTC.
        ended_at: When it ended, or None if it has not.
        evidence: The evidence as of its end, or None. What was learnt later is in the notes.
        notes: All that was recorded about it, oldest first. Notes are only ever added.
        category: What an outside observer, such as the process adapter, made of its end.
    """

    id: AttemptId
    host: str
    pid: int
    started_at: datetime
    ended_at: datetime | None
    evidence: InterruptionEvidence | None
    notes: tuple[Note, ...]
    category: TerminalCategory | None = None


def history(events: list[StoredEvent]) -> tuple[AttemptRecord, ...]:
    attempts: dict[int, list[StoredEvent]] = {}
    for each in events:
        if each.claim is not None:
            attempts.setdefault(each.claim.token, []).append(each)
    return tuple(map(_attempt_record, attempts.values()))


def _attempt_record(events: list[StoredEvent]) -> AttemptRecord:
    claim, notes = events[0].claim, tuple(map(_note, events))
    assert claim is not None
    ending = next((note for note in notes if note.event in _ENDINGS), None)
    return AttemptRecord(
        id=claim.attempt_id(),
        host=notes[0].host,
        pid=notes[0].pid,
        started_at=notes[0].at,
        ended_at=ending.at if ending else None,
        evidence=ending.evidence if ending else None,
        notes=notes,
        category=next((each.event.category for each in events if each.event.category), None),
    )


def _note(stored: StoredEvent) -> Note:
    return Note(
        event=stored.event.name,
        at=datetime.fromtimestamp(stored.at, UTC),
        host=stored.host,
        pid=stored.pid,
        text=stored.event.text,
        evidence=stored.event.evidence,
    )
