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


class Nest:
    """One attempt's place in its nest."""

    def __init__(self, name: str, outer: "Owner | None", threads: Threads | None) -> None:
        self.outers = () if outer is None else outer.nest.chain(outer)
        if len(self.outers) >= MAX_NESTING:
            raise AttemptRefusedError(f"attempts nest at most {MAX_NESTING} deep", name)
        self.turns: Turns = self.outers[-1].nest.turns if self.outers else Turns()
        self.turns.threads = threads or self.turns.threads

    def chain(self, innermost: "Owner") -> "list[Owner]":
        """The attempts that a mark of this one counts for, outermost first.

        A completed one never runs again, so work that outlives it owes it nothing.
        """
        return [each for each in (*self.outers, innermost) if not each.has_completed]


class Turns:
    """The lock that the attempts of one nest share, and the queue of async writes before it."""

    def __init__(self) -> None:
        self.threads: Threads | None = None  # those of a durable journal in the nest
        self._pid = _process.pid
        self._lock = threading.RLock()
        self._last_queued: threading.Event | None = None  # set once that turn is over

    async def take(self, turn: Turn[_T], blocking: bool) -> _T:
        if self._pid != _process.pid:
            self._forget_parent()
        if blocking or self.threads is None or not on_event_loop():
            return self._run(turn, self._last_queued)
        return await outlast(self._queue(self.threads, turn))

    def start(self, turn: Turn[None], blocking: bool) -> None:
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
        previous, over = self._last_queued, threading.Event()
        future = threads.submit(lambda: self._run(turn, previous, over))
        future.add_done_callback(lambda _: over.set())  # the threads may give up before it starts
        self._last_queued = over
        return future

    def _run(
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
