"""Calls the caller's `run`, plainly or under asyncio. It may start an event loop of its own."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

import attrs

from ..recording._internal import on_event_loop

_T = TypeVar("_T")


@attrs.frozen
class RunResult:
    """What `run` returned or raised."""

    value: object = None
    error: BaseException | None = None


class Caller:
    def __init__(self, run: Callable[[Any], Any], *, is_async: bool) -> None:
        self._run = run
        self.is_async = is_async
        """Whether `run` awaits the check's functions. One call of `run` shows that."""
        self._outer_task = _current_task()  # the test itself may be async
        self.cancellation: BaseException = KeyboardInterrupt()
        """What cancels the code that calls the check's functions. Read it after the first call."""

    def expose(self, function: Callable[[], _T]) -> Callable[[], _T | Awaitable[_T]]:
        """Wrap one of the check's functions. On an event loop of `run`, it has to be awaited."""

        async def awaited() -> _T:
            await (asyncio if _in_asyncio() else sys.modules["trio"]).sleep(0)
            if isinstance(self.cancellation, KeyboardInterrupt):
                self.cancellation = await _cancellation()
            return function()

        def called() -> _T | Awaitable[_T]:
            self.is_async |= _current_task() not in (None, self._outer_task)
            return awaited() if self.is_async else function()

        # A retry decorator looks at its function to choose between its sync and its async form.
        return awaited if self.is_async else called

    def call(self, argument: object) -> RunResult:
        try:
            value = self._run(argument)
        except BaseException as error:
            return self._caught(error)
        if not inspect.iscoroutine(value):
            return RunResult(value=value)

        async def main() -> RunResult:
            try:
                return RunResult(value=await value)
            except BaseException as error:
                return self._caught(error)

        if not (_in_asyncio() or on_event_loop()):
            return asyncio.run(main())
        with ThreadPoolExecutor(1) as pool:  # the test's own loop cannot be entered again
            return pool.submit(copy_context().run, lambda: asyncio.run(main())).result()

    def _caught(self, error: BaseException) -> RunResult:
        if isinstance(error, KeyboardInterrupt) and error is not self.cancellation:
            raise error
        return RunResult(error=error)


def _current_task() -> object:
    if _in_asyncio():
        return asyncio.current_task()
    return sys.modules["trio"].lowlevel.current_task() if on_event_loop() else None


def _in_asyncio() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _cancellation() -> BaseException:
    if _in_asyncio():
        return asyncio.CancelledError()
    # `trio.Cancelled` has no public constructor, so this catches a real one.
    trio = sys.modules["trio"]
    with trio.CancelScope() as scope:
        scope.cancel()
        try:
            await trio.sleep(0)
        except BaseException as cancellation:
            return cancellation
    raise AssertionError("trio did not cancel")
