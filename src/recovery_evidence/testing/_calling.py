"""Calls the caller's `run` in the way that it needs: plainly, under asyncio or under trio."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from enum import Enum, auto
from typing import Any, TypeVar

import attrs

from ..recording._threads import on_event_loop

_T = TypeVar("_T")


class Style(Enum):
    SYNC = auto()
    OWN_LOOP = auto()
    """A sync `run` that starts an event loop, and awaits our calls in it."""
    ASYNCIO = auto()
    TRIO = auto()


class WrongStyle(Exception):
    """`run` needs another style, so the case has to start afresh."""

    def __init__(self, style: Style) -> None:
        self.style = style


@attrs.frozen
class Ending:
    """What `run` returned or raised."""

    value: object = None
    error: BaseException | None = None


class Caller:
    def __init__(self, run: Callable[[Any], Any], style: Style) -> None:
        self._run = run
        self._style = style
        self.cancellation: BaseException = KeyboardInterrupt()
        """What cancels code of this style. Read it while `run` runs, or afterwards."""

    def expose(self, function: Callable[[], _T]) -> Callable[[], _T | Awaitable[_T]]:
        """Wrap one of the check's functions so that `run` can call it, or await it."""

        async def awaited() -> _T:
            await (asyncio if _in_asyncio() else sys.modules["trio"]).sleep(0)
            return function()

        def called() -> _T:
            return function()

        return called if self._style is Style.SYNC else awaited

    def call(self, argument: object) -> Ending:
        if self._style in (Style.SYNC, Style.OWN_LOOP):
            try:
                ending = Ending(value=self._run(argument))
            except BaseException as error:
                ending = self._caught(error)
        elif _in_asyncio() or on_event_loop():
            # The test itself is async. Its loop cannot be entered again, so `run` gets a thread.
            with ThreadPoolExecutor(1) as pool:
                ending = pool.submit(copy_context().run, self._call_on_loop, argument).result()
        else:
            ending = self._call_on_loop(argument)
        self._check_style(ending)
        return ending

    def _call_on_loop(self, argument: object) -> Ending:
        is_trio = self._style is Style.TRIO

        async def main() -> Ending:
            self.cancellation = await _trio_cancellation() if is_trio else asyncio.CancelledError()
            try:
                return Ending(value=await self._run(argument))
            except BaseException as error:
                return self._caught(error)

        ending: Ending = sys.modules["trio"].run(main) if is_trio else asyncio.run(main())
        return ending

    def _caught(self, error: BaseException) -> Ending:
        if isinstance(error, KeyboardInterrupt) and error is not self.cancellation:
            raise error
        return Ending(error=error)

    def _check_style(self, ending: Ending) -> None:
        """Raise `WrongStyle` if the way in which `run` ended shows that it needs another style."""
        if self._style is Style.SYNC:
            if inspect.iscoroutine(ending.value):  # as from a lambda around an async function
                ending.value.close()
                raise WrongStyle(Style.ASYNCIO)
            if _mentions(ending, "in 'await' expression", "can't be awaited"):
                raise WrongStyle(Style.OWN_LOOP)
        elif (
            self._style is Style.ASYNCIO
            and "trio" in sys.modules
            and _mentions(ending, "must be called from async context", "Task got bad yield")
        ):
            raise WrongStyle(Style.TRIO)


def _mentions(ending: Ending, *phrases: str) -> bool:
    """Whether the error says one of these, or one that it wraps does."""
    if ending.error is None:
        return False
    summary = traceback.TracebackException.from_exception(ending.error, limit=0)
    text = "".join(summary.format())
    return any(phrase in text for phrase in phrases)


def _in_asyncio() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _trio_cancellation() -> BaseException:
    """`trio.Cancelled` has no public constructor, so this catches a real one."""
    trio = sys.modules["trio"]
    with trio.CancelScope() as scope:
        scope.cancel()
        try:
            await trio.sleep(0)
        except BaseException as cancellation:
            return cancellation
    raise AssertionError("trio did not cancel")
