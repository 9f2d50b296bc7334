"""How async code waits for a durable journal without stopping its event loop.

Each protocol of recording is written once, as a coroutine that takes `blocking`. Blocking, it makes
its calls itself and never suspends, so `run_blocking` can run it without a loop.
"""

import asyncio
import contextvars
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from .._util.bounds import MAX_LOCK_WAIT_SECONDS
from . import _process
from ._context import call_outside_attempts
from ._errors import JournalError

_T = TypeVar("_T")


def run_blocking(protocol: Coroutine[Any, Any, _T]) -> _T:
    try:
        protocol.send(None)
    except StopIteration as end:
        result: _T = end.value
        return result
    raise AssertionError("a blocking protocol was suspended")


def on_event_loop() -> bool:
    return _in_asyncio() or _in_trio()


def _in_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def _in_trio() -> bool:
    try:
        return "trio" in sys.modules and bool(sys.modules["trio"].lowlevel.current_task())
    except RuntimeError:
        return False


class Threads:
    """One journal's own threads. A loop's default ones may all be busy with the caller's work.

    Calls wait in two queues. The steps of attempts that have begun are urgent, and go before new
    claims. In a single queue, each mark would wait for a whole backlog while its lease ran out.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool: ThreadPoolExecutor | None = None
        self._pid = _process.pid
        self._urgent: deque[Callable[[], None]] = deque()
        self._ordinary: deque[Callable[[], None]] = deque()
        self._answered_at = -math.inf  # when a call last ended without a `JournalError`
        self._stalled_at = -math.inf  # when a call last failed on a journal that served nobody

    def submit(self, call: Callable[[], _T], *, urgent: bool = True) -> "Future[_T]":
        """Queue a call, to run in a copy of its caller's context.

        The calls of each queue start in order. Cancelling the future drops one that has not begun.
        """
        if self._pid != _process.pid:  # a fork has no threads, and the queued calls are not its own
            self._pool, self._urgent, self._ordinary = None, deque(), deque()
            self._pid = _process.pid
        pool = self._pool = self._pool or ThreadPoolExecutor(self._count, "recovery-evidence")
        future: Future[_T] = Future()
        first, submitted_at = threading.Lock(), time.monotonic()
        context = contextvars.copy_context()

        def run_once() -> None:
            if first.acquire(blocking=False) and future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(self._run, call, submitted_at))
                except BaseException as error:
                    future.set_exception(error)

        queue = self._urgent if urgent else self._ordinary
        queue.append(run_once)
        try:
            call_outside_attempts(pool.submit, self._work_off_queues)
        except RuntimeError:
            # The pool closed with the main thread, or it could start no new thread. One of its
            # older threads may find the call all the same.
            with suppress(ValueError):
                queue.remove(run_once)
            run_once()
        return future

    def _work_off_queues(self) -> None:
        while run := _pop(self._urgent) or _pop(self._ordinary):
            run()

    def _run(self, call: Callable[[], _T], submitted_at: float) -> _T:
        # When the journal is stuck, each queued call would add its own full wait to those of the
        # calls before it. So the calls that have waited through a stall give up together.
        if self._stalled_at > max(self._answered_at, submitted_at + MAX_LOCK_WAIT_SECONDS):
            raise JournalError(f"the journal was unusable for {MAX_LOCK_WAIT_SECONDS} seconds")
        has_failed = False
        try:
            return call()
        except JournalError:
            has_failed = True
            raise
        finally:
            now = time.monotonic()
            if not has_failed:
                self._answered_at = now
            # A damaged or a locked row is no stall, since other calls still get their answers.
            elif now - self._answered_at > MAX_LOCK_WAIT_SECONDS / 2:
                self._stalled_at = now

    def close(self) -> None:
        self._pool = None  # its threads finish what they were given, and then end


def _pop(queue: deque[_T]) -> _T | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


async def call(
    threads: Threads | None, blocking: bool, work: Callable[[], _T], *, urgent: bool = False
) -> _T:
    """Make a call that may wait for the journal. A cancellation drops it, unless it has begun."""
    if blocking or threads is None or not on_event_loop():
        return work()
    return await outlast(threads.submit(work, urgent=urgent), droppable=True)


async def outlast(future: "Future[_T]", *, droppable: bool = False) -> _T:
    """Wait for a queued call, even if the task is cancelled, and only then raise the cancellation.

    Cancelling cannot undo a write, and the caller has to know whether it was made. But if a
    `droppable` call has not begun, it never will, and the cancellation is raised at once.
    """
    if _in_trio():
        await _outlast_trio(future, droppable)
    else:
        await _outlast_asyncio(future, droppable)
    return future.result()


async def _outlast_asyncio(future: "Future[Any]", droppable: bool) -> None:
    done = asyncio.Event()
    _wake_when_done(future, asyncio.get_running_loop().call_soon_threadsafe, done.set)
    try:
        await done.wait()
    except asyncio.CancelledError:
        if droppable and future.cancel():
            raise
        anyio = sys.modules.get("anyio")  # its scopes would cancel again at each turn of the loop
        with anyio.CancelScope(shield=True) if anyio else nullcontext():
            while not done.is_set():
                with suppress(asyncio.CancelledError):
                    await done.wait()
        raise


async def _outlast_trio(future: "Future[Any]", droppable: bool) -> None:
    trio = sys.modules["trio"]
    done = trio.Event()
    _wake_when_done(future, trio.lowlevel.current_trio_token().run_sync_soon, done.set)
    try:
        await done.wait()
    except trio.Cancelled:
        if not (droppable and future.cancel()):
            with trio.CancelScope(shield=True):
                await done.wait()
        raise
    await trio.lowlevel.checkpoint_if_cancelled()


def _wake_when_done(
    future: "Future[Any]", on_loop: Callable[[Any], object], wake: Callable[[], None]
) -> None:
    def tell_loop(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            on_loop(wake)

    future.add_done_callback(tell_loop)
