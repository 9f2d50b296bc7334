"""The rule's whole state space, and a check of a consumer's function over it."""

from collections.abc import Callable
from itertools import product

from .. import (
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    RetryDisposition,
    decide,
    wire,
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


def check_decision(function: Callable[[InterruptionEvidence], RetryDisposition]) -> None:
    """Raise `AssertionError` unless `function` gives the rule's verdict in every state.

    A wrong "safe" is reported before a wrong "quarantine".
    """
    for verdict in (RetryDisposition.QUARANTINE_REQUIRED, RetryDisposition.SAFE_TO_RETRY):
        for state in states_with(verdict):
            replay = f"\nReplay: function(wire.loads({wire.dumps(state)!r}))"
            try:
                answer = function(state)
            except Exception as error:
                raise AssertionError(f"expected {verdict}, got {error!r}{replay}") from error
            if answer is not verdict:
                raise AssertionError(f"expected {verdict}, got {answer!r}{replay}")
