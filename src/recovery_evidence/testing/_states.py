"""The rule's whole state space."""

from itertools import product

from .. import (
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    RetryDisposition,
    decide,
)


def all_states() -> tuple[InterruptionEvidence, ...]:
    """List the rule's whole state space.

    Returns:
        One piece of evidence for each combination of kind, effect and cleanup facts. None has an
        attempt or a cause.

    Example:
        >>> from recovery_evidence import testing
        >>> len(testing.all_states())
        128
    """
    return tuple(
        InterruptionEvidence(
            kind=kind,
            effect=effect,
            cleanup=CleanupFacts(
                context_closed=closed, resources_reclaimed=reclaimed, evidence_finalized=finalized
            ),
        )
        for kind, effect, (closed, reclaimed, finalized) in product(
            InterruptionKind, ExternalEffectDisposition, product((True, False), repeat=3)
        )
    )


def states_with(verdict: RetryDisposition) -> list[InterruptionEvidence]:
    return [state for state in all_states() if decide(state) is verdict]
