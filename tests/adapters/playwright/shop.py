"""A loopback site, with or without TLS, that counts every write and misbehaves on a script."""

import collections
import gzip
import select
import time
from contextlib import suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from websockets.frames import Opcode
from websockets.protocol import Protocol, Side
from websockets.utils import accept_key

from tests.support.fault_server import Listener, reset, server_tls

both_schemes = pytest.mark.parametrize("shop", ["http", "https"], indirect=True)
over_tls = pytest.mark.parametrize("shop", ["https"], indirect=True)

MIB = 1024 * 1024
HTML = ("Content-Type", "text/html")
SCRIPT = ("Content-Type", "text/javascript")
THANKS = b"<p id=thanks>Thanks</p>"
FORM = b"""<form method=post action=/order><input name=item value=17><button>Buy</button></form>"""
SOCKET = """
    const socket = new WebSocket(location.origin.replace('http', 'ws') + '/socket');
    socket.onopen = () => socket.send('buy');
"""
STORE = b"""<form method=post action=/login><input name=user><button>Log in</button></form>"""
# It reports to analytics, reads its stock by POST, and saves the note as it is typed.
CHECKOUT = b"""<form method=post action=/order><input type=hidden name=token>
    <input name=note oninput="post('/autosave', value).then(() => document.title = value)">
    <button>Buy</button></form><script>
    const post = (path, body) => fetch(path, {method: 'POST', body}).then(each => each.text());
    document.forms[0].token.value = Math.random();
    onpagehide = () => navigator.sendBeacon('/analytics', 'left');
    const read = () => post('/graphql', '{stock}');
    window.ready = post('/analytics', 'came').catch(() => {}).then(read).then(read);
</script>"""
GALLERY = b"".join(b"<script src=/resource/%d></script>" % number for number in range(50))
PAGES = {
    "/": (HTML, FORM),
    "/upload": (
        HTML,
        b"<form method=post action=/order enctype=multipart/form-data>"
        b"<input type=file name=file><button>Buy</button></form>",
    ),
    "/store": (HTML, STORE),
    "/checkout": (HTML, CHECKOUT),
    "/gallery": (HTML, GALLERY),
    "/post.js": (SCRIPT, b"fetch('/order', {method: 'POST'})"),
    "/socket.js": (SCRIPT, SOCKET.encode()),
}


class Write(NamedTuple):
    path: str
    body: bytes
    headers: dict
    was_marked: bool


class Shop(Listener):
    """Any request but a GET commits, and so does each message on a WebSocket.

    After its commit, a write meets the next of `faults`. `is_marked` is asked when it arrives.
    """

    def __init__(self, *, tls=False, is_marked=lambda: None):
        super().__init__()
        self.tls, self.is_marked = tls, is_marked
        self.url = self.url.replace("http", "https" if tls else "http")
        self.faults = collections.deque()
        self.writes, self.reads, self.hang_ups = [], [], []
        self.dead = Listener()
        self.open()

    @property
    def committed(self):
        return [write.path for write in self.writes]

    def __exit__(self, *_):
        super().__exit__()
        self.dead.__exit__()

    def serve(self, connection):
        if self.tls:
            connection = server_tls().wrap_socket(connection, server_side=True)
        with connection:
            Handler(connection, ("", 0), self)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, *headers, body=b"", length=None):
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(body) if length is None else length)):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def hold(self):
        """Say nothing more, and note when the other side hangs up."""
        select.select([self.connection], [], [], 30)
        self.server.hang_ups.append(self.path)
        self.close_connection = True

    def do_HEAD(self):
        self.answer(200, HTML, length=99)

    def do_GET(self):
        shop, path = self.server, urlsplit(self.path).path
        shop.reads.append((self.path, dict(self.headers)))
        match path.split("/")[1:]:
            case ["socket"]:
                self.echo_messages()
            case ["status", status]:
                self.answer(int(status), HTML, body=b"" if status == "204" else b"<p>Sorry</p>")
            case ["hold"]:
                self.hold()
            case ["account"]:
                self.answer(200, HTML, body=self.headers.get("Cookie", "").encode())
            case ["private"] if "Authorization" not in self.headers:
                self.answer(401, ("WWW-Authenticate", 'Basic realm="shop"'))
            case ["hints"]:
                hint = "Sec-CH-Device-Memory"
                self.answer(200, HTML, ("Accept-CH", hint), ("Critical-CH", hint), body=THANKS)
            case ["gzip"]:
                self.answer(200, HTML, ("Content-Encoding", "gzip"), body=gzip.compress(THANKS))
            case ["events"]:
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                self.wfile.write(b"data: first\n\n")
                self.hold()
            case ["download", mebibytes]:
                attachment = ("Content-Disposition", "attachment; filename=big")
                self.answer(200, attachment, length=int(mebibytes) * MIB)
                for number in range(int(mebibytes)):
                    self.wfile.write(bytes([number % 256]) * MIB)
            case ["resource", _]:
                self.answer(
                    200, SCRIPT, body=b"self.loaded = (self.loaded ?? 0) + 1" + b" " * 10_000
                )
            case _:
                content_type, body = PAGES.get(path, (HTML, THANKS))
                self.answer(200, content_type, body=body)

    def do_POST(self):
        shop, was_marked = self.server, self.server.is_marked()
        left, body, digest = int(self.headers.get("Content-Length", 0)), b"", sha256()
        while left:
            if not (chunk := self.rfile.read(min(left, MIB))):
                self.close_connection = True
                return
            left, body = left - len(chunk), body or chunk
            digest.update(chunk)
        shop.writes.append(Write(self.path, body, dict(self.headers), was_marked))
        if self.path == "/login":
            cookies = ("Set-Cookie", "user=ann; HttpOnly"), ("Set-Cookie", "cart=17")
            self.answer(303, *cookies, ("Location", "/account"))
        elif self.path in ("/analytics", "/autosave", "/graphql"):
            self.answer(503 if self.path == "/analytics" else 200, body=b"{}")
        elif self.path == "/digest":
            self.answer(200, body=digest.hexdigest().encode())
        else:
            self.misbehave(shop.faults.popleft() if shop.faults else "200")

    do_PUT = do_DELETE = do_POST

    def misbehave(self, fault):
        match fault if isinstance(fault, bytes) else fault.split():
            case bytes():
                self.wfile.write(fault)
            case ["reset"]:
                reset(self.connection)
                self.close_connection = True
            case ["close"]:
                self.close_connection = True
            case ["silence"]:
                self.hold()
            case ["broken", "body"]:
                self.answer(200, HTML, body=b"<p", length=99)
                self.close_connection = True
            case ["stalled", "body"]:
                self.answer(200, HTML, body=b"<p", length=99)
                self.hold()
            case ["stalled", "redirect"]:
                self.answer(303, ("Location", "/next"), length=99)
                self.hold()
            case ["stalled", status]:
                self.answer(int(status), length=99)
                self.hold()
            case ["late", "body"]:
                self.answer(200, HTML, length=len(THANKS))
                time.sleep(0.1)
                self.wfile.write(THANKS)
            case ["slow", seconds]:
                time.sleep(float(seconds))
                self.answer(200, HTML, body=THANKS)
            case [status, "to", target]:
                location = self.server.dead.url if target == "nowhere" else target
                self.answer(int(status), ("Location", location), body=b"Moved")
            case [status]:
                self.answer(int(status), HTML, body=THANKS if status == "200" else b"<p>Sorry</p>")

    def echo_messages(self):
        shop, peer = self.server, Protocol(Side.SERVER, max_size=None)
        accept = accept_key(self.headers["Sec-WebSocket-Key"])
        peer.send_text(b"welcome")  # in the same packet as the 101
        head = "HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        head += f"Sec-WebSocket-Accept: {accept}\r\n\r\n"
        self.wfile.write(head.encode() + b"".join(peer.data_to_send()))
        self.close_connection, message = True, b""
        with suppress(OSError):
            while data := self.connection.recv(MIB):
                peer.receive_data(data)
                for frame in peer.events_received():
                    if frame.opcode in (Opcode.TEXT, Opcode.CONT):
                        message += frame.data
                        if frame.fin:
                            shop.writes.append(Write("/socket", message[:99], {}, shop.is_marked()))
                            peer.send_text(message)
                            message = b""
                self.wfile.write(b"".join(peer.data_to_send()))
        shop.hang_ups.append(self.path)
