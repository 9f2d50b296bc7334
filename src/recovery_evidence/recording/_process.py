"""Who this process is, and what must happen around a fork."""

import itertools
import os
import platform
import threading
import weakref
from typing import Protocol


class _ForkAware(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self) -> None: ...


def _new_tokens() -> "itertools.count[int]":
    # A random start leaves room to count up inside SQLite's 63 bits.
    return itertools.count(int.from_bytes(os.urandom(8)) >> 2)


host = platform.node()
pid = os.getpid()  # cached: asking the kernel three times would show in an attempt's cost
tokens = _new_tokens()

_fork_lock = threading.RLock()
_stores: weakref.WeakSet[_ForkAware] = weakref.WeakSet()
_paused: list[_ForkAware] = []


def pause_around_forks(store: _ForkAware) -> None:
    with _fork_lock:
        _stores.add(store)


def _before_fork() -> None:
    _fork_lock.acquire()
    for store in list(_stores):
        store.before_fork()
        _paused.append(store)


def _after_fork() -> None:
    while _paused:
        _paused.pop().after_fork()
    _fork_lock.release()


def _after_fork_in_child() -> None:
    global pid, tokens
    pid, tokens = os.getpid(), _new_tokens()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
