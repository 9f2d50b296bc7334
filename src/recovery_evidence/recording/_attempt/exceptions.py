"""What recording reads from an exception, and the little that it writes on one.

When an exception ends an attempt, the gate *links* the two: it notes the attempt on the exception.
Later, `retry_if` or an engine's adapter is handed an exception and nothing else. By then an SDK, a
timeout or a task group may have wrapped it. Both find their way back to the attempt with `read`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ... import Interrupted, InterruptionEvidence, InterruptionKind
from ..._util.bounds import MAX_NESTING
from .._core.model import Claim
from .._errors import AttemptRefusedError, JournalError

Links = tuple[tuple[str, int], ...]  # each attempt's operation and token

# These live on the exception, so that a journal holds on to no exception or frame. They are
# written through `vars`, because an exception's class may be frozen.
_LINK = "_recovery_evidence_attempts"
_FREED = "_recovery_evidence_freed"

# We know these by name, since we import few of their libraries. Temporal's is an `Exception`.
_CANCELLATIONS = ("CancelledError", "Cancelled", "GreenletExit")


# What is written on an exception.


def link(error: BaseException, claim: Claim) -> None:
    """Note an attempt that `error` ended."""
    if (entry := (claim.operation, claim.token)) not in links(error):
        vars(error)[_LINK] = (*links(error), entry)[-MAX_NESTING:]


def links(error: BaseException) -> Links:
    """The attempts that `error` ended. Of nested ones, the outermost is last."""
    found: Links = vars(error).get(_LINK, ())
    return found


def note_freed(error: BaseException) -> None:
    """`once` has reconciled the quarantine that `error` made, and the operation is ready."""
    vars(error)[_FREED] = True


def was_freed(error: BaseException) -> bool:
    return _FREED in vars(error)


def add_note(error: BaseException, text: str) -> None:
    """Like `error.add_note`, which a frozen exception would refuse."""
    vars(error).setdefault("__notes__", []).append(text)


# What kind of exception it is.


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


# What it wraps.


class Reading(NamedTuple):
    """An exception with its wrappers taken off. Making one reads no journal."""

    ended: BaseException | None
    """The outermost exception that ended an attempt, in any journal."""
    wrappers: tuple[BaseException, ...]
    """The exceptions around `ended`, the outermost first."""
    journal_error: BaseException | None
    """The outermost refusal or `JournalError`."""
    members: tuple[BaseException, ...]
    """If the innermost exception is a group, its members. Each needs a reading of its own."""

    @property
    def is_timeout(self) -> bool:
        """Whether `ended` is a cancellation that the wrapper around it reports as a timeout."""
        return bool(self.wrappers) and _cancellation_behind(self.wrappers[-1]) is self.ended


def read(error: BaseException, seen: set[int]) -> Reading:
    """Unwrap the error as far as a group. `seen` collects ids, so that a cycle is walked once."""
    chain = [error]
    seen.add(id(error))
    while not _members(chain[-1]):
        inner = _wrapped_by(chain[-1])
        if inner is None or id(inner) in seen:
            break
        chain.append(inner)
        seen.add(id(inner))
    depth = next((index for index, each in enumerate(chain) if links(each)), None)
    from_journals = (AttemptRefusedError, JournalError)
    return Reading(
        ended=None if depth is None else chain[depth],
        wrappers=tuple(chain[: depth or 0]),
        journal_error=next((each for each in chain if isinstance(each, from_journals)), None),
        members=_members(chain[-1]),
    )


def only_member(error: BaseException) -> BaseException:
    """A task group wraps even a single error. Any other error is given back as it is."""
    members = _members(error)
    return members[0] if len(members) == 1 else error


def carried_evidence(errors: Iterable[BaseException]) -> Iterator[InterruptionEvidence]:
    """From every `Interrupted` among the errors, their explicit causes and their groups."""
    pending, seen = list(errors), set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            if isinstance(error, Interrupted):
                yield error.evidence
            pending += _members(error)
            if error.__cause__ is not None:
                pending.append(error.__cause__)


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _wrapped_by(error: BaseException) -> BaseException | None:
    """An error raised while another is being handled is a new matter, unless it says `from`.

    There are two exceptions: a timeout stands for its cancellation, and a journal's outage is still
    an outage when an SDK has wrapped it without `from`.
    """
    for inner in (_cancellation_behind(error), error.__cause__):
        if inner is not None:
            return inner
    return error.__context__ if isinstance(error.__context__, JournalError) else None


def _cancellation_behind(error: BaseException) -> BaseException | None:
    """The timeouts of asyncio, anyio and trio cancel a block, and then raise their own error."""
    if not (isinstance(error, TimeoutError) or type(error).__name__ == "TooSlowError"):
        return None
    cause = error.__cause__ or error.__context__
    while cause is not None and not links(cause) and only_member(cause) is not cause:
        cause = only_member(cause)
    return cause if type(cause).__name__ in ("CancelledError", "Cancelled") else None
