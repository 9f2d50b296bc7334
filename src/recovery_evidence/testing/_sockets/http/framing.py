"""Reads one request from a connection, and writes one answer.

Every answer closes its connection. Each request then needs a new one, which the check can refuse,
and no client carries a dead connection into the next case.
"""

from http.client import responses

from ...._util import bounds
from ...._util.extras import needs_extra
from ..listener import Link
from .messages import Answer, Headers, Request

with needs_extra("testing"):
    import h11

_WITHOUT_BODY = (204, 304)


class BadRequest(Exception):
    """The client sent something that the check cannot take. The text says what."""


class Conversation:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._http = h11.Connection(h11.SERVER)
        self._method = ""

    def read_request(self) -> Request | None:
        """None if the client left before it had sent a whole request."""
        head = self._next_event()
        if not isinstance(head, h11.Request):
            return None
        if self._http.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := self._next_event(), h11.Data):
            body += event.data
            if len(body) > bounds.MAX_BODY_BYTES:
                raise BadRequest(f"run sent a body of more than {bounds.MAX_BODY_BYTES} bytes.")
        if not isinstance(event, h11.EndOfMessage):
            return None
        self._method = head.method.decode()
        path, _, query = head.target.decode("latin-1").partition("?")
        if not path.startswith(("/", "*")):
            raise BadRequest("run used service.url as a proxy. Use it as the provider's base URL.")
        raw = [(name.decode(), value.decode("latin-1")) for name, value in head.headers.raw_items()]
        scheme = "https" if self.link.is_tls else "http"
        return Request(self._method, path, query, Headers(raw), bytes(body), scheme)

    def _next_event(self) -> object:
        data = None
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(data := self.link.receive())
        except h11.RemoteProtocolError:
            if data == b"":
                return None
            # h11's own message would quote the request.
            raise BadRequest(
                "run sent something that is not HTTP/1.1, or whose headers are too long. "
                "For other protocols, use check_tcp."
            ) from None
        return event

    def answer(self, answer: Answer) -> None:
        has_body = self._method != "HEAD" and answer.status not in _WITHOUT_BODY
        self._send_head(answer.status, answer, len(answer.body) if has_body else None)
        if has_body:
            self._send(h11.Data(data=answer.body))

    def answer_in_part(self, answer: Answer) -> None:
        """Send half of the body, and promise more than all of it, since it may be empty."""
        status = 200 if answer.status in _WITHOUT_BODY else answer.status
        self._send_head(status, answer, len(answer.body) + 1)
        self._send(h11.Data(data=answer.body[: len(answer.body) // 2]))

    def _send_head(self, status: int, answer: Answer, length: int | None) -> None:
        headers = [*answer.headers, ("Connection", "close")]
        if length is not None:
            headers.append(("Content-Length", str(length)))
        raw = [(name.encode(), value.encode("latin-1")) for name, value in headers]
        self._send(h11.Response(status_code=status, reason=responses.get(status, ""), headers=raw))

    def _send(self, event: h11.Event) -> None:
        self.link.send(self._http.send(event) or b"")
