"""What recording reads from an exception, and the little that it writes on one."""

from collections.abc import Iterable, Iterator

from ... import InterruptionEvidence, InterruptionKind
from ..._bounds import MAX_NESTING
from .._core.model import Claim
from .._errors import Interrupted

# The link lives on the exception, so that a journal holds on to no exception or frame.
_LINK = "_recovery_evidence_attempts"
_FREED = "_recovery_evidence_freed"

# By name, since we import few of their libraries. Some are an `Exception`, as Temporal's is.
_CANCELLATIONS = ("CancelledError", "Cancelled", "GreenletExit")


def is_cancellation(error: BaseException) -> bool:
    """Ctrl-C, and the cancellation of asyncio, trio and greenlets: none is an `Exception`."""
    return not isinstance(error, (Exception, SystemExit))


def asks_to_stop(error: BaseException) -> bool:
    """Cancellation, Ctrl-C or exit, which no retry may overrule. A time limit is none of them."""
    return isinstance(error, (KeyboardInterrupt, SystemExit, GeneratorExit)) or any(
        cls.__name__ in _CANCELLATIONS for cls in type(error).__mro__
    )


def kind_of(error: BaseException) -> InterruptionKind:
    if is_cancellation(error):
        return InterruptionKind.CANCELLED
    return InterruptionKind.TIMEOUT if isinstance(error, TimeoutError) else InterruptionKind.ERROR


def only_member(error: BaseException) -> BaseException:
    """A task group wraps even a single error. Any other error is given back as it is."""
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        return error.exceptions[0]
    return error


def matches(types: type | tuple[type, ...], error: BaseException) -> bool:
    member = only_member(error)
    return isinstance(error, types) or (member is not error and matches(types, member))


def cancellation_behind(error: BaseException) -> BaseException | None:
    """The timeouts of asyncio, anyio and trio cancel a block, and then raise their own error."""
    if not (isinstance(error, TimeoutError) or type(error).__name__ == "TooSlowError"):
        return None
    cause = error.__cause__ or error.__context__
    while cause is not None and not links(cause) and only_member(cause) is not cause:
        cause = only_member(cause)
    return cause if type(cause).__name__ in ("CancelledError", "Cancelled") else None


def carried_evidence(errors: Iterable[BaseException]) -> Iterator[InterruptionEvidence]:
    """From every `Interrupted` among the errors, their explicit causes and their groups."""
    pending, seen = list(errors), set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            if isinstance(error, Interrupted):
                yield error.evidence
            if isinstance(error, BaseExceptionGroup):
                pending += error.exceptions
            if error.__cause__ is not None:
                pending.append(error.__cause__)


def link(error: BaseException, claim: Claim) -> None:
    """Note an attempt that `error` ended."""
    if (entry := (claim.operation, claim.token)) not in links(error):
        vars(error)[_LINK] = (*links(error), entry)[-MAX_NESTING:]


def note_freed(error: BaseException) -> None:
    """`once` has reconciled the quarantine that `error` made, and the operation is ready."""
    vars(error)[_FREED] = True


def was_freed(error: BaseException) -> bool:
    return _FREED in vars(error)


def links(error: BaseException) -> tuple[tuple[str, int], ...]:
    """The attempts that `error` ended. Of nested ones, the outermost is last."""
    found: tuple[tuple[str, int], ...] = vars(error).get(_LINK, ())
    return found
