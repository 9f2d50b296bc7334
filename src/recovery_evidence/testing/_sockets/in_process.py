"""Calls `run` in the caller's own thread, where its fixtures and connections work."""

import asyncio
import ctypes
import inspect
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..._util import bounds
from .call import Call, Running
from .case import CallEnd, How
from .text import printable

_TICK_SECONDS = 0.05

Run = Callable[[Any], object]


class RunTookTooLong(BaseException):
    """Raised inside a `run` that has to stop."""


class ErrorOfRun(Exception):
    """Carries the traceback of an error that `run` raised."""


def with_error_as_text(ending: CallEnd) -> CallEnd:
    """The error itself may not survive a pickle, and its frames may keep sockets open."""
    if ending.error is None:
        return ending
    lines = traceback.format_exception(ending.error)
    return CallEnd(ending.how, ending.text, ErrorOfRun("\n" + "".join(lines)))


def hung(error: BaseException | None = None) -> CallEnd:
    return CallEnd(How.STOPPED, f"run did not end within {bounds.MAX_RUN_SECONDS:g} seconds", error)


def new_runner() -> asyncio.Runner:
    """Its loop is made at the first use. With a factory, it leaves the thread's own loop alone."""
    return asyncio.Runner(loop_factory=asyncio.new_event_loop)


def call_run(run: Run, service: object, runner: asyncio.Runner) -> CallEnd:
    """Ctrl-C and the signals of a test runner, which are no `Exception`, pass through."""
    try:
        result = run(service)
        if inspect.isawaitable(result):
            runner.run(_wait_for(result))
    except SystemExit as error:
        return CallEnd(How.STOPPED, "run exited instead of returning or raising", error)
    except (Exception, asyncio.CancelledError) as error:
        return CallEnd(How.RAISED, f"run raised {printable(type(error).__name__)}", error)
    return CallEnd(How.RETURNED, "run returned")


async def _wait_for(result: Awaitable[object]) -> None:
    """When one step of a `gather` fails, the others go on. They still belong to this call.

    Nothing is awaited after a return, since that claims that the work is already done.
    """
    earlier_tasks = asyncio.all_tasks()
    try:
        await result
    except (Exception, asyncio.CancelledError):
        with suppress(TimeoutError):
            async with asyncio.timeout(bounds.MAX_LEFTOVER_SECONDS):
                while leftovers := asyncio.all_tasks() - earlier_tasks:
                    await asyncio.wait(leftovers)
        raise


class InProcessWorker(ExitStack):
    def __init__(self, run: Run, running: Running) -> None:
        super().__init__()
        self._run = run
        self._running = running
        self._runner = new_runner()
        self.callback(self._close_loop)

    def _close_loop(self) -> None:
        """A task that `run` left behind may ignore its cancellation, so this is bounded too."""
        deadline = time.monotonic() + bounds.MAX_RUN_SECONDS
        with suppress(RunTookTooLong), _watchdog(lambda: deadline):
            self._runner.close()

    def call(self, call: Call, service: object) -> CallEnd:
        case = call.case
        case.begin_call(call.listener, kill_worker=lambda: None)
        try:
            with _watchdog(lambda: case.deadline), self._running.during(call):
                ending = call_run(self._run, service, self._runner)
        except* RunTookTooLong as group:  # a task group wraps it
            ending = hung(group.exceptions[0])
        if time.monotonic() > case.deadline:  # `run` may have swallowed the interruption
            return hung(ending.error)
        is_expected = case.has_fired and ending.how is How.RAISED
        return with_error_as_text(ending) if is_expected else ending


@contextmanager
def _watchdog(deadline: Callable[[], float]) -> Iterator[None]:
    """Past the deadline, interrupt this thread again and again until the block is left."""
    is_over = threading.Event()

    def is_due() -> bool:
        return not is_over.is_set() and time.monotonic() > deadline()

    def watch(interrupt: Callable[[], object]) -> None:
        while not is_over.wait(_TICK_SECONDS):
            if is_due():
                interrupt()

    with _interrupter(is_due) as interrupt:
        thread = threading.Thread(target=watch, args=[interrupt], daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


@contextmanager
def _interrupter(is_due: Callable[[], bool]) -> Iterator[Callable[[], object]]:
    """Gives a function with which another thread raises `RunTookTooLong` in this one."""
    ident = threading.get_ident()
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGURG"):
        # Unlike a signal, this cannot end a blocking call. It lands when that call returns.
        arguments = ctypes.c_ulong(ident), ctypes.py_object(RunTookTooLong)
        yield lambda: ctypes.pythonapi.PyThreadState_SetAsyncExc(*arguments)
        return

    def on_signal(*_: object) -> None:
        if is_due():
            raise RunTookTooLong

    # Test runners need SIGALRM for their own time limits, and hardly anything uses SIGURG.
    previous = signal.signal(signal.SIGURG, on_signal)
    try:
        yield lambda: signal.pthread_kill(ident, signal.SIGURG)
    finally:
        signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
