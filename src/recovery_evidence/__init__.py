"""Decide from evidence whether an interrupted task may run again.

This module is the domain: the values that describe an interruption, and the rule that judges them.
It has no I/O, clock or global state. Start with `InterruptionEvidence` and `decide`.

The values are frozen and hashable, and take keyword arguments only. A wrong type is a `TypeError`,
and a wrong value is a `ValueError`. Types must match exactly, so `1` is not accepted for a bool,
nor a list for a tuple.
"""

from ._outcomes import Interrupted, Outcome, TerminalCategory, classify
from ._rule import QuarantineReason, RetryDisposition, decide, explain
from ._util.public import publish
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
    "Interrupted",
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
