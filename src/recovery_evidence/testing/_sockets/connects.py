"""Tells a check when this process is about to connect to its port.

A server cannot see a connection that it refuses, yet the check has to refuse exactly one and let
the retry in. Python's audit events show each `connect` before it happens, and change nothing.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_observers: dict[tuple[str, int], Callable[[], None]] = {}


@contextmanager
def observing_connects(address: tuple[str, int], observer: Callable[[], None]) -> Iterator[None]:
    _add_hook()
    _observers[address] = observer
    try:
        yield
    finally:
        del _observers[address]


@cache
def _add_hook() -> None:
    """Python cannot remove an audit hook, so one serves every check."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _observers and event == "socket.connect":
        for address, observer in list(_observers.items()):
            if arguments[1] == address:
                observer()
