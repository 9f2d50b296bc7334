"""Lets the pauses and timeouts of `run` pass at once, by moving its clock ahead.

The threads of `run` share one clock. Each of their waits has a deadline on it, and is made of short
real waits. Between these, the clock may jump to the soonest deadline, so waits end in their true
order. It jumps for two reasons: `run` pauses after a fault, or it waits on a silent connection. It
never jumps while the check owes an answer, so a slow fake causes no timeout.
"""

import asyncio
import math
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Awaitable, Callable, Container, Iterator
from concurrent import futures
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar

from .call import Running
from .listener import readable
from .patches import Patches, loaded_modules, rebind

_T = TypeVar("_T")

_TICK_SECONDS = 0.002
# One task may pause while another waits, under a timeout, for something that the check cannot see,
# such as a database. So a pause makes a timeout fire only after this much real time.
_PATIENCE_SECONDS = 0.25

# These wait for other threads and processes, or hold leases, so they keep real time.
_REAL_TIME_PACKAGES = ("recovery_evidence", "threading", "queue", "subprocess", "multiprocessing")


class Clock:
    def __init__(self, running: Running, patches: Patches) -> None:
        self._running = running
        self._monotonic = time.monotonic
        self._ahead_seconds = 0.0
        self._deadlines: list[float] = []
        self._pauses: list[float] = []  # when each pause ends
        self._seen_modules: set[str] = set()
        self._copies = [(module, _copy_of(module)) for module in (time, asyncio)]
        self._functions: list[tuple[object, object]] = []

        patches.callback(self._restore_modules)
        self._functions += patches.wrap(time, "time monotonic perf_counter", self._read)
        self._functions += patches.wrap(time, "time_ns monotonic_ns perf_counter_ns", self._read_ns)
        self._functions += patches.wrap(time, "sleep", self._sleep)
        self._functions += patches.wrap(asyncio, "sleep", self._sleep_in_task)
        patches.wrap(threading.Event, "wait", self._wait_for_event)
        patches.wrap(futures.Future, "result", self._wait_for_result)
        patches.wrap(selectors.DefaultSelector, "select", self._select)
        patches.wrap(socket.socket, "recv recv_into", self._receive)
        patches.wrap(ssl.SSLSocket, "read", self._receive)
        self.reach_new_modules()

    def reach_new_modules(self) -> None:
        """Many modules bind `sleep` when they are imported, so each one's globals are searched."""
        for name, module in loaded_modules().items():
            if name not in self._seen_modules:
                self._seen_modules.add(name)
                if name.partition(".")[0] in _REAL_TIME_PACKAGES:
                    rebind([module], self._copies + _reversed(self._functions))
                else:
                    rebind([module], self._functions)

    def _restore_modules(self) -> None:
        rebind(loaded_modules().values(), _reversed(self._copies + self._functions))

    def _now(self) -> float:
        return self._monotonic() + self._ahead_seconds

    def _lead_seconds(self) -> float:
        """How far this thread's clock is ahead. Only the threads of `run` have a lead."""
        return self._ahead_seconds if self._ahead_seconds and self._running.has_this_thread() else 0

    def _read(self, read: Callable[[], float]) -> float:
        return read() + self._lead_seconds()

    def _read_ns(self, read: Callable[[], int]) -> int:
        return read() + int(self._lead_seconds() * 1e9)

    def _wait_for_event(
        self, wait: Callable[..., bool], event: threading.Event, timeout: float | None = None
    ) -> bool:
        """`run` may time a request out by waiting for its thread, before the socket's timeout."""
        if not (timeout and self._running.works_in_this_thread()):
            return wait(event, timeout)
        return self._wait(timeout, lambda seconds: wait(event, seconds), ())

    def _wait_for_result(
        self, result: Callable[..., _T], future: futures.Future[_T], timeout: float | None = None
    ) -> _T:
        if not (timeout and self._running.works_in_this_thread()) or future.done():
            return result(future, timeout)
        futures.wait([future], timeout)  # it waits for an event
        return result(future, 0)

    def _sleep(self, sleep: Callable[[float], None], seconds: float) -> None:
        if not (self._running.works_in_this_thread() and 0 < seconds < math.inf):
            return sleep(seconds)
        with _listed(self._pauses, self._now() + seconds):
            return self._wait(seconds, sleep, ())

    async def _sleep_in_task(
        self, sleep: Callable[..., Awaitable[_T]], delay: float, result: object = None
    ) -> _T:
        if not (self._running.works_in_this_thread() and 0 < delay < math.inf):
            return await sleep(delay, result)
        with _listed(self._pauses, self._now() + delay):
            return await sleep(delay, result)

    def _select(
        self, select: Callable[..., _T], selector: selectors.BaseSelector, timeout: Any = None
    ) -> _T:
        """An event loop with nothing to do waits here, until its next timer is due."""
        if timeout == 0 or not (self._running.works_in_this_thread() and _in_asyncio()):
            return select(selector, timeout)
        return self._wait(timeout, lambda seconds: select(selector, seconds), selector.get_map())

    def _receive(
        self, receive: Callable[..., _T], connection: socket.socket, *args: Any, **options: Any
    ) -> _T:
        timeout, descriptor = connection.gettimeout(), connection.fileno()
        if (
            timeout != 0
            and self._running.is_connected_by(connection)
            and not (isinstance(connection, ssl.SSLSocket) and connection.pending())
            and not self._wait(timeout, lambda s: readable(connection, seconds=s), [descriptor])
        ):
            raise TimeoutError("timed out")
        return receive(connection, *args, **options)

    def _wait(self, seconds: float | None, poll: Callable[[float], _T], on: Container[Any]) -> _T:
        """Poll until that gives something, or the time is up. `on` has the watched descriptors."""
        started_at = self._monotonic()
        deadline = math.inf if seconds is None else self._now() + seconds
        with _listed(self._deadlines, deadline):
            while True:
                left = deadline - self._now()
                if (result := poll(min(max(left, 0), _TICK_SECONDS))) or left <= 0:
                    return result
                self._jump_if_idle(on, self._monotonic() - started_at)

    def _jump_if_idle(self, watched: Container[Any], waited_seconds: float) -> None:
        if (call := self._running.call) is None or (glance := call.glance()).owes_answer:
            return
        soonest, ports = min(self._deadlines), self._running.ports.copy()
        silent = [
            port for fd, port in ports.items() if port in glance.silent_ports and fd in watched
        ]
        pause_end = min(self._pauses, default=math.inf) if glance.has_fired else math.inf
        if soonest == math.inf:
            # A daemon thread may wait on behalf of another, which has the timeout.
            if silent and self._running.works_in_this_thread():
                call.note_no_timeout(silent[0])
        elif (
            silent
            or pause_end <= soonest + _TICK_SECONDS
            or (pause_end < math.inf and waited_seconds > _PATIENCE_SECONDS)
        ):
            self._ahead_seconds = max(self._ahead_seconds, soonest - self._monotonic())


@contextmanager
def _listed(times: list[float], time: float) -> Iterator[None]:
    times.append(time)
    try:
        yield
    finally:
        times.remove(time)


def _in_asyncio() -> bool:
    return asyncio._get_running_loop() is not None


def _copy_of(module: ModuleType) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module))
    return copy


def _reversed(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(new, old) for old, new in pairs]
