"""httplib2. It connects before it names its request, so the wire would not see that fail."""

from typing import Any

from ..exchange import Exchange, begin
from ..places import Place
from ..request import make_request
from ..wrapper import Library
from .http_client import Method, mark_if_unknown, url_on


def _request(
    send: Method, client: object, conn: Any, request_uri: str, method: str, body: Any, headers: Any
) -> Any:
    def make_exchange(place: Place | None) -> Exchange:
        url, content = url_on(conn, request_uri), b"" if body is None else body
        return Exchange(place, make_request(method, url, (headers or {}).items(), content))

    sending = begin(method, request_uri, make_exchange)
    if sending is None:
        return send(conn, request_uri, method, body, headers)
    with sending:
        mark_if_unknown(sending, conn)
        response, content = send(conn, request_uri, method, body, headers)
        sending.answered(response.status, response.items())
        return response, content


LIBRARIES = [Library("httplib2", {"Http._conn_request": _request})]
