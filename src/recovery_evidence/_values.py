"""The evidence: immutable values that say what is known about an interruption."""

from collections.abc import Callable
from enum import Enum
from typing import final

import attrs

from . import _capture
from ._bounds import MAX_ATTEMPTS, MAX_CAUSES, MAX_NAME_CHARS, MAX_STACK_FRAMES, MAX_TEXT_CHARS
from ._checks import (
    Sealed,
    check_int,
    check_intent,
    check_text,
    check_tuple,
    check_type,
    wrong_type,
)


class InterruptionKind(Enum):
    """What interrupted the attempt. It never changes the verdict."""

    RENDERER_CRASH = "renderer_crash"
    BROWSER_PROCESS_EXIT = "browser_process_exit"
    FORCED_CONTEXT_CLOSE = "forced_context_close"
    PROCESS_EXIT = "process_exit"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    ERROR = "error"
    UNKNOWN = "unknown"


class ExternalEffectDisposition(Enum):
    """Whether the outside world may have changed. When in doubt, it may have."""

    INTERRUPTED_BEFORE_EXTERNAL_EFFECT = "interrupted_before_external_effect"
    MAY_HAVE_COMMITTED = "may_have_committed"


@final
@attrs.frozen(kw_only=True)
class CleanupFacts(Sealed):
    """What was confirmed after the interruption. An unconfirmed fact is False."""

    context_closed: bool
    """The attempt's browser context or session is closed."""
    resources_reclaimed: bool
    """Nothing of the attempt is held or can still act."""
    evidence_finalized: bool
    """The record of the attempt is whole."""

    def __attrs_post_init__(self) -> None:
        check_type("context_closed", self.context_closed, bool)
        check_type("resources_reclaimed", self.resources_reclaimed, bool)
        check_type("evidence_finalized", self.evidence_finalized, bool)


@final
@attrs.frozen(kw_only=True)
class AttemptId(Sealed):
    """Names one attempt at one operation."""

    operation: str
    number: int
    """Counts from 1."""
    scope: str | None = None
    """Where it ran: a session, a context, an epoch."""
    intent: str | None = None
    """What it meant to do, from `intent_digest`."""

    def __attrs_post_init__(self) -> None:
        check_text("operation", self.operation, MAX_NAME_CHARS, 1)
        check_int("number", self.number, 1, MAX_ATTEMPTS)
        if self.scope is not None:
            check_text("scope", self.scope, MAX_NAME_CHARS)
        if self.intent is not None:
            check_intent(self.intent)


def intent_digest(data: bytes) -> str:
    """The `intent` for a request's bytes, so that a reused name with other content is caught."""
    import hashlib  # loads OpenSSL, which most importers never need

    check_type("data", data, bytes)
    return "sha256:" + hashlib.sha256(data).hexdigest()


@final
@attrs.frozen(kw_only=True)
class Cause(Sealed):
    """One thing that went wrong, for people to read. It never changes the verdict."""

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
        """Keep the type's name and the frames' locations, cut to the bounds.

        Messages carry tokens and URLs, so one is kept only through `describe` (such as `str`).
        No exception makes this raise, and a `describe` that fails just gives no message.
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
class InterruptionEvidence(Sealed):
    """Everything that `decide` needs to know about one interrupted attempt."""

    kind: InterruptionKind
    effect: ExternalEffectDisposition
    cleanup: CleanupFacts
    attempt: AttemptId | None = None
    causes: tuple[Cause, ...] = ()
    """The first cause comes first."""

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
        """All three cleanup facts hold. Alone, that does not make a retry safe."""
        facts = self.cleanup
        return facts.context_closed and facts.resources_reclaimed and facts.evidence_finalized
