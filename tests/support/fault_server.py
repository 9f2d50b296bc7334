"""Loopback servers that misbehave on a script, and count what they commit."""

import collections
import contextvars
import re
import select
import socket
import ssl
import struct
import threading
from contextlib import suppress
from functools import cache
from urllib.parse import urlsplit

import h2.config
import h2.connection
import h2.events
import trustme

HOST = "127.0.0.1"


@cache
def authority():
    return trustme.CA()


@cache
def server_tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert(HOST, "localhost").configure_cert(context)
    return context


@cache
def client_tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority().configure_trust(context)
    return context


class Listener:
    """Its port is reserved at once, and refuses connections until `open`."""

    def __init__(self):
        self.socket = socket.socket()
        self.socket.bind((HOST, 0))
        self.port = self.socket.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}"
        self.closed = threading.Event()
        self.opened = False

    def open(self):
        if not self.opened and not self.closed.is_set():
            self.opened = True
            self.socket.listen(256)
            # A test may open it inside an attempt, which must not take the thread for its own.
            contextvars.Context().run(threading.Thread(target=self.accept, daemon=True).start)
        return self

    def refuse(self):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self.guard, args=self.socket.accept()[:1], daemon=True
                ).start()

    def guard(self, connection):
        with connection, suppress(OSError):
            connection.settimeout(30)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.serve(connection)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.refuse()
        self.socket.close()


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def read_head(stream):
    """The method, path and headers, or None at the end."""
    line = stream.readline().decode("latin-1").split()
    if len(line) != 3:
        return None
    headers = {}
    while (header := stream.readline().decode("latin-1").strip()) != "":
        name, _, value = header.partition(":")
        headers[name.lower()] = value.strip()
    return line[0], urlsplit(line[1]).path, headers


def read_body(stream, headers):
    if "transfer-encoding" not in headers:
        length = int(headers.get("content-length", 0))
        return len(stream.read(length)) == length
    while line := stream.readline():
        stream.read(int(line, 16) + 2)
        if int(line, 16) == 0:
            return True
    return False


def answer(connection, status, *headers, body=b"ok", length=None):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {length or len(body)}", *headers, "", ""]
    connection.sendall("\r\n".join(lines).encode() + body)


class FaultServer(Listener):
    """Each POST or PUT meets the next fault; after the last, it commits and answers 200.

    A fault named "commit, ..." commits first. A GET is harmless, and a path such as "/503" names
    its status, unless `read_statuses` has one for it.
    """

    def __init__(self, *faults, tls=False):
        super().__init__()
        self.faults = collections.deque(faults)
        self.read_statuses = collections.deque()
        self.committed = []
        self.seen = []
        self.dead = Listener()
        self.tls = tls
        if tls:
            server_tls()  # made now, or a server's thread could race the client to a second CA
            self.url = self.url.replace("http", "https")
        if not self.take("refused"):
            self.open()

    @property
    def commits(self):
        return len(self.committed)

    def __exit__(self, *_):
        super().__exit__()
        self.dead.__exit__()

    def take(self, fault):
        return bool(self.faults) and self.faults[0] == fault and self.faults.popleft()

    def serve(self, connection):
        if self.take("TLS fails"):
            connection.recv(4096)
            connection.sendall(b"this is no handshake\r\n")
        elif self.take("TLS stalls"):
            self.closed.wait(30)
        elif self.take("reset before the read"):
            connection.recv(1, socket.MSG_PEEK)
            reset(connection)
        else:
            if self.tls:
                connection = server_tls().wrap_socket(connection, server_side=True)
            with connection, connection.makefile("rb") as stream:
                while (head := read_head(stream)) and self.exchange(connection, stream, *head):
                    pass

    def exchange(self, connection, stream, method, path, headers):
        """True keeps the connection open."""
        self.seen.append((method, path))
        if method == "GET":
            status = {"/busy": 429, "/locked": 409, "/broken": 502, "/loop": 302}.get(path, 200)
            if self.read_statuses:
                status = self.read_statuses.popleft()
            elif re.fullmatch(r"/[2-5]\d\d", path):
                status = int(path[1:])
            location = ["Location: /loop"] * (status == 302)
            answer(connection, status, *location, length=9 * (path == "/hold"))
            return True
        fault = self.faults.popleft() if self.faults else "commit, 200"
        if fault in ("stale keep-alive", "upload cut"):
            stream.read(4096 if fault == "upload cut" else 0)
            return reset(connection)
        if not read_body(stream, headers):
            return False
        if fault.startswith("commit, "):
            self.committed.append(path)
        match fault.removeprefix("commit, "):
            case "reset":
                return reset(connection)
            case "hang":
                return not self.closed.wait(30)
            case "truncated body":
                return answer(connection, 200, length=99)
            case "stalled body":
                answer(connection, 200, length=99)
                self.closed.wait(30)
            case "303 to a dead port" | "307 to a dead port" as redirect:
                answer(connection, redirect[:3], f"Location: {self.dead.url}/next")
            case "303 to a 429":
                answer(connection, 303, "Location: /busy")
            case "303 to a 409":
                answer(connection, 303, "Location: /locked")
            case "303 to an app":
                answer(connection, 303, "Location: shop://done")
            case "303 to a bad port":
                answer(connection, 303, f"Location: http://{HOST}:None/done")
            case "307 to here":
                answer(connection, 307, "Location: /moved")
            case "303 to a 502":
                answer(connection, 303, "Location: /broken")
            case "303 to a loop":
                answer(connection, 303, "Location: /loop")
            case "corrupt gzip":
                answer(connection, 200, "Content-Encoding: gzip", body=b"this is no gzip")
            case "truncated chunks":
                head = b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n"
                return connection.sendall(head + b"2\r\nok\r\n")
            case "101, then 429" | "102, then 429" | "103, then 429" | "103, then 200" as interim:
                connection.sendall(f"HTTP/1.1 {interim[:3]} X\r\nLink: </a>\r\n\r\n".encode())
                select.select([connection], [], [], 0.2)  # or until the client has moved on
                answer(connection, interim[-3:])
            case "401 and gone":
                self.refuse()
                return answer(connection, 401, "Connection: close")
            case redirect if " to /" in redirect:
                answer(connection, redirect[:3], f"Location: {redirect.partition(' to ')[2]}")
            case "close":
                return False
            case status:
                answer(connection, int(status))
        return True


class Proxy(Listener):
    """Forwards plain requests and tunnels CONNECT, to this host alone."""

    def serve(self, client):
        if not (head := client.recv(65536)):  # the client was refused before its first byte
            return
        method, target = head.decode("latin-1").split()[:2]
        port = urlsplit(target if "//" in target else f"//{target}").port
        try:
            upstream = socket.create_connection((HOST, port))
        except ConnectionRefusedError:
            answer(client, 502, "Connection: close")
            return
        with upstream:
            if method == "CONNECT":
                client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(head)
            other = {client: upstream, upstream: client}
            while ready := select.select(list(other), [], [], 30)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other[ready[0]].sendall(data)


class Http2Server(Listener):
    """Commits every request. A path that ends in "fail" then has its stream reset."""

    def __init__(self):
        super().__init__()
        self.committed = []
        self.connections = 0
        self.open()

    def serve(self, connection):
        self.connections += 1
        config = h2.config.H2Configuration(client_side=False, header_encoding="ascii")
        peer, paths = h2.connection.H2Connection(config), {}
        peer.initiate_connection()
        while data := connection.recv(65536):
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    paths[event.stream_id] = dict(event.headers)[":path"]
                elif isinstance(event, h2.events.StreamEnded):
                    self.committed.append(paths[event.stream_id])
                    if paths[event.stream_id].endswith("fail"):
                        peer.reset_stream(event.stream_id)
                    else:
                        peer.send_headers(event.stream_id, [(":status", "200")], end_stream=True)
            connection.sendall(peer.data_to_send())
