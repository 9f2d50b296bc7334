"""What a journal stores: one record for each operation, and the events that led to it.

Nothing here is changed once built. The classes are not frozen only because every attempt builds
several, and frozen ones take twice as long. Strict mypy holds the fields to `Final` instead.
"""

from enum import Enum
from typing import Final, Literal

import attrs

from .. import AttemptId, InterruptionEvidence


class OperationState(Enum):
    """Only READY lets an attempt in. COMPLETED and WITHDRAWN are final."""

    READY = "ready"
    RUNNING = "running"
    COMPLETED = "completed"
    QUARANTINED = "quarantined"
    WITHDRAWN = "withdrawn"


# Looking a member up on its enum is slow enough to show in an attempt's cost.
READY, RUNNING, COMPLETED, QUARANTINED, WITHDRAWN = OperationState

EventName = Literal[
    "started",
    "marked",
    "receipt",
    "completed",
    "ended_without_effect",
    "interrupted",
    "hook_failed",
    "recovered",
    "resolved_committed",
    "resolved_not_committed",
    "withdrawn",
    "restored",
    "late_mark",
    "late_receipt",
    "late_success",
    "late_end",
]


@attrs.define(unsafe_hash=True, weakref_slot=False)
class Claim:
    """One owner's hold on one attempt."""

    operation: Final[str]
    number: Final[int]
    scope: Final[str | None]
    intent: Final[str | None]
    token: Final[int]  # numbers repeat once a journal is restored or forgets; tokens do not

    def attempt_id(self) -> AttemptId:
        return AttemptId(
            operation=self.operation, number=self.number, scope=self.scope, intent=self.intent
        )


@attrs.define(unsafe_hash=True, weakref_slot=False)
class Record:
    """All that the next step depends on."""

    state: Final[OperationState]
    claim: Final[Claim | None] = None  # the latest
    marked: Final[bool] = False
    happened: Final[bool] = False  # a success or a receipt is known
    receipt: Final[str | None] = None
    evidence: Final[InterruptionEvidence | None] = None


@attrs.define(unsafe_hash=True, weakref_slot=False)
class Event:
    name: Final[EventName]
    text: Final[str | None] = None
    evidence: Final[InterruptionEvidence | None] = None
    late: Final[Claim | None] = None  # the fenced owner's; other events concern the latest claim


Step = tuple[Record, Event | None]  # no event means no change
