"""The lock under which nested attempts write, one turn at a time.

A mark counts for every attempt around its own. It has to reach all their journals before any of
them ends, or reach none. So attempts that are nested in each other share one lock, and each piece
of work under that lock is called a turn.

A turn can wait long for a journal, so under `async with` it runs in one of the journal's threads.
The exceptions are the calls that cannot be awaited: `begin_effect`, `set_receipt`, and `report`
under a lease. They take the lock where they are called, also on an event loop.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..._util.bounds import MAX_LOCK_WAIT_SECONDS
from ..._util.locking import locked
from .. import _process
from .._storage.recorder import Outbox
from .._threads import Threads, on_event_loop, outlast

_T = TypeVar("_T")

Turn = Callable[[Outbox], _T]


class _Place:
    """The place of an async turn in its queue."""

    def __init__(self, previous: "_Place | None") -> None:
        self.previous = previous  # kept unless this turn has run
        self.over = threading.Event()


class Turns:
    """The lock that the attempts of one nest share, and the queue of async writes before it."""

    def __init__(self) -> None:
        self.threads: Threads | None = None  # those of a durable journal in the nest
        self._pid = _process.pid
        self._lock = threading.RLock()
        self._last_queued: _Place | None = None

    def use_threads(self, threads: Threads | None) -> None:
        """An attempt has joined. If its journal is durable, async turns run in these threads."""
        self.threads = threads or self.threads

    async def take(self, turn: Turn[_T], *, blocking: bool, droppable: bool = False) -> _T:
        """Run a turn. A `droppable` one never runs if its task is cancelled before it begins."""
        if self._pid != _process.pid:
            self._forget_parent()
        if blocking or self.threads is None or not on_event_loop():
            return self._run(turn, self._last_queued)
        return await outlast(self._queue(self.threads, turn), droppable=droppable)

    def start(self, turn: Turn[None], *, blocking: bool) -> None:
        """For a call that cannot await. If it must not block, later turns wait for this one."""
        if self._pid != _process.pid:
            self._forget_parent()
        if blocking or self.threads is None or not on_event_loop():
            self._run(turn, self._last_queued)
        else:
            self._queue(self.threads, turn)

    def _forget_parent(self) -> None:
        """Its lock may have been held at the fork, by a thread that the child does not have."""
        self._lock, self._last_queued, self._pid = threading.RLock(), None, _process.pid

    def _queue(self, threads: Threads, turn: Turn[_T]) -> "Future[_T]":
        place = _Place(self._last_queued)
        future = threads.submit(lambda: self._run(turn, place.previous, place))
        future.add_done_callback(lambda _: place.over.set())  # also if the turn never starts
        self._last_queued = place
        return future

    def _run(self, turn: Turn[_T], previous: _Place | None, place: _Place | None = None) -> _T:
        outbox: Outbox = []
        try:
            # A dropped turn is over before those ahead of it are, so they are waited for too. If
            # the wait runs out, only the order of events suffers: safety rests on the lock alone.
            while previous is not None and previous.over.wait(MAX_LOCK_WAIT_SECONDS):
                previous = previous.previous
            return self._hold(turn, outbox)
        finally:
            if place is not None:
                place.previous = None
                place.over.set()
            for announce in outbox:
                announce()

    @locked
    def _hold(self, turn: Turn[_T], outbox: Outbox) -> _T:
        return turn(outbox)
