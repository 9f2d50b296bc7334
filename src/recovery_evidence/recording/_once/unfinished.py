"""Results that stand for work which has not been done yet.

A return completes the operation. If the function only built a request, as `client.stream(...)`
does, the caller would send it outside the attempt, or never, and the journal would call it done.
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncContextDecorator,
    ContextDecorator,
)
from pathlib import PurePath
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NoReturn

from .introspection import body_of, layers

_MAYBE_LAZY = (AbstractContextManager, AbstractAsyncContextManager, Awaitable, Future, Iterator)


def is_unfinished(result: object, *, blocking: bool) -> bool:
    """Whether the result is of a kind whose work is surely still to come."""
    if isinstance(result, Awaitable):  # an async function may return a task that has done its work
        return blocking or isinstance(result, Coroutine)
    if isinstance(result, (ContextDecorator, AsyncContextDecorator)):
        # `contextlib` keeps the generator's function as `func` until the manager is entered.
        return hasattr(result, "gen") and hasattr(result, "func")
    return isinstance(result, (GeneratorType, AsyncGeneratorType))


def may_be_unfinished(result: object) -> bool:
    """Whether the result could be a lazy request. It could as well be a finished response."""
    # A path is a context manager up to Python 3.12, and entering it does nothing.
    return isinstance(result, _MAYBE_LAZY) and not isinstance(result, PurePath)


def is_unstarted_call_of(function: Callable[..., Any], result: object) -> bool:
    """Whether a sync wrapper only handed back the coroutine of the async function under it."""
    if not inspect.iscoroutine(result) or inspect.getcoroutinestate(result) != inspect.CORO_CREATED:
        return False
    return any(getattr(body_of(it), "__code__", None) is result.cr_code for it in layers(function))


def refuse(result: object) -> NoReturn:
    if isinstance(result, Coroutine):
        result.close()  # nobody will await it now
    raise TypeError(
        f"once: the function returned a {type(result).__name__}, whose work could run outside the "
        "attempt; await it or use it up inside the function, or put `once` on the function that "
        "does the work"
    )
