"""A script that parents one child, and stops everything that the child leaves behind.

On Linux it adopts the child's orphans. It has no other children, so once it has none left, all the
descendants are gone. The caller's own process could not prove that. The script imports nothing of
the package, so that it starts fast.

Over the control socket it speaks JSON lines. It says `ready` and reads what to start. Then it says
`pid`, and either `errno` or `status`, `killed`, `left_running` and `reclaimed`. Any further input,
or its end, means "kill the child".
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
MAX_LINGER_SECONDS = 0.25  # for the descendants of a child that exited 0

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
    # An id is not reused while its process is unreaped or its group has members.
    for target in (-pid, pid):
        with suppress(OSError):
            os.kill(target, signal.SIGKILL)


def _has_descendants(pid: int, *, adopts: bool) -> bool:
    """The child itself has been reaped. Where orphans are not adopted, only its group is seen."""
    try:
        if adopts:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        else:
            os.killpg(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _end_all(child: "subprocess.Popen[bytes]", seconds: float, *, adopts: bool) -> dict[str, Any]:
    """Kill and reap the child and its descendants, and give the fields that say how that went."""
    ended = os.waitid(os.P_PID, child.pid, _ENDED)
    if ended is None or ended.si_status != 0:
        _kill_group(child.pid)
    with suppress(subprocess.TimeoutExpired):
        child.wait(seconds / 2)
    # After a success, a helper such as `tee` may need a moment to end by itself.
    kill_at = time.monotonic() + (MAX_LINGER_SECONDS if child.returncode == 0 else 0)
    deadline, left_running = kill_at + seconds, ended is None
    while (remain := _has_descendants(child.pid, adopts=adopts)) and time.monotonic() < deadline:
        if time.monotonic() >= kill_at:
            left_running = True
            if not adopts:
                _kill_group(child.pid)
                break
            with suppress(OSError):
                for orphan in _children():
                    _kill_group(orphan)
        time.sleep(_SWEEP_SECONDS)
    reclaimed = adopts and not remain
    return {"status": child.returncode, "left_running": left_running, "reclaimed": reclaimed}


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


def _spawn(launch: dict[str, Any], before_exec: Callable[[], None]) -> "subprocess.Popen[bytes]":
    def raw(text: str) -> bytes:
        return text.encode("latin-1")

    return subprocess.Popen(
        [raw(word) for word in launch["argv"]],
        cwd=launch["cwd"] and raw(launch["cwd"]),
        env={raw(name): raw(value) for name, value in launch["env"]},
        pass_fds=[CHILD_FD] if launch["has_socket"] else [],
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
        launch = json.loads(lines.readline())
    adopts = launch["linux"] and _adopt_orphans()
    try:
        # The child sends its own pid before it runs the program. The caller can then kill it
        # even if this process dies right after the fork.
        child = _spawn(launch, lambda: tell(pid=os.getpid()))
    except OSError as error:
        tell(errno=error.errno, filename=error.filename and os.fsdecode(error.filename))
        return
    os.close(CHILD_FD)
    killed = _await_end_or_order(child.pid, control, signals, launch["parent"])
    tell(killed=killed, **_end_all(child, launch["cleanup_seconds"], adopts=adopts))


if __name__ == "__main__":
    main()
    os._exit(0)
