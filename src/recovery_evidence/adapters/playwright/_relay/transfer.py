"""Sends a page's request through an httpx client's event hooks and transport.

It goes around the client's `send`, which would add the client's credentials, store the page's
cookies, log the URL, and refuse a redirect to an app's own URL scheme.
"""

import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ....recording._internal import library_of, mark_if_unknown, run_blocking
from .page_exchange import PageExchange

RawHeaders = list[tuple[bytes, bytes]]

_MORE_THAN_HTTPCORE_READS = 1024 * 1024


class ResponseHead(NamedTuple):
    status: int
    reason: bytes
    headers: RawHeaders


class Transfer:
    def __init__(self, client: Any, request: Any, exchange: PageExchange) -> None:
        self.exchange = exchange
        self._client = client
        self._request = request
        self._response: Any = None
        self._unread: Iterator[bytes] = iter(())
        self._read_by_hooks: list[bytes] = []

    def send(self) -> ResponseHead:
        client, request = self._client, self._request
        if client.is_closed:
            raise RuntimeError("the client has been closed")
        # The page decides how long to wait, for a slow checkout as for a stream of events.
        timeout = client.timeout.as_dict() | {"read": None, "pool": None}
        request.extensions = {"timeout": timeout, "trace": self._trace}
        for hook in client.event_hooks["request"]:
            hook(request)
        run_blocking(mark_if_unknown(self.exchange, client, request.url, blocking=True))
        response = self._response = client._transport_for_url(request.url).handle_request(request)
        status, self._unread = response.status_code, iter(response.stream)
        # Hooks get a response of their own. Reading it decompresses it, and the page needs it raw.
        for_hooks = library_of(client).Response(
            status,
            headers=response.headers,
            content=self._read_for_hooks(),
            request=request,
            extensions=response.extensions,
        )
        self.exchange.note_head(status, response.headers.raw, for_hooks)
        for hook in client.event_hooks["response"]:
            hook(for_hooks)
        if status == 407:  # the browser would take it for the relay's own, and send again
            raise PermissionError("the client's proxy, or the site, asks for a proxy's password")
        reason = response.extensions.get("reason_phrase", b"")
        return ResponseHead(status, reason, response.headers.raw)

    def _read_for_hooks(self) -> Iterator[bytes]:
        for chunk in self._unread:
            self._read_by_hooks.append(chunk)
            yield chunk

    def read_body(self) -> Iterator[bytes]:
        yield from self._read_by_hooks
        yield from self._unread
        self.close()  # the pool gets its connection back before the page asks for the next

    def take_socket(self) -> tuple[socket.socket, bytes]:
        """After a 101: the socket to the site, and the frames that httpcore has read from it."""
        stream = self._response.extensions["network_stream"]
        if isinstance(stream.get_extra_info("ssl_object"), ssl.SSLObject):
            raise NotImplementedError("a WebSocket cannot pass through a proxy that uses TLS")
        early = b""
        with suppress(Exception):  # a timeout, and any real failure shows again on the socket
            early = stream.read(_MORE_THAN_HTTPCORE_READS, timeout=0.001)
        return stream.get_extra_info("socket"), early

    def close(self) -> None:
        self.exchange.let_go_of_socket()
        if self._response is not None:
            self._response.stream.close()

    def _trace(self, event: str, info: object) -> None:
        # A custom transport may read the response itself, and so free the connection for others.
        if event == "http11.response_closed.started":
            self.exchange.let_go_of_socket()
