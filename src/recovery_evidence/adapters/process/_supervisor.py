"""A script that parents one child, and stops everything that the child leaves behind.

It is a process of its own because a subreaper adopts every orphan below it: only where it has no
other children does "none left" prove that this child's descendants are gone. It imports nothing
of the package, so that it starts fast.

Over the control socket it speaks JSON lines. It says `ready` and reads a job. Then it says `pid`,
and either `errno` or `status`, `killed` and `reclaimed`. Any further input, or its end, means
"kill the child".
"""

import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

CHILD_FD = 3  # a POSIX shell can redirect only single digits

_PR_SET_CHILD_SUBREAPER = 36
_PARENT_CHECK_SECONDS = 0.2
_SWEEP_SECONDS = 0.002
_ENDED = os.WEXITED | os.WNOHANG | os.WNOWAIT


def _adopt_orphans() -> bool:
    on, unused = ctypes.c_ulong(1), [ctypes.c_ulong(0)] * 3
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, on, *unused) == 0)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(pid))
    return found


def _kill_group(pid: int) -> None:
    # The child is not reaped yet, so neither its pid nor its group's can be someone else's.
    for target in (-pid, pid):
        with suppress(OSError):
            os.kill(target, signal.SIGKILL)


def _sweep(pid: int, adopts: bool, deadline: float) -> tuple[int | None, bool]:
    """Kill and reap every descendant. Gives the child's status, and whether all are proven gone."""
    status = None
    while time.monotonic() < deadline:
        try:
            reaped, raw = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return status, adopts
        if reaped == pid and status is None:
            status = os.waitstatus_to_exitcode(raw)
        elif reaped == 0:
            with suppress(OSError):
                for child in _children() if adopts else ():
                    _kill_group(child)
            time.sleep(_SWEEP_SECONDS)
    return status, False


def _has_ended(pid: int) -> bool:
    """Leaves the child itself unreaped, and reaps the orphans that end before it."""
    while ended := os.waitid(os.P_ALL, 0, _ENDED):
        if ended.si_pid == pid:
            return True
        os.waitpid(ended.si_pid, 0)
    return False


def _await_end_or_order(pid: int, control: socket.socket, signals: int, parent: int) -> bool:
    """True if the child is still running, and has to be killed."""
    while not _has_ended(pid):
        ready = select.select([control.fileno(), signals], [], [], _PARENT_CHECK_SECONDS)[0]
        stop = signals in ready and any(each != signal.SIGCHLD for each in os.read(signals, 512))
        # A fork of the parent may hold the socket open after the parent has died.
        if stop or control.fileno() in ready or os.getppid() != parent:
            return not _has_ended(pid)
    return False


def _watch_signals() -> int:
    """Give a descriptor from which the numbers of arriving signals can be read.

    This also replaces an inherited SIG_IGN for SIGCHLD, under which a killed child reports 0.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


def _spawn(job: dict[str, Any], before_exec: Callable[[], None]) -> "subprocess.Popen[bytes]":
    def raw(text: str) -> bytes:
        return text.encode("latin-1")

    return subprocess.Popen(
        [raw(word) for word in job["argv"]],
        cwd=job["cwd"] and raw(job["cwd"]),
        env={raw(name): raw(value) for name, value in job["env"]},
        pass_fds=[CHILD_FD] if job["has_socket"] else [],
        process_group=0,
        preexec_fn=before_exec,
    )


def _take_descriptors(inherited: list[int]) -> socket.socket:
    """Leaves the child's socket at CHILD_FD, and the control socket on a number fit for select."""
    control, channel = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, CHILD_FD + 1) for fd in inherited)
    for fd in inherited:
        os.close(fd)
    os.dup2(channel, CHILD_FD)
    os.close(channel)
    return socket.socket(fileno=control)


def main() -> None:
    control = _take_descriptors([int(word) for word in sys.argv[1:]])
    signals = _watch_signals()

    def tell(**fields: object) -> None:
        with suppress(OSError):
            control.sendall(json.dumps(fields).encode() + b"\n")

    tell(ready=True)
    with control.makefile("rb") as lines:
        job = json.loads(lines.readline())
    adopts = job["linux"] and _adopt_orphans()
    try:
        # The child sends its own pid before it runs the program. The caller can then kill it
        # even if this process dies right after the fork.
        child = _spawn(job, lambda: tell(pid=os.getpid()))
    except OSError as error:
        tell(errno=error.errno, filename=error.filename and os.fsdecode(error.filename))
        return
    os.close(CHILD_FD)
    killed = _await_end_or_order(child.pid, control, signals, job["parent"])
    _kill_group(child.pid)
    status, reclaimed = _sweep(child.pid, adopts, time.monotonic() + job["cleanup_seconds"])
    tell(status=status, killed=killed, reclaimed=reclaimed)


if __name__ == "__main__":
    main()
    os._exit(0)
