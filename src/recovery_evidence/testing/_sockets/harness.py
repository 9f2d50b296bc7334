"""Sets this process up for a check, calls `run`, and undoes it all however the check ends."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from typing_extensions import override

from .call import Call, Running
from .case import CallEnd, Case
from .clock import Clock
from .forked import call_in_forks
from .in_process import InProcessWorker, Run
from .listener import Link, Listener, Port
from .network import Network
from .patches import Patches
from .reach import Reach

_ONE_CHECK_AT_A_TIME = threading.RLock()  # since a check changes the whole process

_DISTRUSTED = (
    "The client did not accept the check's certificate, which only clients that use Python's ssl "
    "module trust. Pass tls=False, and give the client service.url."
)


class Harness(ExitStack):
    def __init__(self, run: Run, reach: Reach, *, crashes: bool) -> None:
        super().__init__()
        self._run = run
        self._reach = reach
        self._crashes = crashes
        self._running = Running()
        self._advice: list[str] = []
        self._listener: Listener | None = None

    @override
    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(_ONE_CHECK_AT_A_TIME)
            self.address = stack.enter_context(Port()).address
            patches, self._tls = stack.enter_context(Patches()), None
            if self._reach.scheme is not None:
                from .tls import serve_and_trust  # `check_tcp` works without trustme

                self._tls = serve_and_trust(self._reach, self.address, patches)
            patches.wrap(threading.Thread, "start", self._running.start_thread)
            Network(self._reach, self.address, self._running, patches)
            self._clock = Clock(self._running, patches)
            self._worker = stack.enter_context(InProcessWorker(self._run, self._running))
            self.push(stack.pop_all())
        return self

    def listener(self, serve: Callable[[Link], None]) -> Listener:
        """A listener for the next call."""
        self._clock.reach_new_modules()
        self._listener = Listener(self.address, serve, self._tls)
        return self._listener

    def call(
        self, case: Case, service: object, listener: Listener, *, workers: int
    ) -> list[CallEnd]:
        """A second worker begins when the case asks for an overlap. It needs `crashes`."""
        call = Call(case, listener, self._advice)
        if self._crashes:
            return call_in_forks(self._run, service, call, self._running, workers)
        return [self._worker.call(call, service)]

    def end_leftover_threads(self) -> bool:
        return bool(self._reach.hosts) and self._running.end_leftover_threads()

    def advice(self) -> str:
        """Sentences on what `run` was kept from doing, or nothing."""
        was_distrusted = self._listener is not None and self._listener.was_distrusted
        return " ".join([_DISTRUSTED] * was_distrusted + self._advice[:3])
