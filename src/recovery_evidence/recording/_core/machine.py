"""Every transition of an operation. Pure: a step takes a record, and gives the next one.

Ground rules:
- After an interruption, only the domain's rule leads to READY.
- An owner holds its attempt while the record is RUNNING with its claim. Any other record is a
  fence: the owner can mark no more, and whatever it still reports is late.
- Late news can hold an operation, and never frees one. There is one exception. An owner may be
  only slow, and end while its expiry is all that holds the operation. That end counts as usual.
- A provider may accept a request now and commit it later, and `void` may cancel it in between. So
  once `void` is about to be asked, neither that owner's success nor its receipt proves a commit.
- Time only chooses when to fence. The steps that need it are handed the attempt's age.
- A receipt belongs to the intent that it was made for. An operation without an intent accepts a
  call with any, but only hooks that have the operation's own intent may void its reference.
- COMPLETED and WITHDRAWN are final.
"""

from attrs import evolve

from ... import (
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    RetryDisposition,
    decide,
)
from ..._util.bounds import MAX_ATTEMPTS, MAX_CAUSES, MAX_VOIDED_OWNERS
from .._errors import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptRefusedError,
    AttemptSealedError,
    IntentMismatchError,
    QuarantinedError,
    StateConflictError,
    WithdrawnError,
)
from .model import (
    NO_FACTS,
    UNFINALIZED,
    Claim,
    Ending,
    Event,
    Hold,
    OperationState,
    Receipt,
    Record,
    Step,
    intersect,
)

_NOTHING_KNOWN = InterruptionEvidence(
    kind=InterruptionKind.UNKNOWN,
    effect=ExternalEffectDisposition.MAY_HAVE_COMMITTED,
    cleanup=NO_FACTS,
)
_STARTED, _MARKED = Event("started"), Event("marked")

# What an unknown name reads as: normally, and while a restored journal awaits its release.
NEW = Record(state=OperationState.READY)
MAYBE_LOST = Record(state=OperationState.QUARANTINED, evidence=_NOTHING_KNOWN)


# The owner's steps.


def start(record: Record, first: Claim, age_seconds: float, *, amendable: bool = False) -> Step:
    """Claim the next attempt. `first` is the claim as it would be on a new name.

    If the last attempt's lease is over, this step only expires it, and the caller asks again.
    """
    last, name = record.claim, first.operation
    is_ready, is_accepted = record.state is OperationState.READY, accepts(record, first.intent)
    if not is_ready and (is_accepted or amendable):
        after, event = expire(record, age_seconds)
        if event is not None:
            return after, event
    if not (is_accepted or (is_ready and amendable)):
        hint = "; it is ready, so `amendable=True` would accept the new one" if is_ready else ""
        raise IntentMismatchError(f"operation {name!r} is known with another intent{hint}", name)
    if not is_ready:
        raise refusal(record, name, age_seconds)
    if last is None:
        return Record(state=OperationState.RUNNING, claim=first), _STARTED
    if last.number >= MAX_ATTEMPTS:
        raise AttemptRefusedError(f"operation {name!r} has used all {MAX_ATTEMPTS} attempts", name)
    after = Record(state=OperationState.RUNNING, claim=evolve(first, number=last.number + 1))
    return _with_voids(after, record), _STARTED


def mark(record: Record, claim: Claim, *, voidable: bool) -> Step:
    """The owner asks to begin an effect. `voidable` says that it can carry the reference."""
    if not holds(record, claim):
        raise fenced(claim)
    if not record.marked:
        return evolve(record, marked=True, voidable=voidable), _MARKED
    if record.voidable and not voidable:
        return evolve(record, voidable=False), _MARKED
    return record, None


def count_mark(record: Record, claim: Claim) -> Step:
    """An effect may already have begun, so this mark cannot be refused."""
    if holds(record, claim):
        return mark(record, claim, voidable=False)
    return _late(record, Event("late_mark", late=claim), _NOTHING_KNOWN)


def set_receipt(record: Record, claim: Claim, text: str | None) -> Step:
    """The effect happened. There is no text if it was refused, or is an inner attempt's."""
    receipt = None if text is None else Receipt(text)
    if not holds(record, claim):
        return _late_commit(record, Event("late_receipt", text, late=claim), receipt)
    after = evolve(record, marked=True, known_committed=True, voidable=False)
    if receipt is not None:
        after = evolve(after, receipt=receipt, has_own_receipt=True)
    return after, Event("receipt", text)


def lower_facts(record: Record, claim: Claim, facts: CleanupFacts) -> Step:
    """An owner with a lease takes back a part of its promise."""
    if not (holds(record, claim) or _awaits_end(record, claim)):
        news = _evidence(claim, InterruptionKind.UNKNOWN, facts, marked=False)
        return _late(record, Event("cleanup_failed", late=claim), news)
    facts = intersect(record.promised_facts, facts)
    if facts == record.promised_facts:
        return record, None
    return evolve(record, promised_facts=facts), Event("cleanup_failed")


def end(record: Record, claim: Claim, ending: Ending) -> Step:
    """The owner's block is over. Only the owner knows whether its marks were refuted."""
    if overrules(record, claim, ending):
        ending = evolve(ending, raised=True, kind=InterruptionKind.TIMEOUT)
    is_holder = holds(record, claim)
    if not (is_holder or _awaits_end(record, claim)):
        return _end_late(record, claim, ending)
    # A forked child may have stored a receipt, of which only the record knows.
    acted = ending.mark_stands or (record.known_committed and not ending.unmarked_effect)
    if not ending.raised and (acted or (ending.returned and is_holder)):
        return _completed(record, ending.result), Event("completed", category=ending.category)
    marked = acted or ending.unmarked_effect
    evidence = _evidence(claim, ending.kind, ending.cleanup, ending.causes, marked=marked)
    if not ending.raised and _is_safe(evidence):
        after = Record(state=OperationState.READY, claim=claim, marked=record.marked)
        return _with_voids(after, record), Event("ended_without_effect", category=ending.category)
    after = evolve(_settle(record, evidence), never_read_reference=ending.never_read_reference)
    if after.state is OperationState.QUARANTINED:
        after = evolve(after, held_by=Hold.END, voidable=record.voidable and ending.voidable)
    return after, Event("interrupted", evidence=evidence, category=ending.category)


def overrules(record: Record, claim: Claim, ending: Ending) -> bool:
    """Whether this end would be a success, but counts as a failure because of a void."""
    return ending.mark_stands and not ending.raised and _may_be_void(record, claim)


def _end_late(record: Record, claim: Claim, ending: Ending) -> Step:
    if ending.mark_stands and not ending.raised:
        text = None if ending.result is None else ending.result.text
        event = Event("late_success", text, late=claim, category=ending.category)
        return _late_commit(record, event, ending.result)
    was_voided = ending.voidable and claim.token in record.voided_tokens
    marked = ending.unmarked_effect or (ending.mark_stands and not was_voided)
    news = _evidence(claim, ending.kind, ending.cleanup, ending.causes, marked=marked)
    evidence = news if ending.raised or not _is_safe(news) else None
    event = Event("late_end", evidence=evidence, late=claim, category=ending.category)
    return _late(record, event, news)


def add_cause(record: Record, token: int, cause: Cause) -> Step:
    """A retry hook failed while it judged the error of the attempt with this token."""
    if record.claim is None or record.claim.token != token or record.evidence is None:
        return record, None
    evidence = evolve(record.evidence, causes=(*record.evidence.causes, cause)[:MAX_CAUSES])
    return evolve(record, evidence=evidence), Event("hook_failed", evidence=evidence)


# The ways out that need no person.


def expire(record: Record, age_seconds: float) -> Step:
    """Fence an owner whose lease is over, and read its mark in the same step."""
    claim = record.claim
    if record.state is not OperationState.RUNNING or claim is None:
        return record, None
    if claim.lease_seconds is None or age_seconds < claim.lease_seconds:
        return record, None
    # The lease's promise ends at the mark: from then on, the owner may be about to send.
    cleanup = NO_FACTS if record.marked else record.promised_facts
    evidence = _evidence(claim, InterruptionKind.TIMEOUT, cleanup, marked=record.marked)
    after = _settle(record, evidence)
    if after.state is OperationState.QUARANTINED:
        after = evolve(after, held_by=Hold.EXPIRY, voidable=record.voidable)
    return after, Event("expired", evidence=evidence)


def complete_by_receipt(record: Record) -> Step:
    """A quarantined attempt that stored its own receipt needs no lookup."""
    if not (record.state is OperationState.QUARANTINED and record.has_own_receipt):
        return record, None
    return _committed(record, "the attempt stored its receipt")


def may_void(record: Record) -> bool:
    """Whether voiding the latest reference would cover every effect that may have begun."""
    return record.state is OperationState.QUARANTINED and record.voidable


def announce_void(record: Record) -> Step:
    """`void` is about to be asked about an expired owner, which may still be at work."""
    if not (may_void(record) and record.held_by is Hold.EXPIRY):
        return record, None
    assert record.claim is not None
    tokens = _remember(record.suspect_tokens, record.claim)
    after = evolve(record, held_by=Hold.ANNOUNCED_VOID, suspect_tokens=tokens)
    return after, Event("void_announced")


def take_answer(record: Record, *, found: bool, receipt: Receipt | None, voided: bool) -> Step:
    """The outside system was asked about this very record: first to void, and then to find."""
    if found:
        return _committed(record, "a lookup found it", receipt=receipt)
    if not (voided and may_void(record)):  # the request may still be on its way
        return record, None
    cleanup = None
    if record.held_by is not Hold.END:
        # The owner may be alive, but what it sends is void, so its lease's promise holds again.
        assert record.claim is not None
        cleanup = record.promised_facts
        suspects = tuple(each for each in record.suspect_tokens if each != record.claim.token)
        tokens = _remember(record.voided_tokens, record.claim)
        record = evolve(record, voided_tokens=tokens, suspect_tokens=suspects)
    return _not_committed(record, "its reference is void, and a lookup found nothing", cleanup)


# The ways out that take a person, or a supervisor.


def recover(
    record: Record, name: str, number: int, kind: InterruptionKind, cleanup: CleanupFacts, note: str
) -> Step:
    claim = _expect(record, name, OperationState.RUNNING, number)
    if kind is InterruptionKind.UNKNOWN:
        cleanup = intersect(cleanup, UNFINALIZED)
    evidence = _evidence(claim, kind, cleanup, marked=record.marked)
    return _settle(record, evidence), Event("recovered", note, evidence)


def resolve(
    record: Record,
    name: str,
    number: int,
    *,
    committed: bool,
    note: str,
    cleanup: CleanupFacts | None,
    receipt: str | None,
) -> Step:
    _expect(record, name, OperationState.QUARANTINED, number)
    if committed:
        return _committed(record, note, cleanup, None if receipt is None else Receipt(receipt))
    if record.known_committed:
        raise StateConflictError(f"operation {name!r} has a receipt or a success: it committed")
    return _not_committed(evolve(record, receipt=None), note, cleanup)


def correct_receipt(record: Record, name: str, text: str, note: str) -> Step:
    if record.state is not OperationState.COMPLETED:
        raise StateConflictError(f"operation {name!r} is {record.state.value}, not completed")
    old = record.receipt_text
    before = "there was no receipt" if old is None else f"the receipt was: {old}"
    return evolve(record, receipt=Receipt(text)), Event("receipt_corrected", f"{note} ({before})")


def withdraw(record: Record, name: str) -> Step:
    if record.state is OperationState.COMPLETED:
        raise StateConflictError(f"operation {name!r} is completed, and cannot be withdrawn")
    if record.state is OperationState.WITHDRAWN:
        return record, None
    return evolve(record, state=OperationState.WITHDRAWN, held_by=None), Event("withdrawn")


def restore(record: Record) -> Step:
    """Whole attempts may be missing from the record, so no earlier fact can be kept."""
    if record.claim is None or record.state in (OperationState.COMPLETED, OperationState.WITHDRAWN):
        return record, None
    evidence = _weakest(record.claim, record.evidence or _NOTHING_KNOWN, _NOTHING_KNOWN)
    return _settle(record, evidence), Event("restored", evidence=evidence)


# Shared by the steps.


def holds(record: Record, claim: Claim) -> bool:
    return record.state is OperationState.RUNNING and is_latest(record, claim)


def has_intent(record: Record, intent: str | None) -> bool:
    """Whether the latest attempt is known to have had this intent."""
    return record.claim is not None and record.claim.intent == intent


def accepts(record: Record, intent: str | None) -> bool:
    """Whether a call with this intent may run the operation, look for it, or have its result.

    An operation that was stored without an intent accepts any, so that a program can add one.
    """
    return record.claim is None or record.claim.intent in (None, intent)


def fenced(claim: Claim) -> AttemptSealedError:
    name = claim.operation
    return AttemptSealedError(f"attempt {claim.number} of {name!r} was fenced", name)


def is_latest(record: Record, claim: Claim) -> bool:
    return record.claim is not None and record.claim.token == claim.token


def _awaits_end(record: Record, claim: Claim) -> bool:
    """Whether this owner's expiry is all that holds the operation."""
    return record.held_by in (Hold.EXPIRY, Hold.ANNOUNCED_VOID) and is_latest(record, claim)


def _may_be_void(record: Record, claim: Claim) -> bool:
    return claim.token in record.suspect_tokens + record.voided_tokens


def _remember(tokens: tuple[int, ...], claim: Claim) -> tuple[int, ...]:
    return (*tokens, claim.token)[-MAX_VOIDED_OWNERS:]


def _with_voids(after: Record, before: Record) -> Record:
    """An expired owner can wake up at any later time, so each new record keeps these tokens."""
    if not (before.voided_tokens or before.suspect_tokens):
        return after
    return evolve(after, voided_tokens=before.voided_tokens, suspect_tokens=before.suspect_tokens)


def _is_safe(evidence: InterruptionEvidence) -> bool:
    return decide(evidence) is RetryDisposition.SAFE_TO_RETRY


def _settle(record: Record, evidence: InterruptionEvidence) -> Record:
    """Ask the rule. A step whose quarantine a void may end has to set `voidable` again."""
    state = OperationState.READY if _is_safe(evidence) else OperationState.QUARANTINED
    return evolve(record, state=state, evidence=evidence, held_by=None, voidable=False)


def _completed(
    record: Record, receipt: Receipt | None, evidence: InterruptionEvidence | None = None
) -> Record:
    after = Record(
        state=OperationState.COMPLETED,
        claim=record.claim,
        marked=record.marked,
        known_committed=True,
        receipt=receipt or record.receipt,
        evidence=evidence,
    )
    return _with_voids(after, record)


def _committed(
    record: Record, note: str, cleanup: CleanupFacts | None = None, receipt: Receipt | None = None
) -> Step:
    evidence = _finding(record, cleanup, committed=True)
    return _completed(record, receipt, evidence), Event("resolved_committed", note, evidence)


def _not_committed(record: Record, note: str, cleanup: CleanupFacts | None) -> Step:
    evidence = _finding(record, cleanup, committed=False)
    return _settle(record, evidence), Event("resolved_not_committed", note, evidence)


def _finding(
    record: Record, cleanup: CleanupFacts | None, *, committed: bool
) -> InterruptionEvidence:
    assert record.claim is not None
    known = record.evidence or _NOTHING_KNOWN
    cleanup = cleanup or known.cleanup
    return _evidence(record.claim, known.kind, cleanup, known.causes, marked=committed)


def _late_commit(record: Record, event: Event, receipt: Receipt | None) -> Step:
    """A fenced owner reports a success or a receipt."""
    owner = event.late
    assert owner is not None
    after, _ = _late(record, event, _NOTHING_KNOWN)
    if record.state is OperationState.COMPLETED or _may_be_void(record, owner):
        return after, event
    is_own = receipt is not None and is_latest(after, owner)
    # The first receipt stays. But an owner with a lease may be only slow, and may replace its own.
    replaces = record.receipt is None or (is_own and owner.lease_seconds is not None)
    if replaces and has_intent(after, owner.intent):
        after = evolve(after, receipt=receipt)
    after = evolve(after, known_committed=True, has_own_receipt=record.has_own_receipt or is_own)
    return after, event


def _late(record: Record, event: Event, news: InterruptionEvidence) -> Step:
    """A fenced owner reports `news`."""
    owner = event.late
    assert owner is not None
    if record.state is OperationState.COMPLETED:
        return record, event
    latest = record.claim or owner  # the journal may have forgotten the name
    after = evolve(record, claim=latest)
    if record.state is OperationState.WITHDRAWN:  # it stays so, but its evidence must stay true
        if record.evidence is not None:
            return evolve(after, evidence=_weakest(latest, record.evidence, news)), event
        return evolve(after, evidence=event.evidence if is_latest(after, owner) else None), event
    if _is_safe(news):
        return record, event if record.claim else None  # an unknown name stays unknown
    # This fences a running attempt too, and of that one nothing is known yet.
    known = _NOTHING_KNOWN if record.state is OperationState.RUNNING else record.evidence or news
    after = _settle(after, _weakest(latest, known, news))
    # A slow owner reports its receipt and then ends, and that end still counts. After an announced
    # void it does not: the receipt was not stored, so the end could free work that has committed.
    if record.held_by is Hold.EXPIRY and is_latest(record, owner):
        after = evolve(after, held_by=Hold.EXPIRY)
    return after, event


def _evidence(
    claim: Claim,
    kind: InterruptionKind,
    cleanup: CleanupFacts,
    causes: tuple[Cause, ...] = (),
    *,
    marked: bool,
) -> InterruptionEvidence:
    return InterruptionEvidence(
        kind=kind,
        effect=ExternalEffectDisposition.MAY_HAVE_COMMITTED
        if marked
        else ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT,
        cleanup=cleanup,
        attempt=claim.attempt_id(),
        causes=causes[:MAX_CAUSES],
    )


def _weakest(
    claim: Claim, known: InterruptionEvidence, news: InterruptionEvidence
) -> InterruptionEvidence:
    marked = ExternalEffectDisposition.MAY_HAVE_COMMITTED in (known.effect, news.effect)
    cleanup = intersect(known.cleanup, news.cleanup)
    return _evidence(claim, known.kind, cleanup, known.causes or news.causes, marked=marked)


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


def refusal(record: Record, name: str, age_seconds: float) -> AttemptRefusedError:
    """Why an operation that is not ready lets no attempt in."""
    claim = record.claim
    if record.state is OperationState.COMPLETED:
        completed = AlreadyCompletedError(name, record.receipt_text)
        if record.receipt is not None and record.receipt.form != "unknown":
            completed._receipt_form = record.receipt.form
        return completed
    if record.state is OperationState.WITHDRAWN:
        return WithdrawnError(f"operation {name!r} was withdrawn", name)
    if claim is None:
        return AttemptRefusedError(
            f"operation {name!r} is unknown, and the restored journal has not been released", name
        )
    if record.state is OperationState.RUNNING:
        return AttemptInProgressError(
            f"operation {name!r} has a running attempt, which pid {claim.pid} on {claim.host!r} "
            f"started {age_seconds:.0f} s ago",
            name,
            None if claim.lease_seconds is None else max(claim.lease_seconds - age_seconds, 0.0),
        )
    return QuarantinedError(name, record.evidence or _NOTHING_KNOWN)
