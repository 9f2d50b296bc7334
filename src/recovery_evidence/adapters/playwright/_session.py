"""One attempt's context: what is seen of it, and how it is closed within a deadline.

It is written once, as coroutines, which the sync API runs on its private event loop.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from playwright import async_api
from playwright.async_api import Error
from playwright.async_api import TimeoutError as PlaywrightTimeoutError

from ... import CleanupFacts, InterruptionKind
from ..._util.bounds import MAX_CLEANUP_SECONDS, MAX_NEW_CONTEXT_SECONDS, MAX_RELAY_STOP_SECONDS
from ...recording import Attempt
from ...recording._internal import (
    READ_METHODS,
    attempts_around,
    has_standing_mark,
    note_unmarked_effect,
    refuse_lease,
)
from . import _processes, _tasks
from ._other_contexts import LeaseGuard, Strays
from ._relay import PROBE_URL, Clients, Relay

_PAGE_PATIENCE_SECONDS = 0.5  # a page may be busy for good, and only the kind is at stake

_open_sessions: set["Session"] = set()  # of every watcher, while their blocks run
_nearby: WeakSet[object] = WeakSet()  # the browsers that have been seen to reach a relay


class Session:
    def __init__(self, attempt: Attempt, browser: Any) -> None:
        self.context: Any = None
        self.taken = False  # whether the block has asked for the context
        self._attempt: Attempt = attempt
        self._strays = Strays(browser)
        around = attempts_around(attempt)
        self._outers = [each for each in _open_sessions.copy() if each._attempt in around]
        self._error: Error | None = None  # the block's, if it is Playwright's
        self._making: asyncio.Future[Any] | None = None
        self._browser = _as_async(browser)
        self._relay: Relay | None = None
        self._has_unmarked_write = False
        self._crashed = False
        self._closed = False
        self._browser_pid = 0
        self._process_session: int | None = None

    # Opening, in this order.

    def start_relay(self, clients: Clients | None) -> dict[str, Any]:
        """Gives the options that make a context use the relay, or none under `manual_marks`."""
        if clients is None:
            refuse_lease(self._attempt, "a browser context")
            return {}
        self._relay = Relay(self._attempt, clients)
        return self._relay.context_options

    async def prepare(self) -> None:
        guard = LeaseGuard(self._attempt, self._strays)
        await guard.start(is_inside_another=bool(self._outers))
        self._strays.begin_making_own()
        await self.learn_processes()

    async def learn_processes(self) -> None:
        """Ask for the browser's processes now, as a dead browser cannot tell."""
        async with asyncio.timeout(MAX_CLEANUP_SECONDS):
            processes = await _list_processes(self._browser)
        with suppress(StopIteration, OSError):
            self._browser_pid = next(each["id"] for each in processes if each["type"] == "browser")
            pids = [each["id"] for each in processes]
            self._process_session = _processes.session_of(self._browser_pid, pids)

    async def make(self, new_context: Awaitable[Any]) -> Any:
        self._making = _tasks.start(new_context)
        if not (await asyncio.wait([self._making], timeout=MAX_NEW_CONTEXT_SECONDS))[0]:
            raise TimeoutError(f"the browser made no context in {MAX_NEW_CONTEXT_SECONDS:g} s")
        return self._making.result()

    def listen(self, context: Any) -> None:
        self.context = context
        _open_sessions.add(self)
        self._strays.own(context)
        self._strays.end_making_own()
        self._strays.start()
        context.on("close", self._on_close)
        context.on("page", self._on_page)
        if self._relay is None:
            context.on("request", self._on_request)

    async def require_relay_in_reach(self) -> None:
        """A browser that we did not launch may be on another machine, with another loopback."""
        if self._relay is None or self._process_session or self._browser._impl_obj in _nearby:
            return
        async with asyncio.timeout(MAX_NEW_CONTEXT_SECONDS):
            page = _as_async(await _as_async(self.context).new_page())
            with suppress(Error):  # the relay hangs up on this request
                await page.goto(PROBE_URL)
            await page.close()
        if not self._relay.was_reached:
            raise ConnectionError(
                "the browser cannot reach the relay on this machine's loopback, as when it runs "
                "elsewhere. Launch it here, or pass `manual_marks=True` and mark by hand"
            )
        _nearby.add(self._browser._impl_obj)

    def failed_to_open(self) -> None:
        self._strays.end_making_own()
        self.stop_listening(None)
        if not self._browser.is_connected():
            self._attempt.report(kind=InterruptionKind.BROWSER_PROCESS_EXIT)
        elif self._making is not None and not _tasks.has_failed(self._making):
            self._making.add_done_callback(self._close_unwanted)
            self._report(None, closed=False, reclaimed=False)

    def _close_unwanted(self, making: asyncio.Future[Any]) -> None:
        if not _tasks.has_failed(making):
            _tasks.start(_as_async(making.result()).close())

    # While the block runs.

    def _on_close(self, _: object) -> None:
        self._closed = True

    def _on_crash(self, _: object) -> None:
        self._crashed = True

    def _on_page(self, page: Any) -> None:
        page.on("crash", self._on_crash)
        if self._relay is None:
            page.on("websocket", self._on_write)

    def _on_request(self, request: Any) -> None:
        if request.method not in READ_METHODS:
            self._on_write(request)

    def _on_write(self, _: object) -> None:
        # This catches some broken promises. Playwright loses events around a crash, so seeing no
        # write proves nothing.
        if not (self._has_unmarked_write or has_standing_mark(self._attempt)):
            self._has_unmarked_write = True
            note_unmarked_effect(self._attempt)

    # Closing, in this order.

    def stop_listening(self, error: Error | None) -> None:
        # The relay closes before the context does. A closing page's beacon is then dropped, and
        # cannot spoil the retry of an attempt that wrote nothing.
        if self._relay is not None:
            self._relay.close()
        self._error = error
        _open_sessions.discard(self)
        self._strays.stop()

    async def close(self) -> None:
        deadline = asyncio.get_running_loop().time() + MAX_CLEANUP_SECONDS
        reclaimed = False
        count_strays = self._relay is not None  # `manual_marks` is a promise about those too
        try:
            # Half of the time is kept for the close. The sync API's loop stops with this call,
            # so by then the request must have reached Playwright's driver.
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_CLEANUP_SECONDS / 2):
                    await self._receive_late_events()
                    await _tasks.until(lambda: not count_strays or self._strays.is_certain())
        finally:  # a cancellation must not leave the pages running
            closed_by_others = self._closed
            # Playwright ignores a second `close`, so the first must never be cancelled.
            closing = _tasks.start(_as_async(self.context).close())
            if count_strays and (self._strays.found() or any(each.taken for each in self._outers)):
                note_unmarked_effect(self._attempt)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    with suppress(Error):  # what counts is the close event
                        await asyncio.shield(closing)
                    await _tasks.until(lambda: self._closed)
                    reclaimed = await _answers(self._browser) or await self._wait_for_exit()
        if self._relay is not None:
            await _tasks.until_or(MAX_RELAY_STOP_SECONDS, self._relay.has_stopped)
            reclaimed &= not self._relay.forwarder.is_sending()
        self._report(self._kind(closed_by_others), closed=self._closed, reclaimed=reclaimed)

    def close_soon(self) -> None:
        """For the garbage collector, which runs in any thread. Playwright's loop does the work."""

        def close() -> None:
            self.stop_listening(None)
            _tasks.start(_as_async(self.context).close())

        if self._making is not None:
            with suppress(RuntimeError):  # the loop has closed, and Playwright with it
                self._making.get_loop().call_soon_threadsafe(close)

    async def _receive_late_events(self) -> None:
        """A call can fail before the event that explains it arrives. Round trips flush those."""
        await _answers(self._browser)
        if self._error is not None and not self._crashed:
            pings = [_as_async(page).evaluate("0") for page in self.context.pages]
            with suppress(TimeoutError):
                async with asyncio.timeout(_PAGE_PATIENCE_SECONDS):
                    await asyncio.gather(*pings, return_exceptions=True)

    async def _wait_for_exit(self) -> bool:
        """Whether we have seen that all the processes of a dying browser are gone."""
        await _tasks.until(lambda: not self._browser.is_connected())
        session = self._process_session
        if session is not None:
            await _tasks.until(lambda: _processes.is_empty(session))
        return session is not None

    def _kind(self, closed_by_others: bool) -> InterruptionKind | None:
        if self._crashed:
            return InterruptionKind.RENDERER_CRASH
        if not self._browser.is_connected():
            # Of a browser that we cannot see, we know only that the connection is gone.
            exited = self._process_session and not _processes.is_running(self._browser_pid)
            return InterruptionKind.BROWSER_PROCESS_EXIT if exited else InterruptionKind.UNKNOWN
        if closed_by_others:
            return InterruptionKind.FORCED_CONTEXT_CLOSE
        return InterruptionKind.TIMEOUT if isinstance(self._error, PlaywrightTimeoutError) else None

    def _report(self, kind: InterruptionKind | None, *, closed: bool, reclaimed: bool) -> None:
        facts = CleanupFacts(
            context_closed=closed, resources_reclaimed=reclaimed, evidence_finalized=True
        )
        self._attempt.report(kind=kind, cleanup=facts)


def _as_async(handle: Any) -> Any:
    """The async API's view of a Playwright object, whichever API it came from."""
    twin = getattr(async_api, type(handle).__name__)
    return handle if isinstance(handle, twin) else twin(getattr(handle, "_impl_obj", handle))


async def _list_processes(browser: Any) -> list[dict[str, Any]]:
    session = await browser.new_browser_cdp_session()
    processes: list[dict[str, Any]] = (await session.send("SystemInfo.getProcessInfo"))[
        "processInfo"
    ]
    await session.detach()
    return processes


async def _answers(browser: Any) -> bool:
    """Playwright may never answer a call that was under way when the browser died."""
    asking = asyncio.ensure_future(_list_processes(browser))
    try:
        while not asking.done() and browser.is_connected():
            await asyncio.wait([asking], timeout=_tasks.POLL_SECONDS)
        return asking.done() and asking.exception() is None
    finally:
        asking.cancel()
