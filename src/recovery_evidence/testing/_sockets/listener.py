"""A loopback port that keeps its number for a whole check, and listens only while `run` runs."""

import ipaddress
import selectors
import socket
import ssl
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from enum import Enum, auto

from ..._util import bounds

HOST = "127.0.0.1"
_CHUNK_BYTES = 65536
_TLS_HANDSHAKE = b"\x16"  # its first byte, with which no HTTP request begins
# A client that waits with no timeout gets this long, in case something around it has one.
_NO_TIMEOUT_SECONDS = 0.5

_select = selectors.DefaultSelector.select  # as it is before a check wraps it


class Silence(Enum):
    """How a silence ended."""

    HUNG_UP = auto()
    NO_TIMEOUT = auto()  # the client was seen to wait with none
    OUTWAITED = auto()  # if the client has a timeout, the check could not make it fire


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
        return [key.data for key, _ in _select(selector, seconds)]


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

    def __init__(self, connection: socket.socket, port: int, number: int, call_over: Flag) -> None:
        self.port = port  # the client's
        self.socket = connection
        self.number = number
        self.call_over = call_over.socket
        self.owes_answer = True
        self.is_silent = False
        self.has_no_timeout = False
        self.has_spoken = False  # a handshake does not count
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    @property
    def is_tls(self) -> bool:
        return self._tls is not None

    def allow_tls(self, context: ssl.SSLContext) -> None:
        """Speak TLS if the client begins with it."""
        with suppress(OSError):
            is_ready = self.socket in readable(self.socket, self.call_over)
            if is_ready and self.socket.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def receive(self) -> bytes:
        """The client's next bytes. After `run` has ended, only what it had sent by then."""
        data = self._receive_raw() if self._tls is None else self._decrypt(self._tls)
        self.has_spoken |= bool(data)
        return data

    def _decrypt(self, tls: ssl.SSLObject) -> bytes:
        while True:
            try:
                return tls.read(_CHUNK_BYTES)
            except ssl.SSLWantReadError:
                self._send_raw(self._outgoing.read())
                if not self._incoming.write(self._receive_raw()):
                    return b""
            except ssl.SSLError:
                return b""

    def _receive_raw(self) -> bytes:
        if self.socket not in readable(self.socket, self.call_over):
            return b""
        self.owes_answer = True
        return receive(self.socket)

    def send(self, data: bytes) -> None:
        if self._tls is not None:
            with suppress(ssl.SSLError):
                self._tls.write(data)
            data = self._outgoing.read()
        self._send_raw(data)

    def _send_raw(self, data: bytes) -> None:
        with suppress(OSError):  # the client may hang up whenever it likes
            self.socket.sendall(data)

    def close(self) -> None:
        """Close the connection in order."""
        if self._tls is not None:
            with suppress(ssl.SSLError):  # it would go on to wait for the client's goodbye
                self._tls.unwrap()
            self._send_raw(self._outgoing.read())
        self.socket.close()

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

    def stay_silent(self, on_data: Callable[[bytes], None] = lambda data: None) -> Silence:
        """Send nothing, so that the client's timeout fires."""
        started_at = time.monotonic()
        while (waited := time.monotonic() - started_at) < bounds.MAX_SILENCE_SECONDS:
            if self.has_no_timeout and waited > _NO_TIMEOUT_SECONDS:
                break
            self.is_silent, self.owes_answer = True, False
            seconds = min(bounds.MAX_SILENCE_SECONDS - waited, _NO_TIMEOUT_SECONDS / 10)
            if readable(self.socket, self.call_over, seconds=seconds):
                self.is_silent = False
                if not (data := self.receive()):
                    return Silence.HUNG_UP
                on_data(data)
        self.is_silent, self.owes_answer = False, True
        return Silence.NO_TIMEOUT if self.has_no_timeout else Silence.OUTWAITED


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

    def __init__(
        self, address: tuple[str, int], serve: Callable[[Link], None], tls: ssl.SSLContext | None
    ) -> None:
        self._tls = tls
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

    @property
    def was_distrusted(self) -> bool:
        return any(link.is_tls and not link.has_spoken for _, link in self._served)

    def owes_answer(self) -> bool:
        return any(link.owes_answer and link.socket.fileno() >= 0 for _, link in self._served)

    def silent_links(self) -> dict[int, Link]:
        return {link.port: link for _, link in self._served if link.is_silent}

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
        deadline = time.monotonic() + bounds.MAX_PROVIDER_SECONDS
        for thread, _ in self._served:
            thread.join(max(deadline - time.monotonic(), 0))
        self._call_over.close()
        return not any(thread.is_alive() for thread, _ in self._served)

    def _accept(self, server: socket.socket, stop: Flag) -> None:
        with server:
            server.setblocking(False)
            while server in readable(server, stop.socket):
                with suppress(BlockingIOError, ConnectionError):  # the client has left again
                    connection, (_, port) = server.accept()
                    self._start_serving(connection, port)
            with suppress(OSError):  # a process that `run` forked may hold a copy of the socket
                server.shutdown(socket.SHUT_RDWR)

    def _start_serving(self, connection: socket.socket, port: int) -> None:
        link = Link(connection, port, len(self._served) + 1, self._call_over)

        def serve() -> None:
            with closing(link):
                connection.setblocking(True)
                with suppress(OSError):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls is not None:
                    link.allow_tls(self._tls)
                self._serve(link)

        self._served.append((_start_thread(serve), link))


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="recovery-evidence check", daemon=True)
    thread.start()
    return thread
