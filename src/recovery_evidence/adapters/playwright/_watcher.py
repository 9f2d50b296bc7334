"""The watchers for Playwright's two APIs."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Generic, TypeVar, final, overload

from playwright import async_api, sync_api

from ...recording import Attempt, AttemptSealedError
from ...recording._for_adapters import refuse_lease
from ._marks import AsyncMarks, Marks
from ._session import Session

_Context = TypeVar("_Context")
_PUBLIC_MODULE = "recovery_evidence.adapters.playwright"


def _as_async(handle: Any) -> Any:
    """The async API's view of an object of either API, or of the one behind both."""
    twin = getattr(async_api, type(handle).__name__)
    return handle if isinstance(handle, twin) else twin(getattr(handle, "_impl_obj", handle))


class _Watcher(Generic[_Context]):
    def __init__(self, browser: Any, manual_marks: bool, options: dict[str, Any]) -> None:
        self._browser = browser
        self._manual_marks = manual_marks
        self._options = options
        self._sessions: dict[Attempt, Session] = {}

    def context(self, attempt: Attempt) -> _Context:
        """The attempt's own browser context. Unless marks are manual, getting it marks."""
        session = self._session(attempt)
        if not self._manual_marks:
            session.marks.mark()
        return self._hand_over(session)

    def _session(self, attempt: Attempt) -> Session:
        if not isinstance(attempt, Attempt):
            raise TypeError(f"attempt: expected an Attempt, got {type(attempt).__name__}")
        if attempt not in self._sessions:
            raise AttemptSealedError(
                f"{attempt!r} has ended, or was not given this watcher", attempt.id.operation
            )
        return self._sessions[attempt]

    def _hand_over(self, session: Session) -> _Context:
        session.taken = True
        context: _Context = session.context
        return context

    @contextmanager
    def _opening(self, attempt: Attempt, marks: Marks) -> Iterator[Session]:
        refuse_lease(attempt, "a browser context")
        if attempt in self._sessions:
            raise ValueError("an attempt takes each browser watcher once")
        session = Session(attempt, marks, self._browser, _as_async)
        try:
            with session.strays.making_own():
                yield session
        except BaseException:
            session.failed_to_open()
            raise

    @contextmanager
    def _lending(self, attempt: Attempt, session: Session) -> Iterator[None]:
        session.strays.start()
        self._sessions[attempt] = session
        attempt.promise_marks()
        try:
            yield
        except async_api.Error as error:
            session.error = error
            raise
        finally:
            del self._sessions[attempt]
            session.strays.stop()


@final
class SyncWatcher(_Watcher[sync_api.BrowserContext]):
    """What `watch` gives for a browser of Playwright's sync API."""

    __module__ = _PUBLIC_MODULE

    @contextmanager
    def __call__(self, attempt: Attempt) -> Iterator[None]:
        # The sync API puts no time limit on `new_context` or `close`. Its private event loop can.
        run = self._browser._sync
        with self._opening(attempt, Marks(attempt)) as session:
            run(session.greet())
            hurried = type(self._browser)(self._browser._impl_obj)
            hurried._sync = lambda call: run(session.make(call))
            session.listen(hurried.new_context(**self._options))
        try:
            with self._lending(attempt, session):
                yield
        finally:
            run(session.close(count_strays=not self._manual_marks))


@final
class AsyncWatcher(_Watcher[async_api.BrowserContext]):
    """What `watch` gives for a browser of Playwright's async API."""

    __module__ = _PUBLIC_MODULE

    async def acontext(self, attempt: Attempt) -> async_api.BrowserContext:
        """Like `context`, but other tasks run on while the mark is written."""
        session = self._session(attempt)
        if not self._manual_marks:
            await session.marks.amark()
        return self._hand_over(session)

    @asynccontextmanager
    async def __call__(self, attempt: Attempt) -> AsyncIterator[None]:
        with self._opening(attempt, AsyncMarks(attempt)) as session:
            await session.greet()
            session.listen(await session.make(self._browser.new_context(**self._options)))
        try:
            with self._lending(attempt, session):
                yield
        finally:
            await session.close(count_strays=not self._manual_marks)


@overload
def watch(
    browser: sync_api.Browser, *, manual_marks: bool = False, **context_options: Any
) -> SyncWatcher: ...
@overload
def watch(
    browser: async_api.Browser, *, manual_marks: bool = False, **context_options: Any
) -> AsyncWatcher: ...
def watch(
    browser: sync_api.Browser | async_api.Browser,
    *,
    manual_marks: bool = False,
    **context_options: Any,
) -> SyncWatcher | AsyncWatcher:
    """Give each attempt a fresh `watcher.context(attempt)`, and close it within a deadline.

    By default the attempt is marked when it gets the context. `manual_marks=True` is your promise
    that the steps before `begin_effect()`, and closing the page, are harmless.
    """
    if not isinstance(browser, (sync_api.Browser, async_api.Browser)):
        raise TypeError(f"browser: expected a Playwright Browser, got {type(browser).__name__}")
    if not isinstance(manual_marks, bool):
        raise TypeError(f"manual_marks: expected bool, got {type(manual_marks).__name__}")
    if browser.browser_type.name != "chromium":
        raise ValueError("browser: expected Chromium, as no other tells us its processes")
    if isinstance(browser, async_api.Browser):
        return AsyncWatcher(browser, manual_marks, context_options)
    if not (hasattr(browser, "_sync") and hasattr(browser, "_impl_obj")):
        raise RuntimeError(
            "this Playwright's sync API cannot be given a deadline; use the async one"
        )
    return SyncWatcher(browser, manual_marks, context_options)
