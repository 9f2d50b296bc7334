"""What the process of `run` asks of the check during a call. From a fork, it goes over a pipe."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import attrs

from ..._util import bounds
from .case import Case
from .listener import Listener


@attrs.frozen
class Glance:
    """The check's server at one moment."""

    has_fired: bool
    owes_answer: bool
    silent_ports: list[int]  # the client's port of each connection that is left in silence


class Call:
    def __init__(self, case: Case, listener: Listener, advice: list[str]) -> None:
        self.case = case
        self.listener = listener
        self._advice = advice

    def admits(self) -> bool:
        gate = self.case.connection_gate
        return gate is None or gate()

    def glance(self) -> Glance:
        listener = self.listener
        return Glance(self.case.has_fired, listener.owes_answer(), list(listener.silent_links()))

    def note_no_timeout(self, port: int) -> None:
        if link := self.listener.silent_links().get(port):
            link.has_no_timeout = True

    def note_refusal(self, advice: str, is_work: bool) -> None:
        """Keep why a way out was refused. One that only a fault leads to may hide a duplicate."""
        if advice in self._advice:
            return
        if not self.case.has_fired:
            self._advice.append(advice)
        elif is_work:
            self.halt(f"after the fault, run took a way that the check cannot follow. {advice}")

    def halt(self, reason: str) -> None:
        self.case.halt(reason)


class Running:
    """The call under way in this process, and the threads and connections that belong to `run`."""

    def __init__(self) -> None:
        self.ports: dict[int, int] = {}  # of its connections to the check, by their descriptors
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._workers: WeakSet[threading.Thread] = WeakSet()  # those that do no mere chores
        self._caller: threading.Thread | None = None
        self._call: Call | None = None
        self._pid = 0

    @contextmanager
    def during(self, call: Call) -> Iterator[None]:
        self._call, self._pid, self._caller = call, os.getpid(), threading.current_thread()
        try:
            yield
        finally:
            self._call = self._caller = None
            self.ports.clear()

    @property
    def call(self) -> Call | None:
        """A process that `run` has forked cannot reach the check's side of the call."""
        return self._call if os.getpid() == self._pid else None

    def is_connected_by(self, connection: socket.socket) -> bool:
        """A descriptor alone would not tell, since it is used again once it is closed."""
        port = self.ports.get(connection.fileno())
        return port is not None and connection.getsockname()[1:] == (port,)

    def has_this_thread(self) -> bool:
        thread = threading.current_thread()
        return thread is self._caller or thread in self._threads

    def works_in_this_thread(self) -> bool:
        """A daemon thread of `run` does chores, such as a heartbeat, whose pauses never end."""
        thread = threading.current_thread()
        return thread is self._caller or thread in self._workers

    def start_thread(self, start: Callable[..., Any], thread: threading.Thread) -> None:
        if self.has_this_thread():
            self._threads.add(thread)
            # FastAPI's test client runs the application in daemon threads of anyio.
            if not thread.daemon or _package_of(thread) == "anyio":
                self._workers.add(thread)
        start(thread)

    def end_leftover_threads(self) -> bool:
        """Whether there were any. After the check, their requests would go to the real hosts."""
        own = [each for each in self._workers if _package_of(each) not in ("anyio", "concurrent")]
        leftovers = [each for each in own if each.is_alive()]
        timers = [each for each in leftovers if isinstance(each, threading.Timer)]
        was_pending = any(not each.finished.is_set() for each in timers)
        for timer in timers:
            timer.cancel()
        deadline = time.monotonic() + bounds.MAX_LEFTOVER_SECONDS
        for thread in leftovers:
            thread.join(deadline - time.monotonic())
        return was_pending or any(each.is_alive() for each in leftovers)


def _package_of(thread: threading.Thread) -> str:
    work = getattr(thread, "_target", None) or thread
    return str(getattr(work, "__module__", "")).partition(".")[0]
