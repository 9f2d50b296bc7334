"""The attempts around an attempt, and the one lock under which all of them write.

A mark counts for every attempt around its own, and must land before any of them ends or not at
all. So the writes of a nest take turns. A turn can wait long for a journal, and under `async with`
it runs in a thread. Nothing on an event loop ever takes the lock while a durable journal is in it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from ..._bounds import MAX_LOCK_WAIT_SECONDS, MAX_NESTING
from ..._locking import locked
from .. import _process
from .._errors import AttemptRefusedError
from .._recorder import Outbox
from .._threads import Threads, on_event_loop, outlast

if TYPE_CHECKING:
    from .owner import Owner

_T = TypeVar("_T")

Turn = Callable[[Outbox], _T]


class _Turns:
    """What the attempts of one nest share, in one process."""

    def __init__(self) -> None:
        self.pid = _process.pid
        self.threads: Threads | None = None  # those of a durable journal in the nest
        self.last_queued: threading.Event | None = None  # set once that turn is over
        self._lock = threading.RLock()

    def run(
        self, turn: Turn[_T], previous: threading.Event | None, over: threading.Event | None = None
    ) -> _T:
        outbox: Outbox = []
        try:
            if previous is not None:
                previous.wait(MAX_LOCK_WAIT_SECONDS)  # safety rests on the lock alone
            return self._hold(turn, outbox)
        finally:
            if over is not None:
                over.set()
            for announce in outbox:
                announce()

    @locked
    def _hold(self, turn: Turn[_T], outbox: Outbox) -> _T:
        return turn(outbox)


class Nest:
    """One attempt's place in its nest."""

    def __init__(self, name: str, outer: "Owner | None", threads: Threads | None) -> None:
        self._outers = () if outer is None else outer.nest.chain(outer)
        if len(self._outers) >= MAX_NESTING:
            raise AttemptRefusedError(f"attempts nest at most {MAX_NESTING} deep", name)
        self._turns: _Turns = self._outers[-1].nest._own_turns() if self._outers else _Turns()
        self._turns.threads = threads or self._turns.threads

    def chain(self, innermost: "Owner") -> "tuple[Owner, ...]":
        """The attempts that a mark of this one counts for, outermost first.

        A completed one never runs again, so work that outlives it owes it nothing.
        """
        return tuple([each for each in (*self._outers, innermost) if not each.has_completed])

    @property
    def outers(self) -> "tuple[Owner, ...]":
        return self._outers

    async def take_turn(self, turn: Turn[_T], blocking: bool) -> _T:
        turns = self._own_turns()
        if blocking or turns.threads is None or not on_event_loop():
            return turns.run(turn, turns.last_queued)
        return await outlast(_queue(turns, turns.threads, turn))

    def start_turn(self, turn: Turn[None], blocking: bool) -> None:
        """For a call that cannot await. If it must not block, later turns wait for this one."""
        turns = self._own_turns()
        if blocking or turns.threads is None or not on_event_loop():
            turns.run(turn, turns.last_queued)
        else:
            _queue(turns, turns.threads, turn)

    def _own_turns(self) -> _Turns:
        if self._turns.pid != _process.pid:  # the parent's lock may have been held at the fork
            threads, self._turns = self._turns.threads, _Turns()
            self._turns.threads = threads
        return self._turns


def _queue(turns: _Turns, threads: Threads, turn: Turn[_T]) -> "Future[_T]":
    previous, over = turns.last_queued, threading.Event()
    future = threads.submit(lambda: turns.run(turn, previous, over))
    future.add_done_callback(lambda _: over.set())  # the threads may give up before it starts
    turns.last_queued = over
    return future
