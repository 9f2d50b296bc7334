"""One connection from the browser to the relay: the password, TLS, and HTTP/1.1 in both directions.

When a request cannot be forwarded, or its response breaks, we close the connection. The page then
sees a network error, as it would without the relay, and no response that the site did not send.
"""

import hmac
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache
from itertools import chain
from typing import Any

import h11
import trustme

from ...._util.bounds import (
    MAX_BUFFERED_BODY_BYTES,
    MAX_PASSWORD_WAIT_SECONDS,
    MAX_RELAY_HEAD_BYTES,
)
from ...._util.locking import locked
from ....recording._internal import READ_METHODS
from .forwarder import Forwarder
from .page_exchange import PageExchange
from .sockets import READ_BYTES, is_readable, pump, shut_down
from .transfer import RawHeaders, ResponseHead, Transfer

_TLS_HANDSHAKE = b"\x16"
_PAUSE_FOR_NODE_SECONDS = 0.05
# These describe one connection, so they end at the relay.
_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection")
# This makes Chromium start a navigation again, and it then often rejects the relay's certificate.
_RESTARTS_NAVIGATION = b"critical-ch"
_UPGRADE = (b"Connection", b"Upgrade")


class BrowserConnection:
    """`serve` runs in the connection's own thread. The other public methods are for any thread."""

    def __init__(
        self,
        accepted: socket.socket,
        authorization: bytes,
        forwarder: Forwarder,
        *,
        before_write: Callable[[], None],
    ) -> None:
        self._before_write = before_write
        self._socket = accepted
        self._authorization = authorization
        self._forwarder = forwarder
        self._http = _new_parser()
        self._origin: str | None = None  # the site, once a CONNECT has named it
        self._lock = threading.RLock()  # keeps other threads off a socket that is being replaced
        self._awaited: PageExchange | None = None  # the request whose response the page waits for

    @locked
    def abort(self) -> None:
        shut_down(self._socket)

    @locked
    def notice_hang_up(self) -> None:
        """A browser sends nothing while it waits for a response, so any news is a hang-up."""
        if self._awaited is not None and is_readable(self._socket):
            self._awaited.abandon()

    def serve(self) -> None:
        # The forwarder has dealt with any failure of a request. What is left is to hang up.
        with closing(self), suppress(Exception):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.settimeout(MAX_PASSWORD_WAIT_SECONDS)
            while isinstance(request := self._receive(), h11.Request):
                if not self._is_authorized(request):
                    self._ask_for_password()
                elif request.method == b"CONNECT":
                    self._open_tunnel(request)
                    continue
                else:
                    self._forward(request)
                if not self._http.our_state is self._http.their_state is h11.DONE:
                    break
                self._http.start_next_cycle()

    @locked
    def close(self) -> None:
        self._awaited = None
        self._socket.close()

    # The password and TLS.

    def _is_authorized(self, request: h11.Request) -> bool:
        given = dict(request.headers).get(b"proxy-authorization", b"")
        if self._origin is None and not hmac.compare_digest(given, self._authorization):
            return False
        self._socket.settimeout(None)
        return True

    def _ask_for_password(self) -> None:
        for _ in self._receive_body():
            pass  # with a body left unread, the browser could get a reset in place of our answer
        headers = [("Proxy-Authenticate", 'Basic realm="relay"'), ("Content-Length", "0")]
        self._send(h11.Response(status_code=407, headers=headers), h11.EndOfMessage())

    def _open_tunnel(self, connect: h11.Request) -> None:
        authority = connect.target.decode("ascii")
        self._receive()  # the end of the CONNECT
        self._send(h11.Response(status_code=200, headers=[]))
        self._http = _new_parser()
        # WebSockets and `context.request` also use a tunnel for a site without TLS.
        if self._socket.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            # `context.request` is sent by Node, which gives no User-Agent here. Node often drops a
            # tunnel whose handshake is answered at once, as no distant site would answer it.
            if b"user-agent" not in dict(connect.headers):
                time.sleep(_PAUSE_FOR_NODE_SECONDS)
            self._wrap_in_tls().do_handshake()
            self._origin = f"https://{authority}"
        else:
            self._origin = f"http://{authority}"

    @locked
    def _wrap_in_tls(self) -> ssl.SSLSocket:
        self._socket = server_tls().wrap_socket(
            self._socket, server_side=True, do_handshake_on_connect=False
        )
        return self._socket

    # One request and its response.

    def _forward(self, request: h11.Request) -> None:
        headers = _end_to_end(request.headers.raw_items())
        if b"upgrade" in dict(request.headers):
            headers.append(_UPGRADE)
        url = (self._origin or "") + request.target.decode("ascii")
        body = self._read_up_to_bound()
        method = request.method.decode("ascii")
        if method not in READ_METHODS:
            self._before_write()  # the page may have given up on this write's first try just now
        sent = body if isinstance(body, bytes) else self._stream_then_wait(body)
        with self._forwarder.forward(method, url, headers, sent) as transfer:
            self._exchange = transfer.exchange
            if isinstance(body, bytes):
                self._awaited = self._exchange
            head = transfer.send()
            if head.status == 101:
                self._switch_protocols(transfer, head)
            else:
                self._respond(transfer, head, has_body=method != "HEAD")

    def _read_up_to_bound(self) -> bytes | Iterator[bytes]:
        """The whole body, or an iterator over it if it is too large to hold."""
        start, rest = bytearray(), self._receive_body()
        for chunk in rest:
            start += chunk
            if len(start) > MAX_BUFFERED_BODY_BYTES:
                return chain([bytes(start)], rest)
        return bytes(start)

    def _stream_then_wait(self, body: Iterator[bytes]) -> Iterator[bytes]:
        yield from body
        self._awaited = self._exchange

    def _respond(self, transfer: Transfer, head: ResponseHead, *, has_body: bool) -> None:
        """Holds the response's last bytes back until the attempt knows that it is whole.

        Once the page has them it may send its next request, which must not look like a repeat of
        an unanswered one.
        """
        headers = [each for each in head.headers if each[0].lower() != _RESTARTS_NAVIGATION]
        response = h11.Response(
            status_code=head.status, reason=head.reason, headers=_end_to_end(headers)
        )
        left = _body_length(response) if has_body else 0
        last: list[h11.Event] = []
        if left == 0:
            last.append(response)
        else:
            self._send(response)
        for chunk in transfer.read_body():
            left = None if left is None else left - len(chunk)
            if left == 0:
                last.append(h11.Data(data=chunk))
            else:
                self._send(h11.Data(data=chunk))
        self._stop_waiting()
        self._send(*last, h11.EndOfMessage())

    def _switch_protocols(self, transfer: Transfer, head: ResponseHead) -> None:
        site, from_site = transfer.take_socket()
        self._stop_waiting()
        headers = [*_end_to_end(head.headers), _UPGRADE]
        self._send(h11.InformationalResponse(status_code=101, reason=head.reason, headers=headers))
        self._socket.sendall(from_site)
        # Each mark asks the journal, so a worker that has lost its operation sends nothing more.
        pump(self._socket, site, before_writing=self._forwarder.attempt.begin_effect)

    @locked
    def _stop_waiting(self) -> None:
        self.notice_hang_up()
        self._awaited = None
        self._exchange.check_wanted()  # a body that we cut short can look whole
        self._exchange.note_whole()

    # Bytes.

    def _receive(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(self._socket.recv(READ_BYTES))
        return event

    def _receive_body(self) -> Iterator[bytes]:
        while isinstance(event := self._receive(), h11.Data):
            yield bytes(event.data)

    def _send(self, *events: h11.Event) -> None:
        self._socket.sendall(b"".join(self._http.send(event) or b"" for event in events))


@cache
def server_tls() -> ssl.SSLContext:
    """One certificate serves every site, since the context is told not to check it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("relay.invalid").configure_cert(context)
    return context


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_RELAY_HEAD_BYTES)


def _end_to_end(headers: RawHeaders) -> RawHeaders:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


def _body_length(response: h11.Response) -> int | None:
    """None if the page learns of the body's end only from the final chunk."""
    headers = dict(response.headers)
    if response.status_code in (204, 304):
        return 0
    if b"content-length" in headers and b"transfer-encoding" not in headers:
        return int(headers[b"content-length"])
    return None
