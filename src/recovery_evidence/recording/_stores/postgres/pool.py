"""Lends connections, opens them again when they break, and bounds each call's time.

A connection never leaves its slot, and counts as unsound from the start of a call until it is seen
to be whole again. So an exception at any line can neither lose one nor pass on a half-used one.
psycopg_pool hands its connections out, and loses one for good if an exception lands in between.
"""

import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ...._bounds import MAX_CONNECTIONS, MAX_SERVER_WAIT_SECONDS
from ...._locking import locked_within
from .address import Address
from .connection import Collided, Connection, Fault, Lost, Unreachable

_T = TypeVar("_T")

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.25

_jitter = random.SystemRandom()  # leaves a caller's seeded generator alone, and differs in forks


class _Taken(Fault):
    def __init__(self) -> None:
        super().__init__(f"its {MAX_CONNECTIONS} connections stayed busy")


class _Slot:
    def __init__(self) -> None:
        self.connection = Connection()
        self.sound_in: object = None  # the pool's era in which the connection was last seen whole
        self._lock = threading.RLock()
        self._busy = False

    def hold(self, seconds: float, work: Callable[["_Slot"], _T]) -> _T:
        """Raises `_Taken` if the slot is not free in that time."""
        return locked_within(self._lock, seconds, _Taken, self._hold, work)

    def _hold(self, work: Callable[["_Slot"], _T]) -> _T:
        if self._busy:  # with the call that this signal handler or finalizer has interrupted
            raise _Taken
        try:
            self._busy = True
            return work(self)
        finally:
            self._busy = False


class Pool:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._era = object()
        self._slots: list[_Slot] = []
        self._pid = 0

    def _own_slots(self) -> list[_Slot]:
        # Closing an inherited connection would end it for both. psycopg lets a child just drop it.
        if self._pid != os.getpid():
            self._slots = [_Slot() for _ in range(MAX_CONNECTIONS)]
            self._pid = os.getpid()
        return self._slots

    def close(self) -> None:
        self._era = object()  # a connection that is in use is closed at the end of its call
        for slot in self._own_slots():
            with suppress(_Taken):
                slot.hold(0, self._close_unless_sound)

    def _close_unless_sound(self, slot: _Slot) -> None:
        if slot.sound_in is not self._era:
            slot.connection.close()

    def use(self, work: Callable[[Connection], _T], seconds: float | None = None) -> _T:
        """Call `work` until it gets its answers or the time is up. It must be safe to repeat."""
        slots, seconds = self._own_slots(), seconds or MAX_SERVER_WAIT_SECONDS
        persist = partial(self._persist, work, time.monotonic() + seconds, seconds)
        for slot in slots:
            try:
                return slot.hold(0, persist)
            except _Taken:
                continue
        return _jitter.choice(slots).hold(seconds, persist)

    def _persist(
        self, work: Callable[[Connection], _T], deadline: float, seconds: float, slot: _Slot
    ) -> _T:
        pause, was_sent = _FIRST_PAUSE_SECONDS, False
        while True:
            try:
                return self._lend(work, deadline, seconds, slot)
            except (Lost, Collided, Unreachable) as fault:
                # A server that was there a moment ago is worth waiting for: it has our outcome.
                was_sent = was_sent or not isinstance(fault, Unreachable)
                if not was_sent:
                    raise
                if isinstance(fault, Lost):
                    self.close()  # the other connections have most likely gone the same way
                if time.monotonic() + pause >= deadline:
                    raise Fault(f"gave up after {seconds:g} seconds: {fault}") from None
            time.sleep(_jitter.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _lend(
        self, work: Callable[[Connection], _T], deadline: float, seconds: float, slot: _Slot
    ) -> _T:
        connection, era, ended_well = slot.connection, self._era, False
        was_sound, slot.sound_in = slot.sound_in is era, None
        try:
            if not was_sound:
                connection.open(self._address, deadline)
            # A connection can die in silence. Half of the time is kept for asking on a new one.
            connection.deadline = min(deadline, time.monotonic() + seconds / 2)
            result = work(connection)
            ended_well = True
            return result
        except Fault as fault:
            ended_well = isinstance(fault, Collided)
            raise
        except BaseException:
            ended_well = connection.settle()
            raise
        finally:
            if ended_well and connection.is_idle:
                slot.sound_in = era
            self._close_unless_sound(slot)
