"""The context manager around an attempt: claim, enter the watchers, seal, exit them, record."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import Any, NoReturn, final

from .. import Cause, ExternalEffectDisposition, InterruptionKind
from . import _raised
from ._attempt import Attempt, manual
from ._errors import AttemptInProgressError, Interrupted, JournalError, StateConflictError
from ._facts import UNCLEAN
from ._store import Store, logger

Watcher = Callable[[Attempt], AbstractContextManager[object] | AbstractAsyncContextManager[object]]

_UNKNOWN = InterruptionKind.UNKNOWN


@final
class Gate:
    """Use under `with` or `async with`. Each entry is a new attempt."""

    __slots__ = (
        "_attempt",
        "_describe",
        "_entered",
        "_intent",
        "_name",
        "_scope",
        "_store",
        "_watchers",
    )

    _entered: tuple[Any, ...]  # the last one first

    def __init__(
        self,
        store: Store,
        describe: _raised.Describe | None,
        name: str,
        intent: str | None,
        scope: str | None,
        watchers: tuple[Watcher, ...],
    ) -> None:
        self._store = store
        self._describe = describe
        self._name = name
        self._intent = intent
        self._scope = scope
        self._watchers = watchers
        self._attempt: Attempt | None = None

    def __enter__(self) -> Attempt:
        attempt = self._claim()
        try:
            for watcher in self._watchers:
                if watcher is manual:  # the hot path, with nothing to enter or exit
                    attempt._promised = True
                else:
                    self._enter_sync(watcher(attempt))
            attempt._open()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return attempt

    async def __aenter__(self) -> Attempt:
        attempt = self._claim()
        try:
            for watcher in self._watchers:
                manager = watcher(attempt)
                if isinstance(manager, AbstractAsyncContextManager):
                    await manager.__aenter__()
                    self._entered = (manager, *self._entered)
                else:
                    self._enter_sync(manager)
            attempt._open()
        except BaseException as error:
            await self.__aexit__(type(error), error, error.__traceback__)
            raise
        return attempt

    def __exit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        attempt = self._attempt or self._not_open()
        try:
            if attempt._seal():
                failures: tuple[BaseException, ...] = ()
                for manager in self._entered:
                    try:
                        manager.__exit__(cls, error, traceback)
                    except BaseException as failure:
                        failures += (failure,)
                self._end(attempt, error, failures)
        finally:
            self._attempt = None
            attempt._leave()

    async def __aexit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        attempt = self._attempt or self._not_open()
        try:
            if attempt._seal():
                failures = await self._exit_watchers_async(cls, error, traceback)
                self._end(attempt, error, failures)
        finally:
            self._attempt = None
            attempt._leave()

    async def _exit_watchers_async(self, *raised: Any) -> tuple[BaseException, ...]:
        failures: tuple[BaseException, ...] = ()
        for manager in self._entered:
            try:
                if isinstance(manager, AbstractAsyncContextManager):
                    await manager.__aexit__(*raised)
                else:
                    manager.__exit__(*raised)
            except BaseException as failure:
                failures += (failure,)
        return failures

    def _claim(self) -> Attempt:
        if self._attempt is not None:
            raise AttemptInProgressError(f"{self._attempt!r} is still inside this block")
        attempt = self._attempt = Attempt(self._store, self._name, self._scope, self._intent)
        attempt._watchers = self._watchers
        self._entered = ()
        return attempt

    def _enter_sync(self, manager: Any) -> None:
        if not hasattr(manager, "__exit__"):
            raise TypeError(
                f"a watcher must give a context manager, got {type(manager).__name__}; "
                "an async one needs `async with`"
            )
        manager.__enter__()
        self._entered = (manager, *self._entered)

    def _not_open(self) -> NoReturn:
        raise StateConflictError(f"operation {self._name!r} has no open attempt here to end")

    def _end(
        self, attempt: Attempt, error: BaseException | None, failures: tuple[BaseException, ...]
    ) -> None:
        if error is None and not failures:
            attempt._end(False, _UNKNOWN, ())
        else:
            self._end_badly(attempt, error, failures)

    def _end_badly(
        self, attempt: Attempt, error: BaseException | None, failures: tuple[BaseException, ...]
    ) -> None:
        if failures:
            attempt._lower(UNCLEAN)
        # Closing a broken stream can raise the very exception that the block did.
        failures = tuple(each for each in failures if each is not error)
        errors = failures if error is None else (error, *failures)
        winner = next(filter(_raised.is_cancellation, failures), errors[0])
        _raised.link(winner, self._name, attempt._claim.token)
        for observed in _raised.carried_evidence(errors):
            attempt._lower(observed.cleanup)
            if observed.effect is ExternalEffectDisposition.MAY_HAVE_COMMITTED:
                attempt._doubt()
        kind = _raised.kind_of(errors[0])
        causes = tuple(Cause.from_exception(each, describe=self._describe) for each in errors)
        if isinstance(error, Interrupted):
            kind, causes = error.evidence.kind, error.evidence.causes + causes[1:]
        if isinstance(first := attempt._first_cause, Cause):
            causes = (first, *causes)
        elif first is not None and first is not errors[0]:
            causes = (Cause.from_exception(first, describe=self._describe), *causes)
        try:
            attempt._end(error is not None, kind, causes)
        except JournalError as trouble:
            logger.error("%r could not be ended, and stays running: %s", attempt, trouble)
        if winner is not error:
            for other in failures:
                if other is not winner:
                    winner.add_note(f"Another watcher failed too: {type(other).__name__}")
            raise winner
