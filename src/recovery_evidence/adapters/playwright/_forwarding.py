"""Requests that a browser page makes, and that a watched client sends on its behalf.

A client's own call is over when it returns or raises. A page gives us no such signal: it can send
a write again while the first is on its way, and it follows redirects by new requests. So a page's
write stays in doubt until the page has the whole response at the end of its redirects.
"""

import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol, Self
from urllib.parse import unquote, urljoin, urlsplit

from ... import Cause
from ..._bounds import MAX_BODY_WAIT_SECONDS, MAX_PAGE_REDIRECTS
from ...recording import AttemptSealedError
from ._outgoing import Outgoing
from ._page_hop import PageHop
from ._watcher import HttpWatcher, logger

Headers = list[tuple[bytes, bytes]]

_ABANDONED = Cause(name="AbandonedByThePage")
_MISDIRECTED = Cause(name="HTTP 421")
_UNFOLLOWED = Cause(name="RedirectNotFollowed")


class PageRequest(NamedTuple):
    method: str
    url: str
    headers: Headers
    body: bytes | Iterator[bytes]


class ResponseHead(NamedTuple):
    status: int
    reason: bytes
    headers: Headers


class Transfer(Protocol):
    """A client library's part in forwarding one request. Only `abort` is for other threads."""

    def send(self, request: PageRequest) -> ResponseHead: ...
    def read_body(self) -> Iterator[bytes]: ...
    def take_socket(self) -> tuple[socket.socket, bytes]: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...


class Forwarder:
    """Forwards the requests of one browser context. Call it in the context of their attempt."""

    def __init__(self, new_transfer: "Callable[[Forwarding], Transfer]") -> None:
        self._new_transfer = new_transfer
        self._changed = threading.Condition()  # guards all that follows
        self._open: set[Forwarding] = set()
        self._redirects: deque[tuple[object, PageHop]] = deque()  # with the request that is due
        self._logged: set[str] = set()
        self._is_closed = False

    def begin(self, request: PageRequest) -> "Forwarding":
        with self._changed:
            if self._is_closed:
                raise ConnectionAbortedError("the attempt is ending")
            forwarding = Forwarding(self, request, self._take_redirect(request))
            self._open.add(forwarding)
        return forwarding

    def close(self) -> None:
        """Abandon every request. One that has not been marked yet is dropped, unsent."""
        with self._changed:
            self._is_closed = True
            abandoned = list(self._open)
        for forwarding in abandoned:
            forwarding.abandon()

    def _take_redirect(self, request: PageRequest) -> PageHop | None:
        for entry in self._redirects:
            if entry[0] == _identify(request.method, request.url):
                self._redirects.remove(entry)
                return entry[1]
        return None

    def _expect_redirect(self, hop: PageHop, method: str, url: str) -> None:
        with self._changed:
            self._redirects.append((_identify(method, url), hop))
            if len(self._redirects) > MAX_PAGE_REDIRECTS:
                self._redirects.popleft()[1].end_in_doubt(_UNFOLLOWED)

    def _admit(self, hop: PageHop) -> None:
        """One at a time, so that of two equal writes the second always finds the first."""
        with self._changed:
            # A script that has only a response's headers may go on, and send its next write.
            self._changed.wait_for(
                lambda: not (any(each._is_in_body for each in self._open) and hop.meets_a_doubt()),
                MAX_BODY_WAIT_SECONDS,
            )
            hop.admit_as_unanswered()

    def _forget(self, forwarding: "Forwarding") -> None:
        with self._changed:
            self._open.discard(forwarding)
            self._changed.notify_all()

    def _log(self, error: BaseException) -> None:
        """The page only sees a closed connection. Others' messages may hold a URL, so omit them."""
        reason = str(error) if isinstance(error, AttemptSealedError) else _name_chain(error)
        if reason not in self._logged:
            self._logged.add(reason)
            logger.warning("A request of a browser page failed: %s", reason)


class Forwarding:
    """One request of a page. Leaving its `with` block before `finish` puts a write in doubt."""

    def __init__(self, forwarder: Forwarder, request: PageRequest, after: PageHop | None) -> None:
        self._forwarder = forwarder
        self._request = request
        self._redirected_from = after
        self._hop: PageHop | None = None
        self._transfer = forwarder._new_transfer(self)
        self._is_abandoned = self._is_redirect = self._is_in_body = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and (hop := self._hop_to_end()):
                hop.end_in_doubt(_ABANDONED if self._is_abandoned else error)
            if error is not None and not (self._is_abandoned or isinstance(error, ConnectionError)):
                self._forwarder._log(error)
        finally:
            self._forwarder._forget(self)
            self._transfer.close()

    def _hop_to_end(self) -> PageHop | None:
        """None for a redirect: a page may drop its body, and the next hop tells how it ends."""
        return None if self._is_redirect else self._hop or self._redirected_from

    # For the client's adapter.

    def new_hop(self, watcher: HttpWatcher, subject: object, request: Outgoing) -> PageHop:
        request = request._replace(body=_comparable_body(self._request))
        self._hop = PageHop(watcher, subject, request, self._forwarder._admit, self.check_wanted)
        if self._redirected_from is not None:
            self._hop.follows(self._redirected_from)
        return self._hop

    def check_wanted(self) -> None:
        if self._is_abandoned:
            raise ConnectionAbortedError("the page no longer waits for this request")

    # For the relay.

    def send(self) -> ResponseHead:
        head = self._transfer.send(self._request)
        if head.status == 407:  # the browser would take it for the relay's own, and send again
            raise PermissionError("the client's proxy, or the site, asks for a proxy's password")
        if self._hop is not None:
            self._note_head(self._hop, head)
        return head

    def _note_head(self, hop: PageHop, head: ResponseHead) -> None:
        if not hop.follows_a_write():  # as after `not_processed`, so a repeat may go at once
            hop.end_answered()
            return
        self._is_in_body = True
        if head.status == 421:  # Chromium sends the request again, and tells the page nothing
            hop.doubt_with_redirects(_MISDIRECTED)
        elif (due := _redirect_of(self._request, head)) is not None:
            self._is_redirect = True
            self._forwarder._expect_redirect(hop, *due)

    def read_body(self) -> Iterator[bytes]:
        """The bytes as the site sent them, still compressed."""
        return self._transfer.read_body()

    def take_socket(self) -> tuple[socket.socket, bytes]:
        """After a 101: the socket to the site, and what has already been read from it."""
        return self._transfer.take_socket()

    def finish(self) -> None:
        """Call this just before the page gets the last bytes of the response."""
        self.check_wanted()  # a body that we cut short can look whole
        if (hop := self._hop_to_end()) is not None:
            hop.end_answered()
        self._is_in_body = False
        with self._forwarder._changed:
            self._forwarder._changed.notify_all()

    def mark_again(self) -> None:
        """Raises if the owner has been fenced since its WebSocket opened."""
        if self._hop is not None:
            self._hop.mark_again()

    def abandon(self) -> None:
        """For any thread. It makes the request's own thread fail, if that is still waiting."""
        self._is_abandoned = True
        if (hop := self._hop_to_end()) is not None:
            hop.doubt_with_redirects(_ABANDONED)
        self._transfer.abort()


def shut_down(sock: socket.socket) -> None:
    """Wake the thread that is blocked on a socket, and leave the closing to that thread."""
    # `SSLSocket.shutdown` would drop the TLS layer, and that thread could then write plain text.
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _header(headers: Headers, name: bytes) -> bytes | None:
    return next((value for key, value in headers if key.lower() == name), None)


def _comparable_body(request: PageRequest) -> bytes | None:
    """A browser gives each multipart body a random boundary, so we compare it without that."""
    if not isinstance(request.body, bytes):
        return None
    content_type = _header(request.headers, b"content-type") or b""
    if not content_type.lower().startswith(b"multipart/"):
        return request.body
    boundary = content_type.partition(b"boundary=")[2].partition(b";")[0].strip(b'" ')
    return request.body.replace(boundary, b"") if boundary and boundary in request.body else None


def _redirect_of(request: PageRequest, head: ResponseHead) -> tuple[str, str] | None:
    """The method and URL with which a browser follows this response, if it is a redirect."""
    location = _header(head.headers, b"location")
    if location is None or head.status not in (301, 302, 303, 307, 308):
        return None
    method = request.method
    if method != "HEAD" and (head.status == 303 or (head.status < 303 and method == "POST")):
        method = "GET"
    return method, urljoin(request.url, location.decode(errors="replace"))


def _identify(method: str, url: str) -> object:
    """Leaves out what a browser may spell in its own way. A miss only leaves a write in doubt."""
    parts = urlsplit(url)
    port = None if parts.port in (80, 443) else parts.port
    return method, parts.hostname, port, unquote(parts.path or "/"), unquote(parts.query)


def _name_chain(error: BaseException) -> str:
    """Such as "ConnectError (SSLCertVerificationError)"."""
    root = error
    while root.__context__ is not None:
        root = root.__context__
    name, root_name = type(error).__name__, type(root).__name__
    return name if name == root_name else f"{name} ({root_name})"
