"""What recording raises. No class here is an OSError, which HTTP clients wrap or swallow."""

from typing import Literal

from typing_extensions import override

from .. import Interrupted as Interrupted  # pickles of release 0.1 look for it here
from .. import InterruptionEvidence, explain, wire

# It is defined here, below the core, because a refusal carries it to `once`.
ReceiptForm = Literal["text", "json", "unknown"]


class AttemptRefusedError(Exception):
    """An attempt, or an effect inside one, was not let in. The other refusals derive from this.

    It is raised as itself when a name has used all its attempts, when attempts nest too deeply, and
    for an unknown name in a restored journal that has not been released. The `args` of every
    refusal are plain JSON values that rebuild it, so that a queue can store it as a task's result.

    Args:
        message: Why, in words.
        operation: The operation's name, or None if it is not known.
    """

    operation: str | None = None

    def __init__(self, message: str = "", operation: str | None = None) -> None:
        self.args = (message,) if operation is None else (message, operation)
        self.operation = operation

    @override
    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class AttemptInProgressError(AttemptRefusedError):
    """Another attempt is running, or its process died and nobody has ended the attempt yet.

    Args:
        message: Why, in words.
        operation: The operation's name, or None if it is not known.
        retry_after: The seconds that are left of that attempt's lease, or None if it has none.
    """

    def __init__(
        self, message: str = "", operation: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message, operation)
        self.retry_after = retry_after
        if retry_after is not None:
            self.args = (message, operation, retry_after)


class WithdrawnError(AttemptRefusedError):
    """Someone gave the operation up, so it never runs again.

    Args:
        message: Why, in words.
        operation: The operation's name, or None if it is not known.
    """


class IntentMismatchError(AttemptRefusedError):
    """The name is known, but for other content, such as another amount or another card.

    Args:
        message: Why, in words.
        operation: The operation's name, or None if it is not known.
    """


class AttemptSealedError(AttemptRefusedError):
    """No open attempt covers this effect, so it must not begin. An earlier effect may have.

    The attempt has ended, or its lease ran out and someone took the operation from it, or there is
    no attempt at all. A request that could repeat an earlier one of its attempt also raises this.

    Args:
        message: Why, in words.
        operation: The operation's name, or None if it is not known.
    """


class AlreadyCompletedError(AttemptRefusedError):
    """The effect has already happened, so the block does not run.

    `once` gives the stored result instead, and raises this only if it has no usable one.

    Args:
        operation: The operation's name.
        receipt: The text that was stored for the effect, or None.
    """

    _receipt_form: ReceiptForm = "unknown"

    def __init__(self, operation: str, receipt: str | None) -> None:
        self.args = (operation, receipt)
        self.operation = operation
        self.receipt = receipt

    @override
    def __str__(self) -> str:
        return f"operation {self.args[0]!r} is already completed"


class QuarantinedError(AttemptRefusedError):
    """The effect may have happened, or cleanup is unconfirmed, so the operation is held.

    A lookup or a person has to settle it before it may run again.

    Args:
        operation: The operation's name.
        evidence: The evidence that holds it, as a value or as JSON text. The attribute is the
            value.

    Attributes:
        reasons: What `explain` says of that evidence.
    """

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


class NotDoneError(Exception):
    """A block or a function ended normally, but one of its writes is unanswered or has failed.

    It is that attempt's failure like any other, so the operation is not completed. It is ready if
    nothing was sent, and quarantined otherwise.

    Args:
        message: Why, in words.
        operation: The operation's name, or None if it is not known.
    """

    def __init__(self, message: str = "", operation: str | None = None) -> None:
        super().__init__(message, operation)
        self.operation = operation

    @override
    def __str__(self) -> str:
        return str(self.args[0])


class StateConflictError(Exception):
    """The operation is not as the caller last saw it. Nothing was changed."""


class JournalError(Exception):
    """The journal could not be opened, read or written.

    No effect begins after one. It is worth delivering the task again once the journal is back.
    """
