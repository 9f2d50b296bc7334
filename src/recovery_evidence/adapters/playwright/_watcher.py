"""The watchers for Playwright's two APIs."""

import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, TypeVar, final, overload

from playwright import async_api, sync_api

from ...recording import Attempt, AttemptSealedError
from .._http import HttpWatcher
from ._marks import AsyncMarks, Marks
from ._session import Session
from ._through import Through

_Context = TypeVar("_Context")
_PUBLIC_MODULE = "recovery_evidence.adapters.playwright"


def _as_async(handle: Any) -> Any:
    """The async API's view of a Playwright object, whichever API it came from."""
    twin = getattr(async_api, type(handle).__name__)
    return handle if isinstance(handle, twin) else twin(getattr(handle, "_impl_obj", handle))


class _Watcher(Generic[_Context]):
    def __init__(
        self, browser: Any, manual_marks: bool, through: Through | None, options: dict[str, Any]
    ) -> None:
        self._browser = browser
        self._manual_marks = manual_marks
        self._through = through
        self._taking_marks = through is None and not manual_marks
        self._options = options
        self._sessions: dict[Attempt, Session] = {}  # of the attempts whose block is running

    def context(self, attempt: Attempt) -> _Context:
        """Give the browser context that was made for an attempt.

        With `through` or `manual_marks`, this leaves no mark. Otherwise it marks the attempt, since
        any page may write.

        Args:
            attempt: A running attempt that was given this watcher.

        Returns:
            The attempt's `BrowserContext`, the same on each call. The watcher closes it.

        Raises:
            AttemptSealedError: The attempt has ended, was not given this watcher, or may not mark.
            JournalError: The mark could not be written.
        """
        session = self._session(attempt)
        if self._taking_marks:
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

    def _close_forgotten(self, attempt: Attempt, session: Session) -> None:
        if self._sessions.pop(attempt, None) is session:
            session.close_soon()


# The entries are classes, since `contextlib.contextmanager` assigns to the `__traceback__` of the
# block's exception, which a frozen dataclass refuses.


class _Entry:
    """One attempt's use of a watcher: the steps that both APIs share."""

    def __init__(self, watcher: _Watcher[Any], attempt: Attempt, marks: Marks) -> None:
        if attempt in watcher._sessions:
            raise ValueError("an attempt takes each browser watcher once")
        self._watcher = watcher
        self._attempt = attempt
        self._browser = watcher._browser
        self._session = Session(attempt, marks, watcher._browser, _as_async, watcher._through)

    def _lend(self, context: Any) -> None:
        # A signal's exception can skip the exit, and the pages would then run on.
        self._if_skipped = weakref.finalize(
            self, self._watcher._close_forgotten, self._attempt, self._session
        )
        self._session.listen(context)
        self._watcher._sessions[self._attempt] = self._session
        self._attempt.promise_marks()

    def _take_back(self, error: BaseException | None) -> None:
        self._session.stop_listening(error if isinstance(error, async_api.Error) else None)
        self._watcher._sessions.pop(self._attempt, None)
        self._if_skipped.detach()


class _SyncEntry(_Entry):
    """The sync API puts no time limit on `new_context` or `close`. Its private event loop can."""

    def __enter__(self) -> None:
        session = self._session
        run: Callable[[Any], Any] = self._browser._sync
        try:
            options = self._watcher._options | session.start_relay()
            run(session.prepare())
            with_deadline = type(self._browser)(self._browser._impl_obj)
            with_deadline._sync = lambda call: run(session.make(call))
            self._lend(with_deadline.new_context(**options))
        except BaseException as error:
            session.failed_to_open(error)
            raise

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._take_back(error)
            self._browser._sync(self._session.close(count_strays=not self._watcher._manual_marks))
        finally:
            self._session.leave_client(error)


class _AsyncEntry(_Entry):
    async def __aenter__(self) -> None:
        session = self._session
        try:
            options = self._watcher._options | session.start_relay()
            await session.prepare()
            self._lend(await session.make(self._browser.new_context(**options)))
        except BaseException as error:
            session.failed_to_open(error)
            raise

    async def __aexit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._take_back(error)
            await self._session.close(count_strays=not self._watcher._manual_marks)
        finally:
            self._session.leave_client(error)


@final
class SyncWatcher(_Watcher[sync_api.BrowserContext]):
    """What `watch` gives for a browser of Playwright's sync API. Pass it to `attempt` or `once`."""

    __module__ = _PUBLIC_MODULE

    def __call__(self, attempt: Attempt) -> AbstractContextManager[None]:
        return _SyncEntry(self, attempt, Marks(attempt))


@final
class AsyncWatcher(_Watcher[async_api.BrowserContext]):
    """What `watch` gives for a browser of Playwright's async API.

    Pass it to an `attempt` that you enter with `async with`, or to `once` on an async function.
    """

    __module__ = _PUBLIC_MODULE

    async def acontext(self, attempt: Attempt) -> async_api.BrowserContext:
        """Do what `context` does, and let other tasks run while its mark is written.

        Args:
            attempt: A running attempt that was given this watcher.

        Returns:
            The attempt's `BrowserContext`, the same on each call. The watcher closes it.

        Raises:
            AttemptSealedError: The attempt has ended, was not given this watcher, or may not mark.
            JournalError: The mark could not be written.
        """
        session = self._session(attempt)
        if self._taking_marks:
            await session.marks.amark()
        return self._hand_over(session)

    def __call__(self, attempt: Attempt) -> AbstractAsyncContextManager[None]:
        return _AsyncEntry(self, attempt, AsyncMarks(attempt))


@overload
def watch(
    browser: sync_api.Browser,
    *,
    through: HttpWatcher | None = None,
    manual_marks: bool = False,
    **context_options: Any,
) -> SyncWatcher: ...
@overload
def watch(
    browser: async_api.Browser,
    *,
    through: HttpWatcher | None = None,
    manual_marks: bool = False,
    **context_options: Any,
) -> AsyncWatcher: ...
def watch(
    browser: sync_api.Browser | async_api.Browser,
    *,
    through: HttpWatcher | None = None,
    manual_marks: bool = False,
    **context_options: Any,
) -> SyncWatcher | AsyncWatcher:
    """Make a watcher that gives each attempt a fresh browser context, and closes it at the end.

    The block gets its context from `watcher.context(attempt)`. If the attempt fails, the watcher
    reports what happened to the browser, and whether the cleanup is confirmed.

    Prefer `through`. It marks the attempt at the first byte of each write, stops Chromium and the
    page from repeating a write that is in doubt, and allows a lease. With neither `through` nor
    `manual_marks`, taking the context marks the attempt, so almost any failure quarantines.

    Args:
        browser: A Chromium browser from either of Playwright's APIs.
        through: The watcher of a sync httpx client, also for an async browser. All the context's
            requests then pass a relay on loopback, and leave through that client, whose
            `harmless`, `not_processed` and `repeatable` apply to them.
        manual_marks: Your promise that every step before your own `attempt.begin_effect()`, and
            closing the page, is harmless. Taking the context then leaves no mark.
        **context_options: Passed to `browser.new_context`, such as `base_url` or `storage_state`.

    Returns:
        A `SyncWatcher` or an `AsyncWatcher`, to match the browser. It can serve many attempts.

    Raises:
        TypeError: `browser` is no Playwright browser, or `through` is not the watcher of a sync
            httpx client.
        ValueError: The browser is not Chromium, the client has `http2` on, or `through` comes with
            `manual_marks`, `proxy` or `client_certificates`. Set the last two on the httpx client.
        RuntimeError: This version of Playwright's sync API cannot be given a deadline.

    Example:
        This function buys at most once, wherever the browser crashes. Call it with a launched
        browser.

        >>> import httpx
        >>> from recovery_evidence.adapters import httpx as watched_httpx, playwright
        >>> reads_are_harmless = watched_httpx.watch(
        ...     httpx.Client(), harmless=lambda request: request.method == "GET"
        ... )
        >>> def buy(browser, operation, url):
        ...     watcher = playwright.watch(browser, through=reads_are_harmless)
        ...     with operation.attempt(watcher, lease=60) as attempt:
        ...         page = watcher.context(attempt).new_page()
        ...         page.goto(url)
        ...         page.click("text=Buy")
        ...         page.wait_for_selector("text=Thanks")
    """
    if not isinstance(browser, (sync_api.Browser, async_api.Browser)):
        raise TypeError(f"browser: expected a Playwright Browser, got {type(browser).__name__}")
    if not isinstance(manual_marks, bool):
        raise TypeError(f"manual_marks: expected bool, got {type(manual_marks).__name__}")
    if browser.browser_type.name != "chromium":
        raise ValueError("browser: expected Chromium, as no other tells us its processes")
    route = None if through is None else Through(through, manual_marks, context_options)
    if isinstance(browser, async_api.Browser):
        return AsyncWatcher(browser, manual_marks, route, context_options)
    if not (hasattr(browser, "_sync") and hasattr(browser, "_impl_obj")):
        raise RuntimeError(
            "this Playwright's sync API cannot be given a deadline; use the async one"
        )
    return SyncWatcher(browser, manual_marks, route, context_options)
