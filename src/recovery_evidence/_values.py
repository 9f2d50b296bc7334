"""The evidence: immutable values that say what is known about an interruption."""

from collections.abc import Callable
from enum import Enum
from typing import final

import attrs

from . import _capture
from ._util.bounds import MAX_ATTEMPTS, MAX_CAUSES, MAX_NAME_CHARS, MAX_STACK_FRAMES, MAX_TEXT_CHARS
from ._util.checks import (
    NoSubclasses,
    check_int,
    check_intent,
    check_text,
    check_tuple,
    check_type,
    wrong_type,
)


class InterruptionKind(Enum):
    """What interrupted the attempt. It is for people to read, and never changes the verdict.

    Attributes:
        RENDERER_CRASH: The process that ran a browser's page died.
        BROWSER_PROCESS_EXIT: The browser itself exited or was killed.
        FORCED_CONTEXT_CLOSE: Something closed the browser context while the work was using it.
        PROCESS_EXIT: The process that did the work exited or was killed.
        TIMEOUT: A time limit ran out.
        CANCELLED: The task was cancelled, or someone pressed Ctrl-C.
        ERROR: The work raised or reported an error.
        UNKNOWN: Nobody saw what happened.
    """

    RENDERER_CRASH = "renderer_crash"
    BROWSER_PROCESS_EXIT = "browser_process_exit"
    FORCED_CONTEXT_CLOSE = "forced_context_close"
    PROCESS_EXIT = "process_exit"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    ERROR = "error"
    UNKNOWN = "unknown"


class ExternalEffectDisposition(Enum):
    """Whether the outside world may have changed. When in doubt, it may have.

    Attributes:
        INTERRUPTED_BEFORE_EXTERNAL_EFFECT: You know that nothing was changed, for example because
            the request was never sent. The type of an exception is not enough to know that.
        MAY_HAVE_COMMITTED: The effect happened, or you cannot rule that out.
    """

    INTERRUPTED_BEFORE_EXTERNAL_EFFECT = "interrupted_before_external_effect"
    MAY_HAVE_COMMITTED = "may_have_committed"


@final
@attrs.frozen(kw_only=True)
class CleanupFacts(NoSubclasses):
    """What was confirmed about an attempt after its interruption.

    A retry is safe only if all three facts are true. Give `False` for a fact that you did not
    confirm, even if it is likely.

    Attributes:
        context_closed: The connection, session or browser context in which the attempt ran is
            closed.
        resources_reclaimed: The attempt holds nothing, and no thread or process of it can still
            act.
        evidence_finalized: The record of the attempt is whole, so it cannot be missing an effect.
    """

    context_closed: bool
    resources_reclaimed: bool
    evidence_finalized: bool

    def __attrs_post_init__(self) -> None:
        check_type("context_closed", self.context_closed, bool)
        check_type("resources_reclaimed", self.resources_reclaimed, bool)
        check_type("evidence_finalized", self.evidence_finalized, bool)


@final
@attrs.frozen(kw_only=True)
class AttemptId(NoSubclasses):
    """Identifies one attempt at one operation.

    Attributes:
        operation: The name of the effect that must happen at most once, such as `"charge-17"`.
            It has 1 to 256 characters.
        number: Which attempt this is, from 1 to 10,000.
        scope: Your own label for where the attempt ran, such as a session's id.
        intent: A digest of what the attempt meant to do, from `intent_digest`.
    """

    operation: str
    number: int
    scope: str | None = None
    intent: str | None = None

    def __attrs_post_init__(self) -> None:
        check_text("operation", self.operation, MAX_NAME_CHARS, 1)
        check_int("number", self.number, 1, MAX_ATTEMPTS)
        if self.scope is not None:
            check_text("scope", self.scope, MAX_NAME_CHARS)
        if self.intent is not None:
            check_intent(self.intent)


def intent_digest(data: bytes) -> str:
    """Make an `intent` from a request's content.

    Two requests with the same name and different content get different intents, so one cannot be
    mistaken for the other. Only the digest is kept, and not the content.

    Args:
        data: The content. Leave out whatever changes between tries, such as a timestamp.

    Returns:
        The prefix `sha256`, a colon, and 64 lower-case hex digits.

    Raises:
        TypeError: `data` is not `bytes`.

    Example:
        >>> from recovery_evidence import intent_digest
        >>> intent_digest(b"abc")
        'sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad'
    """
    import hashlib  # loads OpenSSL, which most importers never need

    check_type("data", data, bytes)
    return "sha256:" + hashlib.sha256(data).hexdigest()


@final
@attrs.frozen(kw_only=True)
class Cause(NoSubclasses):
    """One thing that went wrong. It is for people to read, and never changes the verdict.

    Attributes:
        name: A short label, such as an exception's type. It has 1 to 256 characters.
        message: More detail, in at most 1,024 characters.
        stack: Where it happened, as at most 32 lines with the innermost frame last.
    """

    name: str
    message: str | None = None
    stack: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        check_text("name", self.name, MAX_NAME_CHARS, 1)
        if self.message is not None:
            check_text("message", self.message, MAX_TEXT_CHARS)
        check_tuple("stack", self.stack, MAX_STACK_FRAMES)
        for index, frame in enumerate(self.stack):
            check_text(f"stack[{index}]", frame, MAX_NAME_CHARS)

    @classmethod
    def from_exception(
        cls,
        error: BaseException,
        *,
        describe: Callable[[BaseException], str | None] | None = None,
    ) -> "Cause":
        """Describe an exception by the name of its type and the locations of its frames.

        The exception's message is left out, because messages often hold tokens and URLs. What is
        too long is cut to fit, so this works for any exception.

        Args:
            error: The exception.
            describe: A function that gives the message to keep, such as `str`. If it fails, the
                cause has no message.

        Returns:
            A cause that holds no reference to the exception.

        Raises:
            TypeError: `error` is not an exception.

        Example:
            >>> from recovery_evidence import Cause
            >>> error = OSError("POST /pay?key=secret failed")
            >>> Cause.from_exception(error)
            Cause(name='OSError', message=None, stack=())
            >>> Cause.from_exception(error, describe=lambda e: str(e).split("?")[0]).message
            'POST /pay'
        """
        if not isinstance(error, BaseException):
            wrong_type("error", error, "an exception")
        return cls(
            name=_capture.type_name(error),
            message=None if describe is None else _capture.message(error, describe),
            stack=_capture.stack(error),
        )


@final
@attrs.frozen(kw_only=True)
class InterruptionEvidence(NoSubclasses):
    """What is known about one interrupted attempt. `decide` judges it.

    Attributes:
        kind: What interrupted the attempt.
        effect: Whether the outside world may have changed.
        cleanup: What was confirmed after the interruption.
        attempt: Which attempt this is about, if that is known.
        causes: What went wrong, with the first cause first. There can be up to 16.
    """

    kind: InterruptionKind
    effect: ExternalEffectDisposition
    cleanup: CleanupFacts
    attempt: AttemptId | None = None
    causes: tuple[Cause, ...] = ()

    def __attrs_post_init__(self) -> None:
        check_type("kind", self.kind, InterruptionKind)
        check_type("effect", self.effect, ExternalEffectDisposition)
        check_type("cleanup", self.cleanup, CleanupFacts)
        if self.attempt is not None:
            check_type("attempt", self.attempt, AttemptId)
        check_tuple("causes", self.causes, MAX_CAUSES)
        for cause in self.causes:
            check_type("causes", cause, Cause)

    @property
    def recovery_complete(self) -> bool:
        """Whether all three cleanup facts hold. That alone does not make a retry safe."""
        facts = self.cleanup
        return facts.context_closed and facts.resources_reclaimed and facts.evidence_finalized
