"""A running attempt as its block and its watchers see it, and how code finds the current one."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from contextvars import Token
from typing import Any, TypeAlias, final

from ... import AttemptId, CleanupFacts, InterruptionKind
from ..._bounds import MAX_RECEIPT_CHARS
from ..._checks import check_text, check_type
from .._context import Lookup, innermost
from .._core.facts import UNFINALIZED
from .._errors import AttemptSealedError
from .._threads import run_blocking
from .owner import Owner


@final
class Mark:
    """Stands for one effect that may have begun. `Attempt.begin_effect` makes them."""

    __slots__ = ("_key", "_owner")

    def __init__(self, owner: Owner, key: object) -> None:
        self._owner = owner
        self._key = key

    def refute(self) -> None:
        """Say that the outside system confirmed it did nothing. Void once the attempt ends."""
        self._owner.refute(self._key)


@final
class Attempt:
    """One run of an operation's block. `Operation.attempt` makes them."""

    __slots__ = ("__weakref__", "_around", "_owner", "_way_back")

    _way_back: Token[Any]

    def __init__(self, owner: Owner, outer: "Attempt | None" = None) -> None:
        self._owner = owner
        around = () if outer is None else (outer, *outer._around)
        self._around: list[Attempt] = [each for each in around if not each._owner.has_completed]

    def __repr__(self) -> str:
        return repr(self._owner)

    @property
    def id(self) -> AttemptId:
        return self._owner.claim.attempt_id()

    @property
    def reference(self) -> str:
        """32 hex digits that no other attempt has. To use `void`, send them with the request.

        Read it before the first mark: otherwise that effect cannot have carried it.
        """
        return self._owner.read_reference()

    def promise_marks(self) -> None:
        """For a watcher, on entry: promise that its effects will be marked before they begin."""
        self._owner.note_promise()

    def begin_effect(self) -> Mark:
        """Record that an effect is about to begin. If this raises, do not begin it."""
        return run_blocking(self._begin_effect(blocking=True))

    async def abegin_effect(self) -> Mark:
        """The same, while other tasks run on. A cancelled call leaves no mark standing."""
        return await self._begin_effect(blocking=False)

    async def _begin_effect(self, blocking: bool) -> Mark:
        key = object()
        await self._owner.mark(key, blocking)
        return Mark(self._owner, key)

    def set_receipt(self, text: str) -> None:
        """Durably record that the effect happened. The text is stored as given: no secrets."""
        run_blocking(self._set_receipt(text, blocking=True))

    async def aset_receipt(self, text: str) -> None:
        """The same, while other tasks run on. A cancelled call still records it."""
        await self._set_receipt(text, blocking=False)

    async def _set_receipt(self, text: str, blocking: bool) -> None:
        try:
            check_text("receipt", text, MAX_RECEIPT_CHARS)
        except (TypeError, ValueError):
            await self._owner.set_receipt(None, blocking)  # the effect happened all the same
            raise
        await self._owner.set_receipt(text, blocking)

    def report(
        self, *, kind: InterruptionKind | None = None, cleanup: CleanupFacts | None = None
    ) -> None:
        """Name the interruption's kind, or lower the cleanup facts. Nothing raises them again.

        Under a lease, lowered facts are stored at once, which can raise `JournalError`.
        """
        owner = self._owner
        owner.check_not_ended()
        if cleanup is not None:
            owner.lower(cleanup if type(cleanup) is CleanupFacts else UNFINALIZED)
            check_type("cleanup", cleanup, CleanupFacts)
        if kind is not None:
            check_type("kind", kind, InterruptionKind)
            owner.note_kind(kind)
        owner.check_not_ended()  # another thread may have ended it, without this report


Watcher: TypeAlias = Callable[
    [Attempt], AbstractContextManager[object] | AbstractAsyncContextManager[object]
]


def manual(attempt: Attempt) -> AbstractContextManager[None]:
    """A watcher that is your promise: you mark every effect, and release what you acquire."""
    attempt.promise_marks()
    return nullcontext()


def current_attempt() -> Attempt | None:
    """This context's innermost attempt, or None if there is none or that one has ended."""
    attempt = innermost_attempt()
    return None if attempt is None or attempt._owner.has_ended else attempt


def require_attempt() -> Attempt:
    """`current_attempt()`, for code that must not run without one."""
    attempt = current_attempt()
    if attempt is None:
        ended = surrounding_owner()
        name = None if ended is None else ended.plan.name
        raise AttemptSealedError("no attempt is open in this context", name)
    return attempt


def owner_of(attempt: Attempt) -> Owner:
    return attempt._owner


def attempts_around(attempt: Attempt) -> list[Attempt]:
    """The attempts that it is nested in, innermost first. Completed ones are skipped."""
    return [each for each in attempt._around if not each._owner.has_completed]


def surrounding_owner() -> Owner | None:
    attempt = innermost_attempt()
    return None if attempt is None else attempt._owner


def enter_context(attempt: Attempt) -> None:
    # The way back is stored before the change, so that no exception can come between the two.
    attempt._way_back = innermost.set(innermost.get())
    innermost.set(attempt)


def leave_context(attempt: Attempt) -> None:
    if innermost.get() is attempt:
        _step_back(attempt)


def innermost_attempt() -> Attempt | None:
    """The attempt that a new one would be inside. It may have ended, and then seals the new one.

    A task or thread that outlives its attempt has a copy of the context, with the ended attempt
    still in it. That is what keeps such leftover work from marking.

    An ended attempt stays in its own context only by accident: a generator was closed from another
    task, or a signal's exception skipped the gate's exit. There it is dropped.
    """
    attempt: Attempt | Lookup | None
    while isinstance(attempt := innermost.get(), Attempt):
        owner = attempt._owner
        if not owner.has_ended and owner.is_abandoned():
            owner.abandon()
        if not owner.has_ended or not _step_back(attempt):
            return attempt
    return None


def _step_back(attempt: Attempt) -> bool:
    """False in a copy of the attempt's context, since a token works in its own context alone."""
    try:
        innermost.reset(attempt._way_back)
    except (ValueError, RuntimeError):
        return False
    return True
