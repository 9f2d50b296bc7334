"""The context variable that holds the innermost attempt, and the ways to step outside it.

The caller's hooks run outside, since what they do is no part of the attempt around them.
"""

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar, TypeVarTuple

from . import _process

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")

# It holds an `Attempt`, a `Lookup` or None. Attempts lie above this module, so it cannot name them.
innermost: ContextVar[Any] = ContextVar("recovery_evidence.attempt", default=None)

# The value of `innermost` and the thread for which requests are passed over. An attempt that is
# opened there, or a thread that is started, is seen again.
_unseen: ContextVar[tuple[object, int] | None] = ContextVar(
    "recovery_evidence.unseen", default=None
)

# Only `testing` sets this, to stage a worker's death. It gets the recorder and the name.
before_step: ContextVar[Callable[[Any, str], None] | None] = ContextVar(
    "recovery_evidence.before_step", default=None
)
# These get the same in every thread, whatever its context. Only `testing` adds to them.
step_hooks: list[Callable[[Any, str], None]] = []


class Lookup:
    """One call of `find` or `void`, during which a watched client may send without a mark.

    It takes the innermost attempt's place. So an attempt that the hook opens hides it, and so does
    `on_change`. A task or a thread that the hook leaves behind finds it closed.
    """

    def __init__(self) -> None:
        self._pid = _process.pid
        self._is_closed = False

    @property
    def is_open(self) -> bool:
        return not self._is_closed and self._pid == _process.pid

    def close(self) -> None:
        self._is_closed = True

    def call(self, hook: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
        return _call_inside(self, hook, *arguments)

    async def wait_for(self, answer: Awaitable[_T]) -> _T:
        way_back = innermost.set(innermost.get())
        try:
            innermost.set(self)
            return await answer
        finally:
            with suppress(ValueError):  # this is another context, as `put_back` explains
                innermost.reset(way_back)


def put_back(variable: ContextVar[_T], ours: object, earlier: _T) -> None:
    """For the end of a coroutine that has set a variable to `ours`.

    If its task was abandoned, the garbage collector closes it in the middle of other code. Setting
    a variable there would change that code's context, and can crash Python 3.11.
    """
    if variable.get() is ours:
        variable.set(earlier)


def in_lookup() -> bool:
    """Whether this code belongs to a `find` or a `void` that has not returned yet."""
    found = innermost.get()
    return isinstance(found, Lookup) and found.is_open


def call_outside_attempts(hook: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
    """What the hook sends is unseen too, so it counts for no attempt at all."""
    return _call_inside(None, call_unseen, hook, *arguments)


def call_unseen(work: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
    """The current attempt stays current, but it does not see what `work` sends."""
    around = _unseen.get()
    try:
        _unseen.set(_here())
        return work(*arguments)
    finally:
        _unseen.set(around)


def unseen_context() -> Context:
    """A copy of this context, in which this thread's requests are passed over."""
    context = copy_context()
    context.run(_unseen.set, _here())
    return context


def is_unseen() -> bool:
    unseen = _unseen.get()
    return unseen is not None and unseen == _here()


def _here() -> tuple[object, int]:
    return innermost.get(), threading.get_ident()


def _call_inside(place: Lookup | None, hook: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
    context = copy_context()
    context.run(innermost.set, place)
    return context.run(hook, *arguments)
