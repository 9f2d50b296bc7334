"""A loopback port that keeps its number for a whole check, and listens only while `run` runs."""

import ipaddress
import selectors
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ... import _bounds

HOST = "127.0.0.1"
_CHUNK_BYTES = 65536


def check_loopback(field: str, host: str) -> None:
    """No name but localhost is looked up, since the answer could change after this check."""
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback:
        raise ValueError(
            f"{field}: expected localhost or a loopback address such as 127.0.0.1, "
            "since the check repeats effects on purpose"
        )


def readable(*sockets: socket.socket, seconds: float | None = None) -> list[socket.socket]:
    """Wait until some of the sockets can be read, and give those."""
    with selectors.DefaultSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ, each)
        return [key.data for key, _ in selector.select(seconds)]


def receive(connection: socket.socket) -> bytes:
    """The next bytes, or none if the peer has closed or reset the connection."""
    try:
        return connection.recv(_CHUNK_BYTES)
    except OSError:
        return b""


class Flag:
    """An event that a thread can wait for together with its sockets."""

    def __init__(self) -> None:
        self.socket, self._other_end = socket.socketpair()

    def set(self) -> None:
        self._other_end.send(b"!")

    def close(self) -> None:
        self.socket.close()
        self._other_end.close()


class Link:
    """One connection from the code under test. `number` counts them within a call of `run`."""

    def __init__(self, connection: socket.socket, number: int, call_over: Flag) -> None:
        self.socket = connection
        self.number = number
        self.call_over = call_over.socket

    def receive(self) -> bytes:
        """The client's next bytes. After `run` has ended, only what it had sent by then."""
        is_ready = self.socket in readable(self.socket, self.call_over)
        return receive(self.socket) if is_ready else b""

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # the client may hang up whenever it likes
            self.socket.sendall(data)

    def reset(self) -> None:
        """Close the connection in the way that the client sees as a reset."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def wait_for_hang_up(self, seconds: float) -> bool:
        """Send nothing, and say whether the client gave up in that time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if readable(self.socket, self.call_over, seconds=left) and not self.receive():
                return True
        return False


class Port(ExitStack):
    """Keeps other programs from taking the port while nothing listens on it."""

    def __init__(self) -> None:
        super().__init__()
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        self.address: tuple[str, int] = holder.getsockname()
        if sys.platform != "linux":  # elsewhere, a second socket could not listen beside this one
            holder.close()


class Listener:
    """Serves the port for one call of `run`, with a thread for each connection."""

    def __init__(self, address: tuple[str, int], serve: Callable[[Link], None]) -> None:
        self._address = address
        self._serve = serve
        self._lock = threading.Lock()
        self._call_over = Flag()
        self._is_closed = False
        self._accepting: tuple[threading.Thread, Flag] | None = None
        self._timer: threading.Timer | None = None
        self._served: list[tuple[threading.Thread, Link]] = []

    @property
    def is_refusing(self) -> bool:
        return self._accepting is None

    def listen(self) -> None:
        with self._lock:
            if self._accepting is None and not self._is_closed:
                server, stop = socket.create_server(self._address), Flag()
                self._accepting = _start_thread(lambda: self._accept(server, stop)), stop

    def refuse(self, seconds: float) -> None:
        """Refuse new connections for that long. Those already made go on."""
        self._stop_listening()
        with self._lock:
            if not self._is_closed:
                self._timer = threading.Timer(seconds, self.listen)
                self._timer.start()

    def _stop_listening(self) -> None:
        with self._lock:
            if self._accepting is not None:
                (thread, stop), self._accepting = self._accepting, None
                stop.set()
                thread.join()
                stop.close()

    def close(self) -> bool:
        """Finish what the client had sent. False if some thread is stuck in the caller's code."""
        self._is_closed = True
        self._stop_listening()
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        self._call_over.set()
        for _, link in self._served:
            with suppress(OSError):  # frees a thread that is sending to a client that does not read
                link.socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _bounds.MAX_PROVIDER_SECONDS
        for thread, _ in self._served:
            thread.join(max(deadline - time.monotonic(), 0))
        self._call_over.close()
        return not any(thread.is_alive() for thread, _ in self._served)

    def _accept(self, server: socket.socket, stop: Flag) -> None:
        with server:
            server.setblocking(False)
            while server in readable(server, stop.socket):
                with suppress(BlockingIOError, ConnectionError):  # the client has left again
                    self._start_serving(server.accept()[0])
            with suppress(OSError):  # a process that `run` forked may hold a copy of the socket
                server.shutdown(socket.SHUT_RDWR)

    def _start_serving(self, connection: socket.socket) -> None:
        link = Link(connection, len(self._served) + 1, self._call_over)

        def serve() -> None:
            with connection:
                connection.setblocking(True)
                with suppress(OSError):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._serve(link)

        self._served.append((_start_thread(serve), link))


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="recovery-evidence check", daemon=True)
    thread.start()
    return thread
