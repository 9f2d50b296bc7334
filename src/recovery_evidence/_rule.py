"""The rule: safe exactly when no effect had begun and all three cleanup facts hold."""

from enum import Enum
from typing import NoReturn

from ._checks import check_type, wrong_type
from ._values import AttemptId, ExternalEffectDisposition, InterruptionEvidence


class RetryDisposition(Enum):
    """The verdict. Compare it with `is`: it has no truth value."""

    SAFE_TO_RETRY = "safe_to_retry"
    QUARANTINE_REQUIRED = "quarantine_required"

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a verdict has no truth value: write `verdict is RetryDisposition.SAFE_TO_RETRY`"
        )


class QuarantineReason(Enum):
    """Why evidence is not safe."""

    EFFECT_MAY_HAVE_COMMITTED = "effect_may_have_committed"
    CONTEXT_NOT_CLOSED = "context_not_closed"
    RESOURCES_NOT_RECLAIMED = "resources_not_reclaimed"
    EVIDENCE_NOT_FINALIZED = "evidence_not_finalized"
    ATTEMPT_MISMATCH = "attempt_mismatch"

    @property
    def remedy(self) -> str:
        """One sentence that says what a person should do about it."""
        return _REMEDIES[self]


_REMEDIES = {
    QuarantineReason.EFFECT_MAY_HAVE_COMMITTED: (
        "Ask the outside system whether the effect happened."
    ),
    QuarantineReason.CONTEXT_NOT_CLOSED: (
        "Close the attempt's browser context or session, and confirm that it is closed."
    ),
    QuarantineReason.RESOURCES_NOT_RECLAIMED: (
        "Stop whatever the attempt left running, and confirm that nothing of it can still act."
    ),
    QuarantineReason.EVIDENCE_NOT_FINALIZED: (
        "Find out how the attempt ended, and complete its record."
    ),
    QuarantineReason.ATTEMPT_MISMATCH: "Get the evidence of the attempt that you mean to retry.",
}

# Looking a member up on its enum costs more than the rest of `decide`.
_BEFORE = ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT
_SAFE = RetryDisposition.SAFE_TO_RETRY
_QUARANTINE = RetryDisposition.QUARANTINE_REQUIRED


def decide(
    evidence: InterruptionEvidence, *, expected: AttemptId | None = None
) -> RetryDisposition:
    """Say whether the interrupted work may run again.

    With `expected`, evidence for another attempt, or for none, quarantines.
    """
    if type(evidence) is not InterruptionEvidence:
        wrong_type("evidence", evidence, "InterruptionEvidence")
    if expected is not None:
        check_type("expected", expected, AttemptId)
        if evidence.attempt != expected:
            return _QUARANTINE
    facts = evidence.cleanup
    if (
        evidence.effect is _BEFORE
        and facts.context_closed
        and facts.resources_reclaimed
        and facts.evidence_finalized
    ):
        return _SAFE
    return _QUARANTINE


def explain(
    evidence: InterruptionEvidence, *, expected: AttemptId | None = None
) -> tuple[QuarantineReason, ...]:
    """Every reason to quarantine, in the enum's order. Empty exactly when `decide` says safe."""
    if decide(evidence, expected=expected) is _SAFE:
        return ()
    facts = evidence.cleanup
    applies = {
        QuarantineReason.EFFECT_MAY_HAVE_COMMITTED: evidence.effect is not _BEFORE,
        QuarantineReason.CONTEXT_NOT_CLOSED: not facts.context_closed,
        QuarantineReason.RESOURCES_NOT_RECLAIMED: not facts.resources_reclaimed,
        QuarantineReason.EVIDENCE_NOT_FINALIZED: not facts.evidence_finalized,
        QuarantineReason.ATTEMPT_MISMATCH: expected is not None and evidence.attempt != expected,
    }
    return tuple(reason for reason, holds in applies.items() if holds)
