"""Every transition of an operation. Pure: a step takes a record, and gives the next one.

Ground rules:
- After an interruption, only the domain's rule leads to READY.
- An owner holds its attempt while the record is RUNNING with its claim. Any other record is a
  fence: the owner can mark no more, and whatever it still reports is late.
- Late news can hold an operation, and never frees one.
- COMPLETED and WITHDRAWN are final.
"""

from attrs import evolve

from .. import (
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    RetryDisposition,
    decide,
)
from .._bounds import MAX_ATTEMPTS, MAX_CAUSES
from ._errors import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptRefusedError,
    AttemptSealedError,
    IntentMismatchError,
    QuarantinedError,
    StateConflictError,
    WithdrawnError,
)
from ._facts import NO_FACTS, UNFINALIZED, both
from ._model import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    WITHDRAWN,
    Claim,
    Event,
    OperationState,
    Record,
    Step,
)

_BEFORE = ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT
_MAYBE = ExternalEffectDisposition.MAY_HAVE_COMMITTED
_NOTHING_KNOWN = InterruptionEvidence(
    kind=InterruptionKind.UNKNOWN, effect=_MAYBE, cleanup=NO_FACTS
)
_STARTED, _MARKED, _COMPLETED = Event("started"), Event("marked"), Event("completed")

# What an unknown name reads as: normally, and while a restored journal awaits its release.
NEW = Record(READY)
MAYBE_LOST = Record(QUARANTINED, evidence=_NOTHING_KNOWN)


# The owner's steps.


def start(record: Record, first: Claim) -> Step:
    """`first` is the claim as it would be on a new name."""
    last, name = record.claim, first.operation
    if last is not None and last.intent != first.intent:
        raise IntentMismatchError(f"operation {name!r} is known with another intent")
    if record.state is not READY:
        raise _refusal(record, name)
    if last is None:
        return Record(RUNNING, first), _STARTED
    if last.number >= MAX_ATTEMPTS:
        raise AttemptRefusedError(f"operation {name!r} has used all {MAX_ATTEMPTS} attempts")
    return Record(RUNNING, evolve(first, number=last.number + 1)), _STARTED


def mark(record: Record, claim: Claim) -> Step:
    """The owner asks to begin an effect."""
    if not _holds(record, claim):
        raise AttemptSealedError(f"attempt {claim.number} of {claim.operation!r} was fenced")
    if record.marked:
        return record, None
    return Record(RUNNING, claim, True), _MARKED


def count_mark(record: Record, claim: Claim) -> Step:
    """An effect may already have begun, so this mark cannot be refused."""
    if _holds(record, claim):
        return mark(record, claim)
    return _late(record, Event("late_mark", late=claim), _NOTHING_KNOWN)


def set_receipt(record: Record, claim: Claim, text: str | None) -> Step:
    if not _holds(record, claim):
        return _late(record, Event("late_receipt", text, late=claim), _NOTHING_KNOWN)
    receipt = record.receipt if text is None else text
    return Record(RUNNING, claim, True, True, receipt), Event("receipt", text)


def complete(record: Record, claim: Claim) -> Step:
    """The owner's block ended without an exception, and a mark stands."""
    if not _holds(record, claim):
        return _late(record, Event("late_success", late=claim), _NOTHING_KNOWN)
    return Record(COMPLETED, claim, True, True, record.receipt), _COMPLETED


def end(
    record: Record,
    claim: Claim,
    raised: bool,
    mark_stands: bool,
    kind: InterruptionKind,
    cleanup: CleanupFacts,
    causes: tuple[Cause, ...],
) -> Step:
    """The owner's block is over. Only the owner knows whether its marks were refuted."""
    holds = _holds(record, claim)
    marked = mark_stands or (holds and record.happened)
    if marked and not raised:
        return complete(record, claim)
    evidence = _evidence(claim, kind, marked, cleanup, causes)
    idle = not raised and _is_safe(evidence)
    if not holds:
        return _late(record, Event("late_end", None, None if idle else evidence, claim), evidence)
    if idle:
        return Record(READY, claim), Event("ended_without_effect")
    return _settle(record, evidence), Event("interrupted", None, evidence)


def add_cause(record: Record, token: int, cause: Cause) -> Step:
    if record.claim is None or record.claim.token != token or record.evidence is None:
        return record, None
    evidence = evolve(record.evidence, causes=(*record.evidence.causes, cause)[:MAX_CAUSES])
    return evolve(record, evidence=evidence), Event("hook_failed", None, evidence)


# The ways out.


def recover(
    record: Record, name: str, number: int, kind: InterruptionKind, cleanup: CleanupFacts, note: str
) -> Step:
    claim = _expect(record, name, RUNNING, number)
    if kind is InterruptionKind.UNKNOWN:
        cleanup = both(cleanup, UNFINALIZED)
    evidence = _evidence(claim, kind, record.marked, cleanup, ())
    return _settle(record, evidence), Event("recovered", note, evidence)


def resolve(
    record: Record,
    name: str,
    number: int,
    committed: bool,
    note: str,
    cleanup: CleanupFacts | None,
    receipt: str | None,
) -> Step:
    claim = _expect(record, name, QUARANTINED, number)
    known = record.evidence or _NOTHING_KNOWN
    evidence = _evidence(claim, known.kind, committed, cleanup or known.cleanup, known.causes)
    if committed:
        receipt = record.receipt if receipt is None else receipt
        after = evolve(record, state=COMPLETED, happened=True, receipt=receipt, evidence=evidence)
        return after, Event("resolved_committed", note, evidence)
    if record.happened:
        raise StateConflictError(f"operation {name!r} has a receipt or a success: it committed")
    return _settle(record, evidence), Event("resolved_not_committed", note, evidence)


def withdraw(record: Record, name: str) -> Step:
    if record.state is COMPLETED:
        raise StateConflictError(f"operation {name!r} is completed, and cannot be withdrawn")
    if record.state is WITHDRAWN:
        return record, None
    return evolve(record, state=WITHDRAWN), Event("withdrawn")


def restore(record: Record) -> Step:
    """Whole attempts may be missing from the record, so no earlier fact can be kept."""
    if record.claim is None or record.state in (COMPLETED, WITHDRAWN):
        return record, None
    evidence = _weakest(record.claim, record.evidence or _NOTHING_KNOWN, _NOTHING_KNOWN)
    return _settle(record, evidence), Event("restored", None, evidence)


# Shared by the steps.


def _is_safe(evidence: InterruptionEvidence) -> bool:
    return decide(evidence) is RetryDisposition.SAFE_TO_RETRY


def _settle(record: Record, evidence: InterruptionEvidence) -> Record:
    return evolve(record, state=READY if _is_safe(evidence) else QUARANTINED, evidence=evidence)


def _holds(record: Record, claim: Claim) -> bool:
    return record.state is RUNNING and (record.claim is claim or record.claim == claim)


def _late(record: Record, event: Event, news: InterruptionEvidence) -> Step:
    """A fenced owner reports `news`."""
    if record.state is COMPLETED:
        return record, event
    latest = record.claim or event.late  # the journal may have forgotten the name
    assert latest is not None
    after = evolve(
        record,
        claim=latest,
        happened=record.happened or event.name in ("late_receipt", "late_success"),
        receipt=event.text if record.receipt is None else record.receipt,
    )
    if record.state is WITHDRAWN:
        if record.evidence is not None:
            return evolve(after, evidence=_weakest(latest, record.evidence, news)), event
        return evolve(after, evidence=event.evidence if latest == event.late else None), event
    if _is_safe(news):
        return record, event
    # This fences a running attempt too, and of that one nothing is known yet.
    known = _NOTHING_KNOWN if record.state is RUNNING else record.evidence or news
    return _settle(after, _weakest(latest, known, news)), event


def _evidence(
    claim: Claim,
    kind: InterruptionKind,
    marked: bool,
    cleanup: CleanupFacts,
    causes: tuple[Cause, ...],
) -> InterruptionEvidence:
    return InterruptionEvidence(
        kind=kind,
        effect=_MAYBE if marked else _BEFORE,
        cleanup=cleanup,
        attempt=claim.attempt_id(),
        causes=causes[:MAX_CAUSES],
    )


def _weakest(
    claim: Claim, known: InterruptionEvidence, news: InterruptionEvidence
) -> InterruptionEvidence:
    marked = _MAYBE in (known.effect, news.effect)
    cleanup = both(known.cleanup, news.cleanup)
    return _evidence(claim, known.kind, marked, cleanup, known.causes or news.causes)


def _expect(record: Record, name: str, state: OperationState, number: int) -> Claim:
    claim = record.claim
    if claim is None:
        raise StateConflictError(f"operation {name!r} has no recorded attempt")
    if record.state is not state or claim.number != number:
        raise StateConflictError(
            f"operation {name!r} is {record.state.value} at attempt {claim.number}, "
            f"not {state.value} at attempt {number}"
        )
    return claim


def _refusal(record: Record, name: str) -> AttemptRefusedError:
    if record.state is COMPLETED:
        return AlreadyCompletedError(name, record.receipt)
    if record.state is WITHDRAWN:
        return WithdrawnError(f"operation {name!r} was withdrawn")
    if record.state is RUNNING:
        return AttemptInProgressError(f"operation {name!r} has a running attempt")
    if record.claim is None:
        return AttemptRefusedError(
            f"operation {name!r} is unknown, and the restored journal has not been released"
        )
    return QuarantinedError(name, record.evidence or _NOTHING_KNOWN)
