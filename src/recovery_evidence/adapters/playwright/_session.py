"""One attempt's context: what is seen of it, and how it is closed within a deadline.

It is written once, as coroutines. `as_async` gives the async API's view of a Playwright object.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from playwright.async_api import Error
from playwright.async_api import TimeoutError as PlaywrightTimeoutError

from ... import CleanupFacts, InterruptionKind
from ..._bounds import MAX_CLEANUP_SECONDS, MAX_NEW_CONTEXT_SECONDS
from ...recording import Attempt
from . import _processes, _tasks
from ._marks import Marks
from ._strays import Strays

_READS = ("GET", "HEAD", "OPTIONS")
_POLL_SECONDS = 0.01
_PAGE_PATIENCE_SECONDS = 0.5  # a page may be busy for good, and only the kind is at stake

_around: ContextVar[tuple["Session", ...]] = ContextVar("recovery_evidence.playwright", default=())


class Session:
    def __init__(
        self, attempt: Attempt, marks: Marks, browser: Any, as_async: Callable[[Any], Any]
    ) -> None:
        self.context: Any = None
        self.error: Error | None = None  # the block's, if it is Playwright's
        self.taken = False  # whether the block has asked for the context
        self.marks = marks
        self.strays = Strays(browser)
        self._is_open: bool = False
        self._outers = tuple(each for each in _around.get() if each._is_open)
        self._making: asyncio.Future[Any] | None = None
        self._as_async = as_async
        self._attempt = attempt
        self._browser = as_async(browser)
        self._crashed = False
        self._closed = False
        self._browser_pid = 0
        self._process_session: int | None = None

    async def greet(self) -> None:
        """Learn the browser's processes while it can still be asked."""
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
        self.context, self._is_open = context, True
        _around.set((*self._outers, self))
        self.strays.own(context)
        context.on("close", self._on_close)
        context.on("request", self._on_request)
        context.on("page", self._on_page)

    def failed_to_open(self) -> None:
        if not self._browser.is_connected():
            self._attempt.report(kind=InterruptionKind.BROWSER_PROCESS_EXIT)
        elif self._making is not None and not _tasks.has_failed(self._making):
            self._making.add_done_callback(self._close_unwanted)
            self._report(None, closed=False, reclaimed=False)

    def _close_unwanted(self, making: asyncio.Future[Any]) -> None:
        if not _tasks.has_failed(making):
            _tasks.start(self._as_async(making.result()).close())

    def _on_close(self, _: object) -> None:
        self._closed = True

    def _on_crash(self, _: object) -> None:
        self._crashed = True

    def _on_page(self, page: Any) -> None:
        page.on("crash", self._on_crash)
        page.on("websocket", self._on_write)

    def _on_request(self, request: Any) -> None:
        if request.method not in _READS:
            self._on_write(request)

    def _on_write(self, _: object) -> None:
        # Only a net: events get lost around a crash, so seeing no write proves nothing.
        self.marks.note_write()

    async def close(self, *, count_strays: bool) -> None:
        deadline = asyncio.get_running_loop().time() + MAX_CLEANUP_SECONDS
        self._is_open = reclaimed = False
        count_strays = count_strays and not self.marks.is_marked
        try:
            # Half of the time is kept for the close. The sync API's loop stops with this call,
            # so by then the request must have reached Playwright's driver.
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_CLEANUP_SECONDS / 2):
                    await self._settle()
                    await _until(lambda: not count_strays or self.strays.is_certain())
        finally:  # a cancellation must not leave the pages running
            closed_by_others = self._closed
            # Playwright ignores a second `close`, so the first must never be cancelled.
            closing = _tasks.start(self._as_async(self.context).close())
            if count_strays and (self.strays.found() or any(each.taken for each in self._outers)):
                self.marks.note_write()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    with suppress(Error):  # what counts is the close event
                        await asyncio.shield(closing)
                    await _until(lambda: self._closed)
                    reclaimed = await _answers(self._browser) or await self._outlive()
        await self.marks.wait()
        self._report(self._kind(closed_by_others), closed=self._closed, reclaimed=reclaimed)

    async def _settle(self) -> None:
        """Round trips, so that the events behind a failure have arrived."""
        await _answers(self._browser)
        if self.error is not None and not self._crashed:
            pings = [self._as_async(page).evaluate("0") for page in self.context.pages]
            with suppress(TimeoutError):
                async with asyncio.timeout(_PAGE_PATIENCE_SECONDS):
                    await asyncio.gather(*pings, return_exceptions=True)

    async def _outlive(self) -> bool:
        await _until(lambda: not self._browser.is_connected())
        session = self._process_session
        if session is not None:
            await _until(lambda: _processes.is_empty(session))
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
        return InterruptionKind.TIMEOUT if isinstance(self.error, PlaywrightTimeoutError) else None

    def _report(self, kind: InterruptionKind | None, *, closed: bool, reclaimed: bool) -> None:
        facts = CleanupFacts(
            context_closed=closed, resources_reclaimed=reclaimed, evidence_finalized=True
        )
        self._attempt.report(kind=kind, cleanup=facts)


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
            await asyncio.wait([asking], timeout=_POLL_SECONDS)
        return asking.done() and asking.exception() is None
    finally:
        asking.cancel()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)
