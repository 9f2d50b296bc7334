"""The context manager around an attempt: claim, enter the watchers, seal, exit them, record."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, final

from .. import Cause, ExternalEffectDisposition, Interrupted, InterruptionKind
from ._attempt import exceptions
from ._attempt.attempt import Attempt, enter_context, innermost_attempt, leave_context, owner_of
from ._attempt.owner import Owner
from ._attempt.plan import Plan
from ._attempt.skipped_exit import watch_statement, watched_exit
from ._context import put_back
from ._core import machine
from ._core.model import UNCLEAN
from ._errors import AttemptInProgressError, JournalError, NotDoneError, StateConflictError
from ._sending import wrapping
from ._sending.ledger import Ledger, ledger_of
from ._sending.places import cleaning_up
from ._storage.recorder import Recorder, Source, logger
from ._threads import run_blocking


@final
class Gate:
    """What `Operation.attempt` gives, for `with` or `async with`. Each entry is a new attempt.

    Entering claims the operation and gives the `Attempt`, or raises `AttemptRefusedError`. Leaving
    records how the block ended, and lets the block's exception through.
    """

    __slots__ = ("_plan", "_source", "_visit")

    def __init__(self, source: Source, plan: Plan) -> None:
        self._source = source
        self._plan = plan
        self._visit: _Visit | None = None

    # An exception can be raised into these methods at any line. Each then runs `exit` to its end.

    def __enter__(self) -> Attempt:
        visit = self._begin(watch_statement(self), self._source.current(), blocking=True)
        try:
            run_blocking(visit.enter())
        except BaseException as error:
            run_blocking(visit.undo(error))
            raise
        return visit.attempt

    async def __aenter__(self) -> Attempt:
        visit = self._begin(watch_statement(self), await self._source.acurrent(), blocking=False)
        try:
            await visit.enter()
        except BaseException as error:
            await visit.undo(error)
            raise
        return visit.attempt

    @watched_exit
    def __exit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        visit = self._visit
        if visit is None or visit.is_over:
            raise self._not_open()
        try:
            run_blocking(visit.exit(error))
        except BaseException as failure:
            run_blocking(visit.resume_exit(error, failure))
            raise

    @watched_exit
    async def __aexit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        visit = self._visit
        if visit is None or visit.is_over:
            raise self._not_open()
        try:
            await visit.exit(error)
        except BaseException as failure:
            await visit.resume_exit(error, failure)
            raise

    def _begin(
        self, is_statement_over: Callable[[], bool], recorder: Recorder, *, blocking: bool
    ) -> "_Visit":
        last = self._visit
        if last is not None and not (last.is_over or last.owner.is_abandoned()):
            message = f"{last.attempt!r} is still inside this block"
            raise AttemptInProgressError(message, self._plan.name)
        outer = innermost_attempt()
        owner = Owner(
            recorder,
            self._plan,
            outer and owner_of(outer),
            blocking=blocking,
            is_statement_over=is_statement_over,
        )
        self._visit = _Visit(owner, outer)
        return self._visit

    def _not_open(self) -> StateConflictError:
        return StateConflictError(f"operation {self._plan.name!r} has no open attempt here to end")


def latest_owner(gate: Gate) -> Owner | None:
    return None if gate._visit is None else gate._visit.owner


class _Visit:
    """One entry into a gate and the exit from it, written once for `with` and `async with`."""

    def __init__(self, owner: Owner, outer: Attempt | None) -> None:
        self.owner = owner
        self.attempt = Attempt(owner, outer)
        self._ledger = self.attempt._ledger = Ledger(owner, outer and ledger_of(outer))
        self._is_seeing = False
        self.is_over = False
        self._entered: list[Any] = []
        self._failures: list[BaseException] = []  # of the watchers' exits

    async def enter(self) -> None:
        owner = self.owner
        await owner.start()
        self._is_seeing = wrapping.wrap_libraries()
        enter_context(self.attempt)
        for watcher in owner.plan.watchers:
            manager = watcher(self.attempt)
            if self._is_awaited(manager):
                await manager.__aenter__()
            elif hasattr(manager, "__exit__"):
                manager.__enter__()
            else:
                raise TypeError(
                    f"a watcher must give a context manager, got {type(manager).__name__}; "
                    "an async one needs `async with`"
                )
            self._entered.append(manager)
        if not (owner.has_promised_marks and self._is_seeing):
            await owner.mark_on_entry()
        owner.note_block_began()
        self._ledger.note_block_began()

    async def undo(self, error: BaseException) -> None:
        """End an attempt whose block will never run."""
        self.owner.refute_entry_mark()
        try:
            await self.exit(error)
        except BaseException as failure:
            await self.resume_exit(error, failure)
            raise

    async def exit(self, error: BaseException | None) -> None:
        """Raises only what must reach the caller in place of the block's own outcome."""
        owner, replacement = self.owner, None
        if not owner.is_inherited:  # a forked child must leave its parent's attempt alone
            owner.note_block_over()
            while self._entered:
                await self._exit_watcher(error)
            replacement = await self._record(error)
        self._leave()
        if replacement is not None:
            raise replacement

    async def resume_exit(self, error: BaseException | None, failure: BaseException) -> None:
        """`exit` raised `failure`. If a signal or a cancellation cut it short, finish it now."""
        if not self.is_over:
            exceptions.link(failure, self.owner.claim)
            try:
                await self.exit(error)
            except BaseException as another:
                exceptions.link(another, self.owner.claim)
                if exceptions.is_cancellation(another) and not exceptions.is_cancellation(failure):
                    raise
            finally:
                self._leave()

    async def _exit_watcher(self, error: BaseException | None) -> None:
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        around = cleaning_up.get()
        try:
            if innermost_attempt() is self.attempt:  # otherwise this is another task's context
                cleaning_up.set(self.attempt)
            manager = self._entered.pop()
            if self._is_awaited(manager):
                await manager.__aexit__(*details)
            else:
                manager.__exit__(*details)
        except BaseException as failure:
            self.owner.lower(UNCLEAN)
            if failure is not error:  # closing a broken stream can raise the block's own exception
                self._failures.append(failure)
        finally:
            put_back(cleaning_up, self.attempt, around)

    async def _record(self, error: BaseException | None) -> BaseException | None:
        """Store the end. Gives what to raise, if that is not the block's own exception."""
        owner = self.owner
        errors = self._failures if error is None else [error, *self._failures]
        if (not_done := self._close_ledger(has_failed=bool(errors))) is not None:
            errors = [not_done]
        if not errors:
            causes = () if self._ledger.is_completing else self._ledger.causes()
            try:
                await owner.end(InterruptionKind.UNKNOWN, causes, raised=False)
            except JournalError as trouble:
                return trouble
            if not owner.lost_its_success:
                return None
            exceptions.link(fence := machine.fenced(owner.claim), owner.claim)
            return fence
        winner = next(filter(exceptions.is_cancellation, self._failures), errors[0])
        has_raised = error is not None or not_done is not None
        if owner.may_hold:
            exceptions.link(winner, owner.claim)
            try:
                await owner.end(*self._read_errors(errors), raised=has_raised)
            except JournalError as trouble:
                logger.error("%r could not be ended, and stays running: %s", owner, trouble)
        if winner is error:
            return None
        for other in self._failures:
            if other is not winner:
                exceptions.add_note(winner, f"Another watcher failed too: {type(other).__name__}")
        return winner

    def _close_ledger(self, *, has_failed: bool) -> NotDoneError | None:
        not_done = self._ledger.close(has_failed=has_failed)
        may_be_freed = not (self._ledger.is_completing or self.owner.has_standing_mark)
        # A wrapper that was taken off during the block, as by a mock's undoing, has seen nothing.
        if self._is_seeing and may_be_freed and not wrapping.are_libraries_wrapped():
            self.owner.note_unmarked_effect()
        return not_done

    def _read_errors(
        self, errors: list[BaseException]
    ) -> tuple[InterruptionKind, tuple[Cause, ...]]:
        """The kind and the causes. An observer's evidence also counts against a retry."""
        owner, first, describe = self.owner, errors[0], self.owner.recorder.describe
        for observed in exceptions.carried_evidence(errors):
            owner.lower(observed.cleanup)
            if observed.effect is ExternalEffectDisposition.MAY_HAVE_COMMITTED:
                owner.note_unmarked_effect()
        kind = exceptions.kind_of(first)
        if kind is InterruptionKind.ERROR and wrapping.is_timeout(first, first.__cause__):
            kind = InterruptionKind.TIMEOUT
        causes = tuple(Cause.from_exception(each, describe=describe) for each in errors)
        if isinstance(first, Interrupted):
            kind, causes = first.evidence.kind, first.evidence.causes + causes[1:]
        return kind, (*causes, *self._ledger.causes())

    def _is_awaited(self, manager: object) -> bool:
        return not self.owner.blocking and isinstance(manager, AbstractAsyncContextManager)

    def _leave(self) -> None:
        self.owner.leave()
        if not self.owner.is_inherited:
            self._ledger.leave()
        leave_context(self.attempt)
        self._failures, self.is_over = [], True
