"""A retry loop that asks the rule. It retries a failed connection, and stops at a lost answer."""

from recovery_evidence import (
    CleanupFacts,
    Interrupted,
    InterruptionEvidence,
    InterruptionKind,
    RetryDisposition,
    decide,
)
from recovery_evidence import ExternalEffectDisposition as Effect


def charge(number):  # stands for your code: first it cannot connect, and then its answer is lost
    effect = Effect.INTERRUPTED_BEFORE_EXTERNAL_EFFECT if number == 1 else Effect.MAY_HAVE_COMMITTED
    clean = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=True)
    raise Interrupted(
        InterruptionEvidence(kind=InterruptionKind.ERROR, effect=effect, cleanup=clean)
    )


for number in (1, 2, 3):
    try:
        charge(number)
        break
    except Interrupted as error:
        verdict = decide(error.evidence)
        print(number, verdict.name)  # 1 SAFE_TO_RETRY, and then 2 QUARANTINE_REQUIRED
        if verdict is not RetryDisposition.SAFE_TO_RETRY:
            break
