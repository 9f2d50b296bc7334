"""Lets a check refuse exactly one connection that this process makes to its port.

A server cannot see a connection that it refuses, so it would not know when to let the retry in. Nor
can it refuse one thread while it accepts another. Python's audit event comes before each `connect`,
and an error from the hook becomes the error of that one call.
"""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_gates: dict[tuple[str, int], Callable[[], bool]] = {}


@contextmanager
def gating_connects(address: tuple[str, int], admits: Callable[[], bool] | None) -> Iterator[None]:
    """Ask `admits` before each connection to the address. Without it, no hook is added."""
    if admits is not None:
        _add_hook()
        _gates[address] = admits
    try:
        yield
    finally:
        _gates.pop(address, None)


@cache
def _add_hook() -> None:
    """Python cannot remove an audit hook, so one serves every check, and is idle between them."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _gates and event == "socket.connect":
        for address, admits in list(_gates.items()):
            if arguments[1] == address and not admits():
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
