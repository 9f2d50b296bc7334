"""What recording raises. None is an OSError, which HTTP clients would wrap or swallow."""

from typing_extensions import override

from .. import InterruptionEvidence, explain, wire
from .._checks import check_type


class AttemptRefusedError(Exception):
    """An attempt, or an effect inside one, was not let in. `operation` is its name, if any.

    A refusal's `args` are plain JSON values that rebuild it, as a queue's result store needs.
    """

    operation: str | None = None

    def __init__(self, message: str = "", operation: str | None = None) -> None:
        self.args = (message,) if operation is None else (message, operation)
        self.operation = operation

    @override
    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class AttemptInProgressError(AttemptRefusedError):
    """Another attempt is running, or its owner died and nobody has recovered it.

    `retry_after` is the seconds left of that attempt's lease, or None if it has no lease.
    """

    def __init__(
        self, message: str = "", operation: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message, operation)
        self.retry_after = retry_after
        if retry_after is not None:
            self.args = (message, operation, retry_after)


class WithdrawnError(AttemptRefusedError):
    """The operation was withdrawn, for good."""


class IntentMismatchError(AttemptRefusedError):
    """The name is known, but with another intent."""


class AttemptSealedError(AttemptRefusedError):
    """No open attempt covers this effect, so it must not start. An earlier one may have."""


class AlreadyCompletedError(AttemptRefusedError):
    """The effect has happened. `receipt` is the one recorded, if any."""

    def __init__(self, operation: str, receipt: str | None) -> None:
        self.args = (operation, receipt)
        self.operation = operation
        self.receipt = receipt

    @override
    def __str__(self) -> str:
        return f"operation {self.args[0]!r} is already completed"


class QuarantinedError(AttemptRefusedError):
    """Someone has to look at the operation before it may run again."""

    def __init__(self, operation: str, evidence: InterruptionEvidence | str) -> None:
        if isinstance(evidence, str):
            evidence = wire.loads(evidence)
        self.args = (operation, wire.dumps(evidence))
        self.operation = operation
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
