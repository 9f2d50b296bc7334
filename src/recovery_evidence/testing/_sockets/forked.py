"""Calls `run` in a fork of its own, which a fault can really kill.

Through a pipe, the fork asks its parent what a `Call` answers. It also tells of each operation that
it is about to touch in a journal, and at last how `run` ended.
"""

import gc
import importlib
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast

from ...recording._internal import Touched, end_attempts, report_touched_operations
from . import in_process
from .call import Call, Running
from .case import CallEnd, How
from .in_process import Run
from .text import printable

_TICK_SECONDS = 0.01

# These import parts of themselves at their first use, which every fork would pay for again. The
# parent imports what a fork did. It leaves all else alone, as an application may connect at import.
_LAZY_LIBRARIES = sys.stdlib_module_names | {
    *("aiohttp", "anthropic", "anyio", "boto3", "botocore", "certifi", "h11", "h2", "httpcore"),
    *("httpcore2", "httpx", "httpx2", "idna", "openai", "psycopg", "recovery_evidence"),
    *("requests", "stripe", "urllib3"),
}


def call_in_forks(
    run: Run, service: object, call: Call, running: Running, workers: int
) -> list[CallEnd]:
    """How each worker that began has ended. The second begins when the case asks for it."""
    case, forks = call.case, list[_Fork]()
    with ExitStack() as stack:
        # The listener starts afterwards, so the forks get none of its sockets or locks.
        for _ in range(workers):
            forks.append(_Fork(call, partial(_work, run, service, running)))
            stack.callback(forks[-1].reap)
        case.begin_call(call.listener, forks[0].kill)
        begun = [forks.pop(0).begin()]
        while time.monotonic() < case.deadline and (busy := [f for f in begun if not f.end]):
            if forks and case.overlap_begun.is_set():
                begun.append(forks.pop().begin())
            wait([fork.pipe for fork in busy], _TICK_SECONDS)
            for fork in busy:
                fork.attend()
            if len(begun) > 1 and begun[1].end:
                case.overlap_ended.set()
    return [fork.finish() for fork in begun]


class _Parent:
    """The fork's side of the pipe. Any other method is one of the parent's `Call`."""

    def __init__(self, pipe: "Connection") -> None:
        self._pipe = pipe
        self._lock = threading.RLock()

    def tell(self, subject: str, value: object) -> None:
        with self._lock:
            self._pipe.send((subject, value))

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def ask(*arguments: object) -> Any:
            with self._lock:
                self.tell(method, arguments)
                return self._pipe.recv()

        return ask


def _work(run: Run, service: object, running: Running, pipe: "Connection") -> None:
    gc.freeze()  # the parent's garbage may have finalizers that close the parent's things
    parent, known_modules = _Parent(pipe), set(sys.modules)
    report_touched_operations(partial(parent.tell, "touched"))
    threading.Thread(target=_die_with, args=[pipe.recv()], daemon=True).start()
    try:
        with running.during(cast(Call, parent)):
            end = in_process.call_run(run, service, in_process.new_runner())
    except BaseException as error:
        end = CallEnd(How.STOPPED, f"run was ended by {printable(type(error).__name__)}", error)
    _flush_output()
    parent.tell("imported", [name for name in list(sys.modules) if name not in known_modules])
    parent.tell("ended", in_process.with_error_as_text(end))


def _die_with(parent_pid: int) -> None:
    """A signal to the parent's process group misses the fork, which leads a group of its own."""
    while os.getppid() == parent_pid:
        time.sleep(10 * _TICK_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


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

    def __init__(self, call: Call, work: Callable[["Connection"], None]) -> None:
        self.end: CallEnd | None = None
        self._call = call
        self._touched: list[Touched] = []
        self._was_killed = False
        self._is_reaped = False
        self._exit_code: int | None = None
        self.pipe, theirs = Pipe()
        with theirs:
            self._pid = _fork()
            if self._pid == 0:
                try:
                    self.pipe.close()
                    work(theirs)
                finally:
                    os._exit(0)  # nothing of the parent's test may go on in here
        os.setpgid(self._pid, self._pid)

    def begin(self) -> "_Fork":
        self.pipe.send(os.getpid())
        return self

    def kill(self) -> None:
        if not self._is_reaped:
            self._was_killed = True
            self._kill_group()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._pid, signal.SIGKILL)

    def attend(self) -> None:
        try:
            if self.pipe.poll():
                self._take_message()
            # A process that `run` started may keep the pipe open after the fork has died.
            elif self._has_exited(os.WNOHANG) and not self.pipe.poll():
                self.end = self._death()
        except (EOFError, ConnectionError):
            self.reap()
            self.end = self._death()

    def _take_message(self) -> None:
        match self.pipe.recv():
            case "touched", touched:
                self._touched.append(touched)
            case "imported", names:
                _import_lazy_libraries(names)
            case "ended", end:
                self.end = end
            case method, arguments:
                answer = getattr(self._call, method)(*arguments)
                with suppress(ConnectionError):  # it has been killed since
                    self.pipe.send(answer)

    def _death(self) -> CallEnd:
        if self._was_killed:
            return CallEnd(How.KILLED, "the worker died")
        return CallEnd(How.STOPPED, f"run exited its process, with the status {self._exit_code}")

    def finish(self) -> CallEnd:
        """Call it once the fork is reaped."""
        end = self.end or in_process.hung()
        if end.how is How.KILLED and end_attempts(self._touched):
            return CallEnd(How.KILLED, f"{end.text}, and its attempt in the journal was ended")
        return end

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
        self.pipe.close()


def _import_lazy_libraries(names: list[str]) -> None:
    for name in names:
        if name.partition(".")[0] in _LAZY_LIBRARIES:
            with suppress(ImportError):  # some entries of `sys.modules` are aliases
                importlib.import_module(name)
