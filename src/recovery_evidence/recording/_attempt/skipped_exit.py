"""Tells whether a `with` statement is over, even if its `__exit__` never ran.

Job queues enforce time limits by raising into a running thread. Python can deliver that exception
on the way into `__exit__`, before any `try` there can guard it. The attempt would then stay
current in its thread for good, and every later one would nest inside it.

A `with` statement looks `__exit__` up just before it enters, and holds what it got until it is
over, however it ends. So each lookup here gives a new object, and a weak reference watches it.

This relies on reference counting, which frees that object as soon as the statement drops it. An
interpreter without it would notice such an exit only after its next garbage collection.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


class _Lookups(threading.local):
    latest: "weakref.ref[partial[Any]] | None" = None


_lookups = _Lookups()


class _WatchedExit:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, manager: object, owner: type | None = None) -> Callable[..., Any]:
        if manager is None:  # as `ExitStack` looks it up
            return self._method
        bound = partial(self._method, manager)
        _lookups.latest = weakref.ref(bound)
        return bound


def watched_exit(method: _F) -> _F:
    """For `__exit__` and `__aexit__`."""
    return cast(_F, _WatchedExit(method))


def watch_statement(manager: object) -> Callable[[], bool]:
    """Call on entry. Gives a test for the statement's end. Without a statement, it stays false."""
    latest, _lookups.latest = _lookups.latest, None
    if latest is None or (bound := latest()) is None or bound.args[0] is not manager:
        return lambda: False
    return lambda: latest() is None
