"""Calls `run` in a fork of its own, which a fault can really kill.

The fork tells its parent, through a pipe, of each connection that it is about to make, each
operation that it is about to touch in a journal, and at last how `run` ended.
"""

import gc
import importlib
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from ...recording._for_testing import Touched, end_attempts, report_touched_operations
from . import in_process
from .case import Case, Ending, How
from .connects import gating_connects
from .in_process import Run
from .listener import Listener
from .text import printable

_TICK_SECONDS = 0.05

# These import parts of themselves at their first use, which every fork would pay for again. The
# parent imports what a fork did. It leaves all else alone, as an application may connect at import.
_LAZY_LIBRARIES = sys.stdlib_module_names | {
    *("aiohttp", "anthropic", "anyio", "boto3", "botocore", "certifi", "h11", "h2", "httpcore"),
    *("httpcore2", "httpx", "httpx2", "idna", "openai", "psycopg", "recovery_evidence"),
    *("requests", "stripe", "urllib3"),
}


class ErrorInFork(Exception):
    """Carries the traceback of an error that `run` raised in a fork."""


class ForkingWorker(ExitStack):
    def __init__(self, run: Run, address: tuple[str, int]) -> None:
        super().__init__()
        self._run = run
        self._address = address

    def call(self, case: Case, service: object, listener: Listener) -> Ending:
        ours, theirs = Pipe()
        with ours:
            with theirs:
                # The listener starts afterwards, so the fork gets none of its sockets or locks.
                if (pid := _fork()) == 0:
                    ours.close()
                    self._work(theirs, service)
            fork = _Fork(pid, ours, case)
            try:
                os.setpgid(pid, pid)
                case.begin_call(listener, fork.kill)
                ours.send("begin")
                ending = fork.wait()
            finally:
                fork.reap()
        if ending.how is How.KILLED and end_attempts(fork.touched):
            return Ending(How.KILLED, f"{ending.text}, and its attempt in the journal was ended")
        return ending

    def _work(self, parent: "Connection", service: object) -> NoReturn:
        lock = threading.RLock()

        def tell(*message: object) -> None:
            with lock:
                parent.send(message)

        def parent_admits() -> bool:
            with lock:
                tell("connect", None)
                return bool(parent.recv())

        try:
            gc.freeze()  # the parent's garbage may have finalizers that close the parent's things
            known_modules = set(sys.modules)
            report_touched_operations(lambda touched: tell("touched", touched))
            parent.recv()
            with gating_connects(self._address, parent_admits):
                ending = _call_in_fork(self._run, service)
            _flush_output()
            tell("imported", [name for name in list(sys.modules) if name not in known_modules])
            tell("ended", ending)
        finally:
            os._exit(0)  # nothing of the parent's test may go on in here


def _call_in_fork(run: Run, service: object) -> Ending:
    try:
        ending = in_process.call(run, service, in_process.new_runner())
    except BaseException as error:
        ending = Ending(How.STOPPED, f"run was ended by {printable(type(error).__name__)}", error)
    if ending.error is None:
        return ending
    lines = traceback.format_exception(ending.error)  # the error itself may not survive a pickle
    return Ending(ending.how, ending.text, ErrorInFork("\n" + "".join(lines)))


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # there is none, or it is closed
            stream.flush()


def _fork() -> int:
    _flush_output()  # or the fork would print it again
    with warnings.catch_warnings():
        # Python warns if any other thread is alive, as the caller's fake may well be.
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
        return os.fork()


class _Fork:
    """The parent's side of one fork, which leads a process group of its own."""

    def __init__(self, pid: int, pipe: "Connection", case: Case) -> None:
        self.touched: list[Touched] = []
        self._pid = pid
        self._pipe = pipe
        self._case = case
        self._was_killed = False
        self._is_reaped = False
        self._exit_code: int | None = None

    def kill(self) -> None:
        if not self._is_reaped:
            self._was_killed = True
            self._kill_group()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._pid, signal.SIGKILL)

    def wait(self) -> Ending:
        while time.monotonic() < self._case.deadline:
            # A process that `run` started may keep the pipe open after the fork has died.
            if not self._pipe.poll(_TICK_SECONDS):
                if self._has_exited(os.WNOHANG) and not self._pipe.poll():
                    return self._death()
                continue
            try:
                if (ending := self._take_message()) is not None:
                    return ending
            except (EOFError, ConnectionError):
                self.reap()
                return self._death()
        return in_process.hung()

    def _take_message(self) -> Ending | None:
        match self._pipe.recv():
            case "connect", _:
                admits = self._case.connection_gate
                with suppress(ConnectionError):  # it has been killed since
                    self._pipe.send(admits is None or admits())
            case "touched", touched:
                self.touched.append(touched)
            case "imported", names:
                _import_lazy_libraries(names)
            case "ended", Ending() as ending:
                return ending
        return None

    def _death(self) -> Ending:
        if self._was_killed:
            return Ending(How.KILLED, "the worker died")
        return Ending(How.STOPPED, f"run exited its process, with the status {self._exit_code}")

    def _has_exited(self, options: int) -> bool:
        if not self._is_reaped:
            try:
                pid, status = os.waitpid(self._pid, options)
            except ChildProcessError:  # the caller ignores SIGCHLD, so no status is kept
                self._is_reaped = True
            else:
                if pid:
                    self._is_reaped, self._exit_code = True, os.waitstatus_to_exitcode(status)
        return self._is_reaped

    def reap(self) -> None:
        """End the fork, and whatever it started."""
        self._kill_group()
        self._has_exited(0)


def _import_lazy_libraries(names: list[str]) -> None:
    for name in names:
        if name.partition(".")[0] in _LAZY_LIBRARIES:
            with suppress(ImportError):  # some entries of `sys.modules` are aliases
                importlib.import_module(name)
