"""Holding a lock so that Ctrl-C cannot leak it.

On Python 3.14 an interrupt can land after `with lock:` has taken the lock and before it guards
the block. Taking it inside a `try` leaves no such gap. The stores' hot paths spell this out.
"""

from _thread import RLock
from collections.abc import Callable
from functools import wraps
from typing import Protocol, TypeVar, TypeVarTuple


class _HasLock(Protocol):
    _lock: RLock


_S = TypeVar("_S", bound=_HasLock)
_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")


def locked(method: Callable[[_S, *_Ts], _T]) -> Callable[[_S, *_Ts], _T]:
    """Run a method under its object's `_lock`."""

    @wraps(method)
    def call(self: _S, /, *arguments: *_Ts) -> _T:
        lock = self._lock
        try:
            lock.acquire()
            return method(self, *arguments)
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:
                pass  # interrupted while it waited

    return call
