"""Who this process is, and what must happen around a fork."""

import os
import platform
import threading
import weakref
from typing import Protocol

from .._util.locking import locked


class _ForkAware(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self) -> None: ...


host = platform.node()
pid = os.getpid()  # cached: asking the kernel three times would show in an attempt's cost


class _Stores:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._alive: weakref.WeakSet[_ForkAware] = weakref.WeakSet()
        self._paused: list[_ForkAware] = []

    @locked
    def add(self, store: _ForkAware) -> None:
        self._alive.add(store)

    def pause(self) -> None:
        self._lock.acquire()
        for store in list(self._alive):
            store.before_fork()
            self._paused.append(store)

    def resume(self) -> None:
        while self._paused:
            self._paused.pop().after_fork()
        self._lock.release()


_stores = _Stores()
pause_around_forks = _stores.add


def _after_fork_in_child() -> None:
    global pid
    pid = os.getpid()
    _stores.resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_stores.pause, after_in_parent=_stores.resume, after_in_child=_after_fork_in_child
    )
