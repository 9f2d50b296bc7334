"""Holding a lock so that an exception from a signal handler cannot leak it.

On Python 3.14 an interrupt can land after `with lock:` has taken the lock and before it guards
the block. Taking it inside a `try` leaves no such gap.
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
                pass  # the exception came while we waited, so the lock was never taken

    return call


def locked_within(
    lock: RLock,
    seconds: float,
    too_long: Callable[[], Exception],
    work: Callable[[*_Ts], _T],
    *arguments: *_Ts,
) -> _T:
    """Run `work` under a lock, or raise `too_long()` if that is not free in time."""
    try:
        if not lock.acquire(timeout=seconds):
            raise too_long()
        return work(*arguments)
    finally:
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:
            pass  # the wait ran out or was interrupted, so the lock was never taken
