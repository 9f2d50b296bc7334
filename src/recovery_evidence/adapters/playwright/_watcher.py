"""The watchers for Playwright's two APIs."""

import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from typing import Any, Generic, TypeVar, final, overload

from playwright import async_api, sync_api

from ...recording import Attempt, AttemptSealedError
from .._http import HttpWatcher
from ._relay import Clients
from ._session import Session

_Context = TypeVar("_Context")
_PUBLIC_MODULE = "recovery_evidence.adapters.playwright"


class _Watcher(Generic[_Context]):
    def __init__(self, browser: Any, clients: Clients | None, options: dict[str, Any]) -> None:
        self._browser = browser
        self._clients = clients  # None under `manual_marks`
        self._options = options
        self._sessions: dict[Attempt, Session] = {}  # of the attempts whose block is running

    def context(self, attempt: Attempt) -> _Context:
        """Give the browser context that was made for an attempt. This leaves no mark.

        Args:
            attempt: A running attempt that was given this watcher.

        Returns:
            The attempt's `BrowserContext`, the same on each call. The watcher closes it.

        Raises:
            AttemptSealedError: The attempt has ended, or was not given this watcher.
        """
        if not isinstance(attempt, Attempt):
            raise TypeError(f"attempt: expected an Attempt, got {type(attempt).__name__}")
        if attempt not in self._sessions:
            raise AttemptSealedError(
                f"{attempt!r} has ended, or was not given this watcher", attempt.id.operation
            )
        session = self._sessions[attempt]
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

    def __init__(self, watcher: _Watcher[Any], attempt: Attempt) -> None:
        if attempt in watcher._sessions:
            raise ValueError("an attempt takes each browser watcher once")
        self._watcher = watcher
        self._attempt = attempt
        self._browser = watcher._browser
        self._session = Session(attempt, watcher._browser)
        self._promise = ExitStack()

    def _start_relay(self) -> dict[str, Any]:
        """Gives all the options for the context."""
        clients = self._watcher._clients
        if clients is not None:
            self._promise.enter_context(clients.watcher(self._attempt))
        return self._watcher._options | self._session.start_relay(clients)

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
        self._promise.close()


class _SyncEntry(_Entry):
    """The sync API puts no time limit on `new_context` or `close`. Its private event loop can."""

    def __enter__(self) -> None:
        session = self._session
        run: Callable[[Any], Any] = self._browser._sync
        try:
            options = self._start_relay()
            run(session.prepare())
            with_deadline = type(self._browser)(self._browser._impl_obj)
            with_deadline._sync = lambda call: run(session.make(call))
            self._lend(with_deadline.new_context(**options))
        except BaseException:
            session.failed_to_open()
            raise
        try:
            run(session.require_relay_in_reach())
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self._take_back(error)
        self._browser._sync(self._session.close())


class _AsyncEntry(_Entry):
    async def __aenter__(self) -> None:
        session = self._session
        try:
            options = self._start_relay()
            await session.prepare()
            self._lend(await session.make(self._browser.new_context(**options)))
        except BaseException:
            session.failed_to_open()
            raise
        try:
            await session.require_relay_in_reach()
        except BaseException as error:
            await self.__aexit__(None, error, None)
            raise

    async def __aexit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self._take_back(error)
        await self._session.close()


@final
class SyncWatcher(_Watcher[sync_api.BrowserContext]):
    """What `watch` gives for a browser of Playwright's sync API. Pass it to `attempt` or `once`."""

    __module__ = _PUBLIC_MODULE

    def __call__(self, attempt: Attempt) -> AbstractContextManager[None]:
        return _SyncEntry(self, attempt)


@final
class AsyncWatcher(_Watcher[async_api.BrowserContext]):
    """What `watch` gives for a browser of Playwright's async API.

    Pass it to an `attempt` that you enter with `async with`, or to `once` on an async function.
    """

    __module__ = _PUBLIC_MODULE

    async def acontext(self, attempt: Attempt) -> async_api.BrowserContext:
        """Do what `context` does. That never waits, so async code can call it too.

        Args:
            attempt: A running attempt that was given this watcher.
        """
        return self.context(attempt)

    def __call__(self, attempt: Attempt) -> AbstractAsyncContextManager[None]:
        return _AsyncEntry(self, attempt)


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

    The context's requests pass a relay on loopback, so the attempt sees them as it does under
    `watched_clients`, whose promise this watcher makes. Each one that is not `harmless` marks the
    attempt, and a write that may have acted is not sent again. Give hooks with `http_rules`.

    Args:
        browser: A Chromium browser from either of Playwright's APIs.
        through: The watcher of a sync httpx client, also for an async browser. The relay then sends
            with that client's transport, event hooks and `watch` hooks, but without its auth,
            headers, cookies or read timeout. Use it for a proxy or for certificates. By default the
            relay has a client of its own, which obeys httpx's environment variables.
        manual_marks: Do without the relay. It is your promise that every step before your own
            `attempt.begin_effect()`, and closing the page, is harmless. Nothing then stops Chromium
            from sending a form again, and the attempt cannot have a lease.
        **context_options: Passed to `browser.new_context`, such as `base_url` or `storage_state`.
            The relay's own client obeys `ignore_https_errors`, and one from `through` does not.

    Returns:
        A `SyncWatcher` or an `AsyncWatcher`, to match the browser. It can serve many attempts.
        Entering one raises `ConnectionError` if the browser cannot reach the relay.

    Raises:
        TypeError: `browser` is no Playwright browser, or `through` is not the watcher of a sync
            httpx client.
        ValueError: The browser is not Chromium, the client has `http2` on, `through` comes with
            `manual_marks`, or a relay is combined with `proxy` or `client_certificates`.
        RuntimeError: This version of Playwright's sync API cannot be given a deadline.

    Example:
        This function buys at most once, wherever the browser crashes.

        >>> from recovery_evidence.adapters import playwright
        >>> def buy(browser, operation, url):
        ...     watcher = playwright.watch(browser)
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
    if manual_marks and through is not None:
        raise ValueError("manual_marks: with `through`, each write is marked for you")
    clients = None if manual_marks else Clients(through, context_options)
    if isinstance(browser, async_api.Browser):
        return AsyncWatcher(browser, clients, context_options)
    if not (hasattr(browser, "_sync") and hasattr(browser, "_impl_obj")):
        raise RuntimeError(
            "this Playwright's sync API cannot be given a deadline; use the async one"
        )
    return SyncWatcher(browser, clients, context_options)
