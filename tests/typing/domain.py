"""Never run. Both checkers must need every ignore below, and report nothing else."""

from typing import assert_type

from recovery_evidence import (
    AttemptId,
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    QuarantineReason,
    RetryDisposition,
    decide,
    explain,
    intent_digest,
    wire,
)

facts = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=True)
kind = InterruptionKind.TIMEOUT
effect = ExternalEffectDisposition.MAY_HAVE_COMMITTED
attempt = AttemptId(operation="a", number=1, intent=intent_digest(b""))
cause = Cause.from_exception(OSError(), describe=str)
evidence = InterruptionEvidence(kind=kind, effect=effect, cleanup=facts, causes=(cause,))

assert_type(decide(evidence, expected=attempt), RetryDisposition)
assert_type(explain(evidence), tuple[QuarantineReason, ...])
assert_type(evidence.recovery_complete, bool)
assert_type(wire.loads(wire.dumps(evidence)), InterruptionEvidence)

CleanupFacts(True, True, True)  # type: ignore
CleanupFacts(context_closed=True, resources_reclaimed=True)  # type: ignore
CleanupFacts(context_closed=1, resources_reclaimed=True, evidence_finalized=True)  # type: ignore
InterruptionEvidence(kind="timeout", effect=effect, cleanup=facts)  # type: ignore
InterruptionEvidence(kind=kind, effect=kind, cleanup=facts)  # type: ignore
InterruptionEvidence(kind=kind, effect=effect, cleanup=facts, causes=[cause])  # type: ignore
AttemptId(operation="a", number="1")  # type: ignore
decide(wire.to_dict(evidence))  # type: ignore
decide(evidence, attempt)  # type: ignore
decide(evidence, expected="a")  # type: ignore
intent_digest("text")  # type: ignore
facts.context_closed = False  # type: ignore


class Child(CleanupFacts):  # type: ignore
    pass
