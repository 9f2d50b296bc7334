"""Runs each call on a connection, tries again when that breaks, and bounds the call's time.

A connection counts as unsound from the start of a call until it is seen to be whole again. So an
exception at any line cannot pass a half-used one on to the next caller.
"""

import math
import os
import random
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ...._util.bounds import MAX_SERVER_WAIT_SECONDS
from .address import Address
from .connection import Collided, Connection, Fault, Lost, Unreachable
from .slots import NoTurn, Slot, Slots

_T = TypeVar("_T")

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.25
# In a line that is too long, each call would get its connection with no time left. A claim would
# then be stored after its caller had given up. So a call that is not patient leaves the line after
# this share of its time, which also keeps the line short enough for the marks and ends in it.
_SHARE_OF_TIME_IN_LINE = 0.8

_jitter = random.SystemRandom()  # leaves a caller's seeded generator alone, and differs in forks


class _NoRoom(Fault):
    """The server gave no new connection, but it may be that this process has others."""


class Pool:
    def __init__(self, address: Address, connections: int) -> None:
        self._address = address
        self._connections = connections
        self._slots, self._pid = Slots(connections), os.getpid()
        self._lost_at = -math.inf  # when an open connection last broke

    def _own_slots(self) -> Slots:
        # Closing an inherited connection would end it for both. psycopg lets a child just drop it.
        if self._pid != os.getpid():
            self._slots, self._pid = Slots(self._connections), os.getpid()
        return self._slots

    def close(self) -> None:
        self._own_slots().close()

    def use(
        self, work: Callable[[Connection], _T], seconds: float | None = None, patient: bool = False
    ) -> _T:
        """Call `work` until it gets its answers or the time is up. It must be safe to repeat.

        If the server cannot be reached, the call waits for it in three cases: it is `patient`, it
        has sent something whose outcome only the server knows, or the server was there a moment
        ago and so may be restarting. Otherwise it fails at once.
        """
        slots, seconds = self._own_slots(), seconds or MAX_SERVER_WAIT_SECONDS
        began, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        deadline = began + seconds
        lend = partial(self._lend, slots, work, deadline, seconds)
        problem: str | None = None
        while True:
            era, is_lost = slots.era, False
            in_line = seconds if patient else seconds * _SHARE_OF_TIME_IN_LINE
            try:
                return slots.take_turn(lend, began + in_line, is_repeat=problem is not None)
            except NoTurn:
                problem = problem or f"its connections stayed busy ({self._connections} at most)"
                raise Fault(f"gave up after {in_line:g} seconds: {problem}") from None
            except Unreachable as fault:
                if not patient and time.monotonic() > self._lost_at + MAX_SERVER_WAIT_SECONDS:
                    raise
                problem = str(fault)
            except (_NoRoom, Collided) as fault:
                problem = str(fault)
            except Lost as fault:
                problem, patient, is_lost = str(fault), True, True
            if time.monotonic() + pause >= deadline:
                raise Fault(f"gave up after {seconds:g} seconds: {problem}")
            if is_lost and slots.era is era:  # the other connections have most likely broken too
                self._lost_at = time.monotonic()
                slots.close()
            time.sleep(_jitter.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _lend(
        self,
        slots: Slots,
        work: Callable[[Connection], _T],
        deadline: float,
        seconds: float,
        slot: Slot,
    ) -> _T:
        connection, era, ended_well = slot.connection, slots.era, False
        was_sound, slot.sound_in = slot.sound_in is era, None
        try:
            if not was_sound:
                self._open(slots, slot, deadline)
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
            slots.close_unless_sound(slot)

    def _open(self, slots: Slots, slot: Slot, deadline: float) -> None:
        began = time.monotonic()
        if slots.has_other_than(slot):  # if the login hangs, there is still time to share that one
            deadline = (began + deadline) / 2
        try:
            slot.connection.open(self._address, deadline)
        except Unreachable as fault:
            # libpq gives the server's reason only as translated text, so any refusal may mean that
            # it is full. Logins that overlap can even use up a role's limit and all be refused.
            was_alone = slots.refused_at < began and not slots.has_other_than(slot)
            slots.refused_at = time.monotonic()
            if was_alone:
                raise
            raise _NoRoom(str(fault)) from None
