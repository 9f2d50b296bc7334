"""How an attempt ended, from what it reported and what an outside observer saw."""

from enum import Enum
from typing import Literal, final

import attrs

from ._util.bounds import MAX_NAME_CHARS
from ._util.checks import NoSubclasses, check_text, check_type
from ._values import (
    AttemptId,
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
)

_CLEAN = "clean"


class TerminalCategory(Enum):
    """How an attempt ended. Every attempt that starts ends in exactly one of these.

    Attributes:
        COMPLETED: It reported success, and was seen to end cleanly.
        STRUCTURED_FAILURE: It reported an error.
        EXPECTED_INJECTED_TERMINATION: A test harness announced a kill, and that kill was seen.
        EXTERNALLY_OBSERVED_TERMINATION: It was seen to end in any other way, such as a timeout or
            someone else's kill.
        UNRESOLVED_DISAPPEARANCE: Nobody saw it end and it reported no error, or the observer
            itself failed.
    """

    COMPLETED = "completed"
    STRUCTURED_FAILURE = "structured_failure"
    EXPECTED_INJECTED_TERMINATION = "expected_injected_termination"
    EXTERNALLY_OBSERVED_TERMINATION = "externally_observed_termination"
    UNRESOLVED_DISAPPEARANCE = "unresolved_disappearance"


@final
@attrs.frozen(kw_only=True)
class Outcome(NoSubclasses):
    """The end of one attempt, whether it succeeded or not. `classify` makes one.

    Attributes:
        category: How the attempt ended.
        attempt: Which attempt this is, if that is known.
        evidence: `None` if the attempt completed, and otherwise the evidence about that same
            attempt. After a disappearance its kind must be `UNKNOWN` and `evidence_finalized` must
            be false, so it always quarantines.
    """

    category: TerminalCategory
    attempt: AttemptId | None = None
    evidence: InterruptionEvidence | None = None

    def __attrs_post_init__(self) -> None:
        check_type("category", self.category, TerminalCategory)
        if self.attempt is not None:
            check_type("attempt", self.attempt, AttemptId)
        evidence = self.evidence
        if evidence is None:
            if self.category is not TerminalCategory.COMPLETED:
                raise ValueError("evidence: expected some, as the attempt did not complete")
            return
        check_type("evidence", evidence, InterruptionEvidence)
        if self.category is TerminalCategory.COMPLETED:
            raise ValueError("evidence: expected none, as the attempt completed")
        if evidence.attempt != self.attempt:
            raise ValueError("evidence: expected the same attempt as the outcome's")
        if self.category is TerminalCategory.UNRESOLVED_DISAPPEARANCE and (
            evidence.kind is not InterruptionKind.UNKNOWN or evidence.cleanup.evidence_finalized
        ):
            raise ValueError("evidence: expected it unfinalized and of kind unknown")


class Interrupted(Exception):
    """An exception that carries evidence, for code that has watched something fail.

    A retry loop catches it, and asks `decide` about its `evidence`. Raised in the block of a
    recorded attempt, it gives the attempt its kind and its causes. There, its effect and its
    cleanup facts can only count against a retry, and never for one.

    Args:
        evidence: What was seen.
    """

    def __init__(self, evidence: InterruptionEvidence) -> None:
        check_type("evidence", evidence, InterruptionEvidence)
        super().__init__(evidence)
        self.evidence = evidence


def classify(
    *,
    attempt: AttemptId | None,
    report: Literal["success", "failure"] | None,
    observed: str | None,
    effect: ExternalEffectDisposition,
    cleanup: CleanupFacts,
    kind: InterruptionKind = InterruptionKind.UNKNOWN,
    causes: tuple[Cause, ...] = (),
    announced: str | None = None,
    observer_failed: bool = False,
) -> Outcome:
    """Turn what an observer saw into an outcome.

    An observer is something that survives the attempt's death, such as a parent process. Use this
    function to write your own. `adapters.process.run` is one that is ready made.

    Args:
        attempt: Which attempt was observed, or `None`.
        report: What the attempt said about itself: `"success"`, `"failure"`, or `None` if it said
            nothing. After `"success"`, the effect counts as `MAY_HAVE_COMMITTED`.
        observed: How the observer saw it end: `"clean"`, a label of your own such as `"SIGKILL"`,
            or `None` if nobody saw.
        effect: Whether the outside world may have changed.
        cleanup: What the observer confirmed afterwards.
        kind: What interrupted the attempt.
        causes: What went wrong, with the first cause first.
        announced: The label of a kill that your harness declared before it caused it. The kill
            counts as injected only if `observed` is the same label.
        observer_failed: Whether the observer itself broke down. That makes the outcome a
            disappearance, whatever else was seen.

    Returns:
        An outcome, which has evidence unless the attempt completed.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `report` is some other text, or a label is empty or too long.

    Example:
        >>> from recovery_evidence import CleanupFacts, ExternalEffectDisposition, classify
        >>> outcome = classify(
        ...     attempt=None,
        ...     report=None,
        ...     observed="SIGKILL",
        ...     announced="SIGKILL",
        ...     effect=ExternalEffectDisposition.MAY_HAVE_COMMITTED,
        ...     cleanup=CleanupFacts(
        ...         context_closed=True, resources_reclaimed=True, evidence_finalized=True
        ...     ),
        ... )
        >>> outcome.category.name
        'EXPECTED_INJECTED_TERMINATION'
    """
    if report is not None:
        check_type("report", report, str)
        if report not in ("success", "failure"):
            raise ValueError("report: expected 'success', 'failure' or None")
    for field, label in (("observed", observed), ("announced", announced)):
        if label is not None:
            check_text(field, label, MAX_NAME_CHARS, 1)
    check_type("observer_failed", observer_failed, bool)
    evidence = InterruptionEvidence(
        kind=kind, effect=effect, cleanup=cleanup, attempt=attempt, causes=causes
    )

    category = _category(report, observed, announced, observer_failed)
    if category is TerminalCategory.COMPLETED:
        return Outcome(category=category, attempt=attempt)
    if report == "success":
        evidence = attrs.evolve(evidence, effect=ExternalEffectDisposition.MAY_HAVE_COMMITTED)
    if category is TerminalCategory.UNRESOLVED_DISAPPEARANCE:
        unfinalized = attrs.evolve(cleanup, evidence_finalized=False)
        evidence = attrs.evolve(evidence, kind=InterruptionKind.UNKNOWN, cleanup=unfinalized)
    return Outcome(category=category, attempt=attempt, evidence=evidence)


def _category(
    report: str | None, observed: str | None, announced: str | None, observer_failed: bool
) -> TerminalCategory:
    if observer_failed:
        return TerminalCategory.UNRESOLVED_DISAPPEARANCE
    if report == "failure":
        return TerminalCategory.STRUCTURED_FAILURE
    if observed is None:
        return TerminalCategory.UNRESOLVED_DISAPPEARANCE
    if observed == _CLEAN:
        if report == "success":
            return TerminalCategory.COMPLETED
    elif observed == announced:
        return TerminalCategory.EXPECTED_INJECTED_TERMINATION
    return TerminalCategory.EXTERNALLY_OBSERVED_TERMINATION
