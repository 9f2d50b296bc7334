"""Lends connections, makes them again when they break, and bounds each call's time.

A connection is either in the idle list or known to one call alone, and nothing counts them. So an
exception at any line can at worst drop one, which closes it. psycopg_pool counts them, and loses
a place for good when an exception lands between its bookkeeping and its caller's.
"""

import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ...._bounds import MAX_CONNECTIONS, MAX_SERVER_WAIT_SECONDS
from ...._locking import locked_within
from .address import Address
from .connection import Collided, Connection, Fault, Lost, Unreachable

_T = TypeVar("_T")

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.25

_jitter = random.SystemRandom()  # leaves a caller's seeded generator alone, and differs in forks


class _Taken(Exception):
    """Another thread has this permit."""


class Pool:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._idle: list[Connection] = []
        self._permits = [threading.RLock() for _ in range(MAX_CONNECTIONS)]
        self._pid = os.getpid()

    def _leave_the_parents_alone(self) -> None:
        # Closing an inherited connection would end it for both. psycopg lets a child just drop it.
        if self._pid != os.getpid():
            self._start_afresh()

    def close(self) -> None:
        self._leave_the_parents_alone()
        idle, self._idle = (
            self._idle,
            [],
        )  # one that is in use goes back to a list that nobody keeps
        while connection := _pop(idle):
            connection.close()

    def use(self, work: Callable[[Connection], _T], seconds: float | None = None) -> _T:
        """Call `work` until it gets its answers or the time is up. It must be safe to repeat."""
        self._leave_the_parents_alone()
        seconds = seconds or MAX_SERVER_WAIT_SECONDS
        deadline = time.monotonic() + seconds
        for permit in self._permits:
            with suppress(_Taken):
                return locked_within(permit, 0, _Taken, self._persist, work, deadline, seconds)

        def too_busy() -> Fault:
            return Fault(f"its {MAX_CONNECTIONS} connections were busy for {seconds:g} seconds")

        permit = _jitter.choice(self._permits)
        return locked_within(permit, seconds, too_busy, self._persist, work, deadline, seconds)

    def _persist(self, work: Callable[[Connection], _T], deadline: float, seconds: float) -> _T:
        pause, was_sent = _FIRST_PAUSE_SECONDS, False
        while True:
            try:
                return self._lend(work, deadline, seconds)
            except (Lost, Collided, Unreachable) as fault:
                # A server that was there a moment ago is worth waiting for: it has our outcome.
                was_sent = was_sent or not isinstance(fault, Unreachable)
                if not was_sent:
                    raise
                if isinstance(fault, Lost):
                    self.close()  # the idle connections have most likely gone the same way
                if time.monotonic() + pause >= deadline:
                    raise Fault(f"gave up after {seconds:g} seconds: {fault}") from None
            time.sleep(_jitter.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _lend(self, work: Callable[[Connection], _T], deadline: float, seconds: float) -> _T:
        idle = self._idle
        connection = _pop(idle) or Connection(self._address, deadline)
        is_sound = False
        try:
            # A connection can die in silence. Half of the time is kept for asking on a new one.
            connection.deadline = min(deadline, time.monotonic() + seconds / 2)
            result = work(connection)
            is_sound = True
            return result
        except Fault as fault:
            is_sound = isinstance(fault, Collided)
            raise
        except BaseException:
            is_sound = connection.settle()
            raise
        finally:
            if is_sound and connection.is_idle:
                idle.append(connection)
            else:
                connection.close()


def _pop(idle: list[Connection]) -> Connection | None:
    try:
        return idle.pop()
    except IndexError:
        return None
