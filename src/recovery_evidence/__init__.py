"""Decide from evidence whether an interrupted task may run again.

This is the domain: values, the rule and outcomes. It has no I/O, clock or global state.
"""

from ._outcomes import Outcome, TerminalCategory, classify
from ._public import publish
from ._rule import QuarantineReason, RetryDisposition, decide, explain
from ._values import (
    AttemptId,
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    intent_digest,
)

__all__ = [
    "AttemptId",
    "Cause",
    "CleanupFacts",
    "ExternalEffectDisposition",
    "InterruptionEvidence",
    "InterruptionKind",
    "Outcome",
    "QuarantineReason",
    "RetryDisposition",
    "TerminalCategory",
    "classify",
    "decide",
    "explain",
    "intent_digest",
]

publish(globals())
