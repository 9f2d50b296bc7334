"""A running attempt as its block and its watchers see it, and how code finds the current one."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from contextvars import ContextVar, Token
from typing import Any, TypeAlias, final

from ... import AttemptId, CleanupFacts, InterruptionKind
from ..._util.bounds import MAX_RECEIPT_CHARS
from ..._util.checks import check_text, check_type
from .._context import Lookup, innermost
from .._core.model import UNFINALIZED
from .._errors import AttemptSealedError
from .._threads import run_blocking
from .owner import Owner


class Cover:
    """A mark of the caller's, as the requests that are sent under it know it."""

    def __init__(self, owner: Owner) -> None:
        self.token = owner.claim.token
        self.is_refuted = False


# Tasks that run side by side each mark their own effect, so each has its own latest mark.
latest_cover: ContextVar[Cover | None] = ContextVar("recovery_evidence.mark", default=None)


def standing_cover(owner: Owner) -> Cover | None:
    cover = latest_cover.get()
    return cover if cover and cover.token == owner.claim.token and not cover.is_refuted else None


@final
class Mark:
    """The record that one effect may have begun. `Attempt.begin_effect` gives it.

    A mark stands until it is refuted. An attempt that fails while a mark stands is quarantined.
    """

    __slots__ = ("_cover", "_owner")

    def __init__(self, owner: Owner, cover: Cover) -> None:
        self._owner = owner
        self._cover = cover

    def refute(self) -> None:
        """Take the mark back, because the outside system has confirmed that it did nothing.

        This is your promise, and a false one can repeat an effect. An error or a silence is no such
        confirmation. It also ends the doubt about each request that this task or thread sent under
        the mark, so such a request may go again. It does nothing after the attempt has ended.
        """
        self._owner.refute(self._cover)
        self._cover.is_refuted |= not self._owner.has_ended


@final
class Attempt:
    """One run of an operation's block, which `with operation.attempt(...)` gives.

    Code that was not handed it, such as a function under `once`, gets it from `require_attempt`.

    Example:
        >>> from recovery_evidence.recording import MemoryJournal, manual
        >>> operation = MemoryJournal().operation("charge-17")
        >>> with operation.attempt(manual) as attempt:
        ...     mark = attempt.begin_effect()  # just before the request goes out
        ...     attempt.set_receipt("ch_1")  # once the provider has answered
        >>> operation.state, operation.receipt
        (<OperationState.COMPLETED: 'completed'>, 'ch_1')
    """

    __slots__ = ("__weakref__", "_around", "_ledger", "_owner", "_way_back")

    _ledger: Any  # the gate sets it, and its class lies above this module
    _way_back: Token[Any]

    def __init__(self, owner: Owner, outer: "Attempt | None" = None) -> None:
        self._owner = owner
        self._around: list[Attempt] = []
        if outer is not None:
            around = (outer, *outer._around)
            self._around = [each for each in around if not each._owner.has_completed]

    def __repr__(self) -> str:
        return repr(self._owner)

    @property
    def id(self) -> AttemptId:
        """The operation's name, and this attempt's number, scope and intent."""
        return self._owner.claim.attempt_id()

    @property
    def reference(self) -> str:
        """32 hex digits that no other attempt has. To use `void`, send them with each request.

        Read it before the first mark. Otherwise that effect cannot have carried it, and `void` is
        never asked about this attempt.
        """
        return self._owner.read_reference()

    def promise_marks(self) -> None:
        """Promise, from a watcher, that each effect will be marked before it begins.

        An attempt that gets no such promise is marked before its block runs.

        Raises:
            RuntimeError: The block has already begun.
        """
        self._owner.note_promise()

    def begin_effect(self) -> Mark:
        """Record that an effect is about to begin. If this raises, do not begin it.

        Returns:
            The mark, which also counts for every attempt around this one.

        Raises:
            AttemptSealedError: The attempt has ended, or someone has taken the operation from it.
            JournalError: The mark could not be stored.
        """
        return run_blocking(self._begin_effect(blocking=True))

    async def abegin_effect(self) -> Mark:
        """Do what `begin_effect` does, while other tasks run on.

        Returns:
            The mark. A call that is cancelled leaves no mark standing.

        Raises:
            AttemptSealedError: The attempt has ended, or someone has taken the operation from it.
            JournalError: The mark could not be stored.
        """
        return await self._begin_effect(blocking=False)

    async def _begin_effect(self, *, blocking: bool) -> Mark:
        cover = Cover(self._owner)
        await self._owner.mark(cover, blocking=blocking)
        latest_cover.set(cover)
        return Mark(self._owner, cover)

    def set_receipt(self, text: str) -> None:
        """Record at once that the effect has happened, so that a later failure cannot hide it.

        It is also your word that the work is done although one of the attempt's writes has failed,
        as after a fallback to another provider. A return then raises no `NotDoneError`.

        Args:
            text: What to remember, such as the provider's id, in up to 262,144 characters. It is
                stored as it is, so keep secrets out of it.

        Raises:
            TypeError: `text` is not a `str`. The effect still counts as done.
            ValueError: `text` is too long. The effect still counts as done.
            AttemptSealedError: The attempt had ended. The receipt is recorded all the same.
            JournalError: The receipt could not be stored.
        """
        run_blocking(self._set_receipt(text, blocking=True))

    async def aset_receipt(self, text: str) -> None:
        """Do what `set_receipt` does, while other tasks run on. A cancelled call still records it.

        Args:
            text: What to remember, as for `set_receipt`.

        Raises:
            TypeError: `text` is not a `str`. The effect still counts as done.
            ValueError: `text` is too long. The effect still counts as done.
            AttemptSealedError: The attempt had ended. The receipt is recorded all the same.
            JournalError: The receipt could not be stored.
        """
        await self._set_receipt(text, blocking=False)

    async def _set_receipt(self, text: str, *, blocking: bool) -> None:
        try:
            check_text("receipt", text, MAX_RECEIPT_CHARS)
        except (TypeError, ValueError):
            await self._owner.set_receipt(
                None, blocking=blocking
            )  # the effect happened all the same
            raise
        await self._owner.set_receipt(text, blocking=blocking)

    def report(
        self, *, kind: InterruptionKind | None = None, cleanup: CleanupFacts | None = None
    ) -> None:
        """Add what you know to the evidence that this attempt's failure would leave.

        Args:
            kind: What interrupted the attempt, if its exception would not tell.
            cleanup: Each fact that is false here stays false, also for the attempts around this
                one.

        Raises:
            AttemptSealedError: The attempt has ended.
            JournalError: Under a lease, a lowered fact is stored at once, and that failed.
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
"""A function of an attempt that gives a context manager, which then surrounds the block.

It may promise to mark the block's effects. If its exit raises, cleanup counts as failed.
"""


def manual(attempt: Attempt) -> AbstractContextManager[None]:
    """The watcher for marking by hand. Pass it to `attempt` or `once` without calling it.

    It is your promise that the block calls `begin_effect` before each effect, and releases whatever
    it acquires. A failure before the first mark then leaves the operation ready. An HTTP write or a
    mail that the block sends without a mark forbids a retry, but does not complete the operation.

    Args:
        attempt: The attempt that is being entered.

    Returns:
        A context manager that does nothing more.
    """
    attempt.promise_marks()
    return nullcontext()


def current_attempt() -> Attempt | None:
    """Find the attempt that this code is running in.

    Returns:
        The innermost attempt of this thread or task, or None if there is none or it has ended.
    """
    attempt = innermost_attempt()
    return None if attempt is None or attempt._owner.has_ended else attempt


def require_attempt() -> Attempt:
    """Find the attempt that this code is running in, for code that must not run without one.

    Returns:
        The innermost attempt of this thread or task.

    Raises:
        AttemptSealedError: There is none, or it has ended.

    Example:
        >>> from recovery_evidence.recording import MemoryJournal, require_attempt
        >>> with MemoryJournal().operation("charge-17").attempt():
        ...     require_attempt().id.number
        1
    """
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
