"""Who gets which connection: callers wait in one line for the next that is free.

A signal handler can raise at any line, so nothing is ever handed over. A connection stays in its
slot, and a caller takes a slot by taking its lock, which `locked_within` always releases. The line
only says whose turn it is to try. psycopg_pool hands its connections out, and loses one for good
if an exception lands in between.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from ...._util.locking import locked_within
from .connection import Connection, Fault

_T = TypeVar("_T")

# After the server has refused a connection, callers share the open ones for this long.
_SHARING_SECONDS = 1.0
# A waiter also looks by itself this often. Nobody wakes it when the sharing ends, or when an
# exception stops the caller that was about to.
_LOOK_AGAIN_SECONDS = 0.25


class NoTurn(Fault):
    """The time ran out in the line."""


class _Taken(Exception):
    """Another call holds the slot."""


class Slot:
    """The place of one connection, which may be closed."""

    def __init__(self) -> None:
        self.connection = Connection()
        self.sound_in: object = None  # the era in which the connection was last seen whole
        self.is_busy = False
        self._lock = threading.RLock()

    def hold(self, work: Callable[["Slot"], _T]) -> _T:
        return locked_within(self._lock, 0, _Taken, self._hold, work)

    def _hold(self, work: Callable[["Slot"], _T]) -> _T:
        # A signal handler or a finalizer gets the lock of the very call that it has interrupted.
        if self.is_busy:
            raise _Taken
        try:
            self.is_busy = True
            return work(self)
        finally:
            self.is_busy = False


class Slots:
    """One process's slots. Only a connection that was seen whole in the present `era` is reused."""

    def __init__(self, count: int) -> None:
        self.era = object()
        self.refused_at = -math.inf  # when the server last gave no connection
        self._slots = [Slot() for _ in range(count)]
        self._line: deque[SimpleQueue[None]] = deque()  # putting into a queue wakes its caller

    def take_turn(self, work: Callable[[Slot], _T], deadline: float, is_repeat: bool) -> _T:
        """Run `work` in the next free slot. A repeat has waited before, so it goes to the front."""
        caller: SimpleQueue[None] = SimpleQueue()
        line = self._line

        def leave_line_and_work(slot: Slot) -> _T:
            line.remove(caller)
            self._wake()
            return work(slot)

        try:
            (line.appendleft if is_repeat else line.append)(caller)
            while True:
                free = self._free()
                if caller in list(line)[: len(free)]:
                    for slot in free:
                        try:
                            return slot.hold(leave_line_and_work)
                        except _Taken:
                            continue
                if (left := deadline - time.monotonic()) <= 0:
                    raise NoTurn
                with suppress(Empty):
                    caller.get(timeout=min(left, _LOOK_AGAIN_SECONDS))
        finally:
            try:  # noqa: SIM105 (an exception could land in `suppress`, before the removal)
                line.remove(caller)
            except ValueError:
                pass
            self._wake()

    def _free(self) -> list[Slot]:
        """The slots that may be taken now. Those with an open connection come first."""
        idle = [slot for slot in self._slots if not slot.is_busy]
        sound = [slot for slot in idle if slot.sound_in is self.era]
        closed = [slot for slot in idle if slot.sound_in is not self.era]
        if time.monotonic() >= self.refused_at + _SHARING_SECONDS:
            return sound + closed
        # With no connection to share, callers try to open one, and they do so one at a time.
        return closed[:1] if len(closed) == len(self._slots) else sound

    def _wake(self) -> None:
        if self._line:
            for caller in list(self._line)[: len(self._free())]:
                caller.put(None)

    def has_other_than(self, slot: Slot) -> bool:
        """Whether another connection is open, or is being opened."""
        others = (each for each in self._slots if each is not slot)
        return any(each.is_busy or each.sound_in is self.era for each in others)

    def close(self) -> None:
        """Close the idle connections. One that is in use is closed at the end of its call."""
        self.era = object()
        for slot in self._slots:
            with suppress(_Taken):
                slot.hold(self.close_unless_sound)
        self._wake()

    def close_unless_sound(self, slot: Slot) -> None:
        if slot.sound_in is not self.era:
            slot.connection.close()
