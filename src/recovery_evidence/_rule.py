"""The rule: safe exactly when no effect had begun and all three cleanup facts hold."""

from enum import Enum
from typing import NoReturn

from ._util.checks import check_type, wrong_type
from ._values import AttemptId, ExternalEffectDisposition, InterruptionEvidence


class RetryDisposition(Enum):
    """The verdict of `decide`.

    Compare it with `is`. Asking for its truth value raises `TypeError`, so `if decide(evidence):`
    cannot retry by accident.

    Attributes:
        SAFE_TO_RETRY: Running the work again cannot repeat an effect.
        QUARANTINE_REQUIRED: Do not run it again until something shows what happened.
    """

    SAFE_TO_RETRY = "safe_to_retry"
    QUARANTINE_REQUIRED = "quarantine_required"

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a verdict has no truth value: write `verdict is RetryDisposition.SAFE_TO_RETRY`"
        )


class QuarantineReason(Enum):
    """One reason why evidence is not safe. `explain` lists them.

    Attributes:
        EFFECT_MAY_HAVE_COMMITTED: The outside world may have changed.
        CONTEXT_NOT_CLOSED: The cleanup fact `context_closed` is false.
        RESOURCES_NOT_RECLAIMED: The cleanup fact `resources_reclaimed` is false.
        EVIDENCE_NOT_FINALIZED: The cleanup fact `evidence_finalized` is false.
        ATTEMPT_MISMATCH: The evidence is not about the attempt that was expected.
    """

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
        "Confirm that every connection, session and transaction of the attempt is closed."
    ),
    QuarantineReason.RESOURCES_NOT_RECLAIMED: (
        "Stop whatever the attempt left running, and confirm that nothing of it can still act."
    ),
    QuarantineReason.EVIDENCE_NOT_FINALIZED: (
        "Find out how the attempt ended, and complete its record."
    ),
    QuarantineReason.ATTEMPT_MISMATCH: "Get the evidence of the attempt that you mean to retry.",
}

# These are looked up once, because finding a member on its enum is slower than all of `decide`.
_BEFORE = ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT
_SAFE = RetryDisposition.SAFE_TO_RETRY
_QUARANTINE = RetryDisposition.QUARANTINE_REQUIRED


def decide(
    evidence: InterruptionEvidence, *, expected: AttemptId | None = None
) -> RetryDisposition:
    """Say whether interrupted work may run again.

    It may if the interruption came before any external effect, and all three cleanup facts hold.

    Args:
        evidence: What is known about the interruption.
        expected: The attempt that you mean to retry. Give it when evidence can be stale, as when
            it comes from a queue. Evidence about another attempt, or about none, then quarantines.

    Returns:
        `RetryDisposition.SAFE_TO_RETRY` or `RetryDisposition.QUARANTINE_REQUIRED`.

    Raises:
        TypeError: An argument has the wrong type. A mock is refused too.

    Example:
        >>> import recovery_evidence as rev
        >>> evidence = rev.InterruptionEvidence(
        ...     kind=rev.InterruptionKind.TIMEOUT,
        ...     effect=rev.ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT,
        ...     cleanup=rev.CleanupFacts(
        ...         context_closed=True, resources_reclaimed=True, evidence_finalized=True
        ...     ),
        ... )
        >>> rev.decide(evidence) is rev.RetryDisposition.SAFE_TO_RETRY
        True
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
    """List the reasons why interrupted work may not run again.

    Args:
        evidence: What is known about the interruption.
        expected: The attempt that you mean to retry, as for `decide`.

    Returns:
        Every reason that applies, in the order of `QuarantineReason`. The tuple is empty exactly
        when `decide` says that a retry is safe.

    Raises:
        TypeError: An argument has the wrong type.

    Example:
        >>> import recovery_evidence as rev
        >>> evidence = rev.InterruptionEvidence(
        ...     kind=rev.InterruptionKind.TIMEOUT,
        ...     effect=rev.ExternalEffectDisposition.MAY_HAVE_COMMITTED,
        ...     cleanup=rev.CleanupFacts(
        ...         context_closed=True, resources_reclaimed=True, evidence_finalized=True
        ...     ),
        ... )
        >>> for reason in rev.explain(evidence):
        ...     print(reason.name, "-", reason.remedy)
        EFFECT_MAY_HAVE_COMMITTED - Ask the outside system whether the effect happened.
    """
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
