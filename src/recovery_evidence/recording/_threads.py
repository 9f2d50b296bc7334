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
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from .._bounds import MAX_LOCK_WAIT_SECONDS
from . import _process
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
    """One journal's own threads. A loop's default ones may all be busy with the caller's work."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool: ThreadPoolExecutor | None = None
        self._pid = _process.pid
        self._failed_at = -math.inf

    def submit(self, call: Callable[[], _T]) -> "Future[_T]":
        """Calls start in the order of submission, each in a copy of its caller's context."""
        if self._pool is None or self._pid != _process.pid:  # threads do not survive a fork
            self._pool = ThreadPoolExecutor(self._count, "recovery-evidence")
            self._pid = _process.pid
        future: Future[_T] = Future()
        first, submitted_at = threading.Lock(), time.monotonic()

        def run_once() -> None:
            if first.acquire(blocking=False):
                try:
                    future.set_result(self._run(call, submitted_at))
                except BaseException as error:
                    future.set_exception(error)

        try:
            self._pool.submit(contextvars.copy_context().run, run_once)
        except RuntimeError:
            # The pool closed with the main thread. Or it could start no thread, and in that case
            # it has queued the call all the same.
            run_once()
        return future

    def _run(self, call: Callable[[], _T], submitted_at: float) -> _T:
        # Without this, each queued call would add its own full wait to those of the calls before.
        if self._failed_at - submitted_at > MAX_LOCK_WAIT_SECONDS:
            raise JournalError(f"the journal was unusable for {MAX_LOCK_WAIT_SECONDS} seconds")
        try:
            return call()
        except JournalError:
            self._failed_at = time.monotonic()
            raise

    def close(self) -> None:
        self._pool = None  # its threads finish what they were given, and then end


async def call(threads: Threads | None, blocking: bool, work: Callable[[], _T]) -> _T:
    """Make a call that may wait for the journal."""
    if blocking or threads is None or not on_event_loop():
        return work()
    return await outlast(threads.submit(work))


async def outlast(future: "Future[_T]") -> _T:
    """Cancelling cannot undo a write. So this waits it out, and only then raises a cancellation."""
    if _in_trio():
        await _outlast_trio(future)
    else:
        await _outlast_asyncio(future)
    return future.result()


async def _outlast_asyncio(future: "Future[Any]") -> None:
    done = asyncio.Event()
    _wake_when_done(future, asyncio.get_running_loop().call_soon_threadsafe, done.set)
    try:
        await done.wait()
    except asyncio.CancelledError:
        anyio = sys.modules.get("anyio")  # its scopes would cancel again at each turn of the loop
        with anyio.CancelScope(shield=True) if anyio else nullcontext():
            while not done.is_set():
                with suppress(asyncio.CancelledError):
                    await done.wait()
        raise


async def _outlast_trio(future: "Future[Any]") -> None:
    trio = sys.modules["trio"]
    done = trio.Event()
    _wake_when_done(future, trio.lowlevel.current_trio_token().run_sync_soon, done.set)
    with trio.CancelScope(shield=True):
        await done.wait()
    await trio.lowlevel.checkpoint_if_cancelled()


def _wake_when_done(
    future: "Future[Any]", on_loop: Callable[[Any], object], wake: Callable[[], None]
) -> None:
    def tell_loop(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            on_loop(wake)

    future.add_done_callback(tell_loop)
