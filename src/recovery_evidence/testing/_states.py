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
    """Each combination of kind, effect and cleanup facts, the plainest first."""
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
