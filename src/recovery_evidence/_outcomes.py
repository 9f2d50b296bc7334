"""How an attempt ended, from what it reported and what an outside observer saw."""

from enum import Enum
from typing import Literal, final

import attrs

from ._bounds import MAX_NAME_CHARS
from ._checks import Sealed, check_text, check_type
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
    """Every started attempt ends in exactly one of these."""

    COMPLETED = "completed"
    STRUCTURED_FAILURE = "structured_failure"
    EXPECTED_INJECTED_TERMINATION = "expected_injected_termination"
    EXTERNALLY_OBSERVED_TERMINATION = "externally_observed_termination"
    UNRESOLVED_DISAPPEARANCE = "unresolved_disappearance"


@final
@attrs.frozen(kw_only=True)
class Outcome(Sealed):
    """The end of one attempt. It has evidence, for that same attempt, unless it completed."""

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

    `report` is what the attempt said of itself. `observed` is how an observer outside its failure
    domain saw it end: "clean", any other label (such as "SIGKILL"), or None if nobody saw.
    `announced` is the label of a termination that the harness declared before causing it.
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
