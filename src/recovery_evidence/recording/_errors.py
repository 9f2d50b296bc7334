"""What recording raises. None is an OSError, which HTTP clients would wrap or swallow."""

from typing_extensions import override

from .. import InterruptionEvidence, explain
from .._checks import check_type


class AttemptRefusedError(Exception):
    """The gate stayed shut, and nothing ran."""


class AttemptInProgressError(AttemptRefusedError):
    """Another attempt is running, or its owner died and nobody has recovered it."""


class WithdrawnError(AttemptRefusedError):
    """The operation was withdrawn, for good."""


class IntentMismatchError(AttemptRefusedError):
    """The name is known, but with another intent."""


class AttemptSealedError(AttemptRefusedError):
    """No open attempt covers this effect, so it must not start."""


class AlreadyCompletedError(AttemptRefusedError):
    """The effect has happened. `receipt` is the one recorded, if any."""

    def __init__(self, operation: str, receipt: str | None) -> None:
        super().__init__(operation, receipt)
        self.receipt = receipt

    @override
    def __str__(self) -> str:
        return f"operation {self.args[0]!r} is already completed"


class QuarantinedError(AttemptRefusedError):
    """Someone has to look at the operation before it may run again."""

    def __init__(self, operation: str, evidence: InterruptionEvidence) -> None:
        super().__init__(operation, evidence)
        self.evidence = evidence
        self.reasons = explain(evidence)

    @override
    def __str__(self) -> str:
        reasons = ", ".join(reason.value for reason in self.reasons)
        return f"operation {self.args[0]!r} is quarantined: {reasons}"


class StateConflictError(Exception):
    """The operation is not as the caller last saw it. Nothing was changed."""


class JournalError(Exception):
    """The journal could not be read or written."""


class Interrupted(Exception):
    """Carries an observer's evidence.

    Raised in an attempt's block, it gives the attempt its kind and causes. Its effect and facts
    count only against a retry, never for one.
    """

    def __init__(self, evidence: InterruptionEvidence) -> None:
        check_type("evidence", evidence, InterruptionEvidence)
        super().__init__(evidence)
        self.evidence = evidence
