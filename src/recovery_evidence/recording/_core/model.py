"""What a journal stores: one record for each operation, and the events that led to it."""

import hashlib
from enum import Enum
from typing import Literal, NamedTuple, final

import attrs

from ... import (
    AttemptId,
    Cause,
    CleanupFacts,
    InterruptionEvidence,
    InterruptionKind,
    TerminalCategory,
)
from .._errors import ReceiptForm

ALL_FACTS = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=True)
NO_FACTS = CleanupFacts(context_closed=False, resources_reclaimed=False, evidence_finalized=False)
UNCLEAN = CleanupFacts(context_closed=False, resources_reclaimed=False, evidence_finalized=True)
UNRECLAIMED = CleanupFacts(context_closed=True, resources_reclaimed=False, evidence_finalized=True)
UNFINALIZED = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=False)


def intersect(one: CleanupFacts, other: CleanupFacts) -> CleanupFacts:
    """A fact holds only if both accounts say so."""
    return CleanupFacts(
        context_closed=one.context_closed and other.context_closed,
        resources_reclaimed=one.resources_reclaimed and other.resources_reclaimed,
        evidence_finalized=one.evidence_finalized and other.evidence_finalized,
    )


class OperationState(Enum):
    """Where an operation stands. Only READY lets an attempt in.

    Attributes:
        READY: It has never run, or its last attempt is known to have had no effect.
        RUNNING: An attempt holds it, though that attempt's process may have died.
        COMPLETED: Its effect has happened. This is final.
        QUARANTINED: It is held until a lookup or a person finds out what happened.
        WITHDRAWN: Someone gave it up. This is final.
    """

    READY = "ready"
    RUNNING = "running"
    COMPLETED = "completed"
    QUARANTINED = "quarantined"
    WITHDRAWN = "withdrawn"


EventName = Literal[
    "started",
    "marked",
    "receipt",
    "cleanup_failed",
    "completed",
    "ended_without_effect",
    "interrupted",
    "expired",
    "hook_failed",
    "recovered",
    "void_announced",
    "receipt_corrected",
    "resolved_committed",
    "resolved_not_committed",
    "withdrawn",
    "restored",
    "late_mark",
    "late_receipt",
    "late_success",
    "late_end",
]


@final
@attrs.frozen
class Receipt:
    """What is remembered of an effect, and how to read it.

    Only `once` knows the form, as it wrote the text. A caller's or an operator's text, and any that
    was stored before release 0.4, is "unknown": the function's return annotation says how it reads.
    """

    text: str = attrs.field(repr=False)
    form: ReceiptForm = "unknown"


class Hold(Enum):
    """What alone keeps an operation in quarantine. The values are stored."""

    END = "end"
    """The latest attempt's owner reported a failure."""
    EXPIRY = "expiry"
    """Its lease ran out. The owner may be only slow, and its end still counts."""
    ANNOUNCED_VOID = "announced_void"
    """Its lease ran out, and `void` may have been asked. Its end counts, but never as a success."""


@final
@attrs.frozen(kw_only=True)
class Claim:
    """One owner's hold on one attempt."""

    operation: str
    number: int
    scope: str | None
    intent: str | None
    token: int
    """Random. Numbers repeat once a journal is restored or forgets a name, and tokens do not."""
    host: str | None = None
    pid: int | None = None
    lease_seconds: float | None = None

    def attempt_id(self) -> AttemptId:
        return AttemptId(
            operation=self.operation, number=self.number, scope=self.scope, intent=self.intent
        )

    def reference(self) -> str:
        """Outside systems keep this text, so its recipe must never change."""
        identity = f"{self.token}:{self.number}:{self.operation}"
        return hashlib.sha256(identity.encode()).hexdigest()[:32]


@final
@attrs.frozen(kw_only=True)
class Record:
    """All that the next step depends on."""

    state: OperationState
    claim: Claim | None = None
    """The latest attempt's."""
    marked: bool = False
    known_committed: bool = False
    """Some attempt has reported a success or a receipt."""
    receipt: Receipt | None = None
    evidence: InterruptionEvidence | None = None
    has_own_receipt: bool = False
    """The latest attempt itself stored a receipt's text."""
    promised_facts: CleanupFacts = ALL_FACTS
    """What the lease promises, less each fact that the owner has lowered since."""
    voidable: bool = False
    """Every effect of the latest attempt can have carried its reference."""
    never_read_reference: bool = False
    """The latest attempt failed, and its owner reported that it had not read its reference.

    False says nothing: an owner that died may have read it after its last write, or not at all.
    """
    held_by: Hold | None = None
    """None outside a quarantine, and in one that a restore, a person or late news had a part in."""
    voided_tokens: tuple[int, ...] = ()
    """The expired owners whose reference `void` has cancelled."""
    suspect_tokens: tuple[int, ...] = ()
    """The expired owners whose reference `void` may have cancelled, as it was about to be asked."""

    @property
    def receipt_text(self) -> str | None:
        return None if self.receipt is None else self.receipt.text


@final
@attrs.frozen(kw_only=True)
class Ending:
    """What only the owner knows when its block is over."""

    raised: bool
    mark_stands: bool
    cleanup: CleanupFacts = ALL_FACTS
    kind: InterruptionKind = InterruptionKind.UNKNOWN
    causes: tuple[Cause, ...] = ()
    unmarked_effect: bool = False
    """An effect may have begun without a mark. That forbids a retry, and proves no success."""
    voidable: bool = False
    never_read_reference: bool = False
    returned: bool = False
    """A function under `once` returned, which is a success even without a mark."""
    result: Receipt | None = None
    category: TerminalCategory | None = None


class Event(NamedTuple):
    name: EventName
    text: str | None = None
    evidence: InterruptionEvidence | None = None
    late: Claim | None = None
    """The fenced owner's claim. Other events concern the latest claim."""
    category: TerminalCategory | None = None


Step = tuple[Record, Event | None]  # no event means no change


class Stored(NamedTuple):
    """A record as a store holds it. The times are Unix times on the store's own clock."""

    record: Record
    steps: int = 0
    """The length of its history."""
    step_id: int = 0
    """Unique to the write that stored it, since `steps` repeats after a restore."""
    claimed_at: float | None = None
    changed_at: float | None = None
    read_at: float = 0.0
    seen_synced: bool = False
    """This process saw the write synced. Set by a store whose reads can run ahead of its disks."""

    @property
    def revision(self) -> str:
        return f"{self.steps}-{self.step_id:x}"

    @property
    def age_seconds(self) -> float:
        """How long ago the latest attempt was claimed, when this was read."""
        return 0.0 if self.claimed_at is None else self.read_at - self.claimed_at


class StoredEvent(NamedTuple):
    """An event in a history, with the attempt that it concerns and the process that stored it."""

    event: Event
    claim: Claim | None
    at: float
    host: str
    pid: int
