"""Sends a browser page's request through a watched httpx client, and leaves the client as it was.

The request passes the client's hooks and transport. It skips the step in which httpx stores
cookies and logs the URL. Nothing here imports httpx: `library` is the client's own package.
"""

import inspect
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from traceback import walk_stack
from typing import Any

from .._locking import locked
from ._http import Forwarding, PageRequest, ResponseHead, shut_down

_TRANSFER = "_recovery_evidence_transfer"
_MORE_THAN_HTTPCORE_READS = 1024 * 1024


def transfer_of(request: object) -> "HttpxTransfer | None":
    """None for a request that no page made. A hook may have replaced a request's extensions."""
    return getattr(request, _TRANSFER, None)


def may_speak_http2(watcher: Any) -> bool:
    """Of an httpx client's watcher. We cannot see what a custom transport wraps."""
    client = watcher._client
    pools = [getattr(each, "_pool", None) for each in (client._transport, *client._mounts.values())]
    return any(getattr(pool, "_http2", False) for pool in pools)


class HttpxTransfer:
    def __init__(
        self, client: Any, library: Any, is_watched: Callable[[], bool], forwarding: Forwarding
    ) -> None:
        self._is_watched = is_watched
        self.forwarding = forwarding
        self._client = client
        self._library = library
        self._response: Any = None
        self._unread: Iterator[bytes] = iter(())
        self._read_by_hooks: list[bytes] = []
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None  # only while this request alone is using it

    def send(self, request: PageRequest) -> ResponseHead:
        if not self._is_watched():
            raise RuntimeError("the client's hook was removed after watch(), so it cannot mark")
        # httpx frames the body by itself, unless the page has given its length.
        headers = [each for each in request.headers if each[0].lower() != b"transfer-encoding"]
        # The page decides how long to wait, for a slow checkout as for a stream of events.
        timeout = self._client.timeout.as_dict() | {"read": None, "pool": None}
        outgoing = self._library.Request(
            request.method,
            request.url,
            headers=headers,
            content=request.body,
            extensions={"timeout": timeout, "trace": self._trace},
        )
        setattr(outgoing, _TRANSFER, self)
        # A subclass's `send` may add credentials, or send a copy that we could not follow.
        self._library.Client.send(
            self._client, outgoing, stream=True, auth=None, follow_redirects=False
        )
        response = self._response
        reason = response.extensions.get("reason_phrase", b"")
        return ResponseHead(response.status_code, reason, response.headers.raw)

    def send_by_transport(self, request: Any) -> Any:
        """Takes the place of the client's `_send_single_request`.

        Hooks get a response of their own. Reading it decompresses it, and the page needs it raw.
        """
        transport = self._client._transport_for_url(request.url)
        response = self._response = transport.handle_request(request)
        self._unread = iter(response.stream)
        return self._library.Response(
            response.status_code,
            headers=response.headers,
            content=self._read_for_hooks(),
            request=request,
            extensions=response.extensions,
        )

    def _read_for_hooks(self) -> Iterator[bytes]:
        for chunk in self._unread:
            self._read_by_hooks.append(chunk)
            yield chunk

    def read_body(self) -> Iterator[bytes]:
        yield from self._read_by_hooks
        yield from self._unread
        self.close()  # the pool gets its connection back before the page asks for the next

    def take_socket(self) -> tuple[socket.socket, bytes]:
        stream = self._response.extensions["network_stream"]
        if isinstance(stream.get_extra_info("ssl_object"), ssl.SSLObject):
            raise NotImplementedError("a WebSocket cannot pass through a proxy that uses TLS")
        # httpcore may have read the site's first frames along with the 101.
        early = b""
        with suppress(Exception):  # a timeout, and any real failure shows again on the socket
            early = stream.read(_MORE_THAN_HTTPCORE_READS, timeout=0.001)
        return stream.get_extra_info("socket"), early

    @locked
    def abort(self) -> None:
        if self._socket is not None:
            shut_down(self._socket)

    def close(self) -> None:
        self._let_go()
        if self._response is not None:
            self._response.stream.close()

    # No read has a timeout, so the only way to end one is to shut its socket down. An HTTP/2
    # connection behind a custom transport is left alone, since other attempts may share it.

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event == "http11.send_request_headers.started":
            self._socket = _socket_of_calling_connection()
            self.forwarding.check_wanted()  # an `abort` may just have missed the socket
        elif event == "http11.response_closed.started":
            self._let_go()

    @locked
    def _let_go(self) -> None:
        self._socket = None


def _socket_of_calling_connection() -> socket.socket | None:
    """httpcore names a request's connection only in its response, which may never come.

    But that connection is what calls the trace, whatever proxies and transports are around it.
    """
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "handle_request":
            stream = getattr(frame.f_locals.get("self"), "_network_stream", None)
            return None if stream is None else stream.get_extra_info("socket")
    return None
