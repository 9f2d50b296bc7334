"""A page's request, as the attempt sees it.

A client's call is over when it returns. A page gives no such signal: it may give up on a response
halfway, and send the write again. So a success counts only once the page has all of it.
"""

import socket
import threading
from typing import Any

from typing_extensions import override

from .... import Cause
from ...._util.locking import locked
from ....recording._internal import Exchange, HeaderPairs, Headers, Place, Request, Sender
from .sockets import shut_down

_ABANDONED = Cause(name="AbandonedByThePage")
_MISDIRECTED = 421


class PageExchange(Exchange):
    """`abandon` and `cut` are for any thread. The rest runs in the thread of the request."""

    def __init__(self, place: Place, request: Request, **options: Any) -> None:
        # Chromium gives `Sec-Fetch-Mode` to secure sites alone, and the other header to all.
        is_navigation = request.headers.get("sec-fetch-mode") == "navigate"
        is_navigation |= "upgrade-insecure-requests" in request.headers
        self.sender = Sender.FORM if is_navigation else Sender.PAGE
        self.is_abandoned = False
        self.held_success: int | None = None  # the status, while the body is on its way
        self._is_settled = False  # what becomes of the body no longer matters
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None  # only while this request alone is using it
        super().__init__(place, request, **options)

    # Before it leaves. A request that was abandoned by then leaves no mark. It is checked again
    # after the mark, since an `abandon` in between has put nothing in doubt.

    @override
    async def mark_at_once(self, *, hides_resends: bool, blocking: bool) -> None:
        self.check_wanted()
        await super().mark_at_once(hides_resends=hides_resends, blocking=blocking)
        self.check_wanted()

    @override
    async def first_byte(self, connection: Any, *, blocking: bool) -> None:
        # An HTTP/2 connection behind a custom transport is never cut, since others may share it.
        if hasattr(connection, "_h11_state"):
            self._socket = connection._network_stream.get_extra_info("socket")
        self.check_wanted()
        await super().first_byte(connection, blocking=blocking)
        self.check_wanted()

    def check_wanted(self) -> None:
        if self.is_abandoned:
            raise ConnectionAbortedError("the page no longer waits for this request")

    # The response.

    def note_head(self, status: int, headers: HeaderPairs, subject: object) -> None:
        fields, hop = Headers(headers), self.hop
        # `not_processed` may read the body, so it has to be asked before the page gets that.
        if hop and hop.has_left and super()._is_not_processed(status, fields, subject):
            self.refute()
        if 200 <= status < 300 and hop and hop.may_have_acted:
            self.held_success = status
        else:
            # After a 421 Chromium sends the request again, and tells the page nothing.
            self.answered(status, fields.items(), means=500 if status == _MISDIRECTED else None)
            self._is_settled |= 300 <= status < 400  # a browser drops the body of a redirect

    @override
    def _is_not_processed(self, status: int, headers: Headers, subject: object) -> bool:
        return False  # `note_head` has asked

    @locked
    def note_whole(self) -> None:
        if self.held_success is not None:
            self.answered(self.held_success, ())
            self.held_success = None

    @override
    @locked
    def failed(self, failure: BaseException | Cause) -> None:
        if not self._is_settled:
            super().failed(failure)

    # Ending it early.

    @locked
    def abandon(self) -> None:
        """No read has a timeout, so the only way to end one is to shut its socket down."""
        self.is_abandoned = True
        self.failed(_ABANDONED)
        if self._socket is not None:
            shut_down(self._socket)

    @locked
    def cut(self) -> None:
        """The attempt is ending. Its page can repeat nothing, so a response's head is enough."""
        self.note_whole()
        self._is_settled |= self.hop is not None and self.hop.status is not None
        self.abandon()

    @locked
    def let_go_of_socket(self) -> None:
        self._socket = None
