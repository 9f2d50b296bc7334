"""Cleanup facts only ever go down when two accounts meet."""

from ... import CleanupFacts

ALL_FACTS = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=True)
NO_FACTS = CleanupFacts(context_closed=False, resources_reclaimed=False, evidence_finalized=False)
UNCLEAN = CleanupFacts(context_closed=False, resources_reclaimed=False, evidence_finalized=True)
UNRECLAIMED = CleanupFacts(context_closed=True, resources_reclaimed=False, evidence_finalized=True)
UNFINALIZED = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=False)


def intersect(one: CleanupFacts, other: CleanupFacts) -> CleanupFacts:
    return CleanupFacts(
        context_closed=one.context_closed and other.context_closed,
        resources_reclaimed=one.resources_reclaimed and other.resources_reclaimed,
        evidence_finalized=one.evidence_finalized and other.evidence_finalized,
    )
