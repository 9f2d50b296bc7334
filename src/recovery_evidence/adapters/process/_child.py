"""One supervised child, seen from the caller's process: its descriptors, output and end."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

import attrs

from ..._util.bounds import MAX_CLEANUP_SECONDS, MAX_OUTPUT_BYTES, MAX_SUPERVISOR_START_SECONDS
from ._protocol import FD_VARIABLE, INODE_VARIABLE, REPLY

_SUPERVISOR = files(__package__) / "_supervisor.py"
_IS_LINUX = sys.platform == "linux"
_CHILD_FD = 3  # where the supervisor puts the socket
_GRACE_SECONDS = 1.0
_READ_BYTES = 64 * 1024
_LONGEST_WAIT_SECONDS = 3600.0  # a selector refuses a timeout of many days
# This many reads empty a full pipe. The limit keeps a surviving writer from holding us forever.
_DRAIN_READS = 64


@attrs.frozen
class Launch:
    """What the supervisor is asked to start."""

    argv: list[bytes]
    cwd: bytes | None
    env: dict[bytes, bytes]
    child_marks: bool
    has_socket: bool = True

    def as_line(self, socket_inode: int) -> bytes:
        def text(raw: bytes) -> str:
            return raw.decode("latin-1")  # carries any byte through JSON

        env = {text(name): text(value) for name, value in self.env.items()}
        for name, value in ((FD_VARIABLE, _CHILD_FD), (INODE_VARIABLE, socket_inode)):
            env.pop(name, None)  # we may have inherited it from an observer of our own
            if self.has_socket:
                env[name] = str(value)
        launch = {
            "argv": [text(word) for word in self.argv],
            "cwd": self.cwd and text(self.cwd),
            "env": list(env.items()),
            "has_socket": self.has_socket,
            "parent": os.getpid(),
            "linux": _IS_LINUX,
            "cleanup_seconds": MAX_CLEANUP_SECONDS,
        }
        return json.dumps(launch).encode() + b"\n"


def _socket_pair() -> Iterator[socket.socket]:
    """Two connected sockets, with descriptors above 2.

    A daemon may have closed its standard streams, and new sockets would then get their numbers.
    In the supervisor, its own standard streams would overwrite them.
    """
    import fcntl  # Windows lacks it, and this module must still import there

    for end in socket.socketpair():
        with end:
            moved = socket.socket(fileno=fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))
        moved.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        yield moved


def _supervisor_script(stack: ExitStack) -> Path:
    """The script's path, which is a temporary file if we were imported from a zip."""
    manager = as_file(_SUPERVISOR)
    path = manager.__enter__()
    # contextlib assigns to the `__traceback__` of an exception that passes through it, which
    # fails for a frozen dataclass. So the manager is always exited as if nothing was raised.
    stack.callback(manager.__exit__, None, None, None)
    return path


class Child:
    """Starts the supervisor, and reads the child's output and lines until the child has ended.

    `supervisor_said` gathers the fields that the supervisor has sent, which `_supervisor.py` lists.
    If it has no `status`, nobody saw the child end.
    """

    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self.stdout = bytearray()
        self.stderr = bytearray()
        self.truncated = False
        self.timed_out = False
        self.may_have_started = False
        self.supervisor_said: dict[str, Any] = {}
        self._on_data = on_data
        self._partial_line = b""
        self._observing = True
        self.stopping = False

    def run(self, launch: Launch, timeout_seconds: float) -> None:
        """Returns, or raises, only once the child and its descendants were stopped or given up."""
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._control, their_control = map(stack.enter_context, _socket_pair())
            self._channel, their_channel = map(stack.enter_context, _socket_pair())
            self._channel.setblocking(False)
            theirs = (their_control.fileno(), their_channel.fileno())
            launch_line = launch.as_line(os.fstat(their_channel.fileno()).st_ino)
            script = _supervisor_script(stack)
            supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", script, *map(str, theirs)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=theirs,
                start_new_session=True,  # so Ctrl-C reaches only us, and we ask for the cleanup
            )
            stack.enter_context(supervisor)
            stack.callback(self._kill_what_is_left, supervisor)
            their_control.close()
            their_channel.close()
            assert supervisor.stdout is not None
            assert supervisor.stderr is not None
            for source, sink in (
                (supervisor.stdout, lambda data: self._keep(self.stdout, data)),
                (supervisor.stderr, lambda data: self._keep(self.stderr, data)),
                (self._channel, self._on_data),
                (self._control, self._on_supervisor_data),
            ):
                self._selector.register(source, selectors.EVENT_READ, sink)
            self._await_supervisor()
            try:
                self._start(launch_line)
                self._read_for(timeout_seconds, lambda: self.stopping)
                self.timed_out = self._observing and not self.stopping
            finally:
                self.stop()
                self._read_for(2 * MAX_CLEANUP_SECONDS)  # the supervisor's limit, with slack
                self._drain()

    def reply(self) -> bool:
        """False if the child has left so many replies unread that no more fit."""
        try:
            self._channel.send(REPLY)
        except BlockingIOError:
            return False
        except OSError:
            pass  # it has gone, and the supervisor will say how
        return True

    def stop(self) -> None:
        self.stopping = True
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def _await_supervisor(self) -> None:
        """Wait for `ready`. The supervisor has no command yet, so a failure here ran nothing."""
        self._read_for(MAX_SUPERVISOR_START_SECONDS, lambda: "ready" in self.supervisor_said)
        if "ready" not in self.supervisor_said:
            self._drain()
            complaint = self.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildProcessError(
                f"{sys.executable!r} did not start the child's supervisor, so nothing ran: "
                f"{complaint or 'it gave no answer'!r}"
            )

    def _start(self, launch_line: bytes) -> None:
        self.may_have_started = True
        self._control.settimeout(MAX_CLEANUP_SECONDS)
        with suppress(OSError):  # the supervisor died at once, which the next read will show
            self._control.sendall(launch_line)

    def _read_for(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self._observing and not until() and (left := deadline - time.monotonic()) > 0:
            self._read_ready(min(left, _LONGEST_WAIT_SECONDS))

    def _drain(self) -> None:
        for _ in range(_DRAIN_READS):
            if not self._read_ready(0):
                break

    def _read_ready(self, seconds: float) -> bool:
        ready = self._selector.select(seconds)
        for key, _ in ready:
            try:
                data = os.read(key.fd, _READ_BYTES)
            except ConnectionResetError:
                data = b""
            if data:
                key.data(data)
            else:
                self._selector.unregister(key.fileobj)
                self._observing &= key.fileobj is not self._control
        return bool(ready)

    def _keep(self, output: bytearray, data: bytes) -> None:
        room = MAX_OUTPUT_BYTES - len(output)
        output += data[:room]
        self.truncated |= len(data) > room

    def _on_supervisor_data(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            self.supervisor_said |= json.loads(line)
        if "status" in self.supervisor_said or "errno" in self.supervisor_said:
            self._observing = False

    def _kill_what_is_left(self, supervisor: "subprocess.Popen[bytes]") -> None:
        if "pid" in self.supervisor_said and self.supervisor_said.keys().isdisjoint(
            {"status", "errno"}
        ):
            # The supervisor failed. Killing the group may miss descendants, so it proves no fact.
            with suppress(OSError):
                os.killpg(self.supervisor_said["pid"], signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # it may still be cleaning up
            supervisor.wait(_GRACE_SECONDS)
        supervisor.kill()
