"""`http.client`, which is the wire under requests, urllib3, urllib, httplib2 and botocore."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from .... import Cause
from ..._threads import run_blocking
from ..exchange import Exchange, Sending, begin
from ..places import Place, find_place, note_sent_outside
from ..request import Headers, make_request
from ..wrapper import Handler, Library, defining_package, is_our_wrapper, make_wrapper

Method = Callable[..., Any]

OF_RESPONSE = "_recovery_evidence_sending"

# On a connection, the request that awaits its answer, and whether that asked for an upgrade.
_PENDING = "_recovery_evidence_pending"
# botocore's connections add `Expect: 100-continue`, and never resend.
_KNOWN = ("http", "urllib3", "botocore")
_READS = ("read", "read1", "readinto", "readline", "peek")
_CLOSED = Cause(name="ClosedWithoutAnswer")
_CUT_SHORT = Cause(name="IncompleteRead")


def url_of(scheme: str, host: str, port: int | None, target: str) -> str:
    if not target.startswith("/") and "://" in target:  # it goes through a proxy
        return target
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    port_text = "" if port in (None, 443 if scheme == "https" else 80) else f":{port}"
    return f"{scheme}://{host}{port_text}{target if target.startswith('/') else ''}"


def url_on(connection: Any, target: str) -> str:
    scheme = "https" if getattr(connection, "default_port", None) == 443 else "http"
    if getattr(connection, "_tunnel_host", None):
        return url_of(scheme, connection._tunnel_host, connection._tunnel_port, target)
    return url_of(scheme, getattr(connection, "host", ""), getattr(connection, "port", 80), target)


def mark_if_unknown(sending: Sending, connection: Any) -> None:
    """For the clients above us. A connection with code of its own may never reach our wrappers."""
    is_wrapped = is_our_wrapper(getattr(type(connection), "endheaders", None))
    if not (is_wrapped and defining_package(connection.request) in _KNOWN):
        run_blocking(sending.mark_at_once(hides_resends=True, blocking=True))


# The request. Its line and its headers wait in the connection's buffer until `endheaders`.


def _end_headers(end: Method, connection: Any, /, *arguments: Any, **options: Any) -> Any:
    if not connection._buffer:  # no request has begun, and the library says so
        return end(*arguments, **options)
    method, _, rest = connection._buffer[0].decode("latin-1").partition(" ")
    target = rest.rpartition(" ")[0]

    def make_exchange(place: Place | None) -> Exchange:
        headers = _buffered_headers(connection)
        body = arguments[0] if arguments else options.get("message_body")
        is_empty = headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers
        body = b"" if body is None and is_empty else body
        url = url_on(connection, target)
        return Exchange(place, make_request(method, url, headers.items(), body))

    try:
        if (sending := begin(method, target, make_exchange)) is not None:
            _before_first_byte(sending, connection)
    except BaseException:
        connection._buffer.clear()  # or these headers would go out in front of the next request's
        connection.close()
        raise
    if sending is None:
        note_sent_outside(method)
        return end(*arguments, **options)
    with sending.reading():
        upgrades = any(line[:8].lower() == b"upgrade:" for line in connection._buffer)
        vars(connection)[_PENDING] = sending, upgrades
        return end(*arguments, **options)


def _buffered_headers(connection: Any) -> Headers:
    fields = (line.partition(b":") for line in connection._buffer[1:])
    return Headers((name, value.strip()) for name, _, value in fields)


def _before_first_byte(sending: Sending, connection: Any) -> None:
    with sending:
        # The library's own `send` would connect after the mark. Another one may need no socket.
        is_unconnected = connection.sock is None and connection.auto_open
        if is_unconnected and defining_package(connection.send) in _KNOWN:
            connection.connect()
        run_blocking(sending.first_byte(connection, blocking=True))


def _close(close: Method, connection: Any) -> Any:
    sending, _ = vars(connection).pop(_PENDING, (None, False))
    # If a client above us has opened the exchange, it reports the error that led here.
    if isinstance(sending, Exchange) and sending.hop is not None and sending.hop.failure is None:
        sending.failed(_CLOSED)
    return close()


# The response.


def _get_response(get: Method, connection: Any, /, *arguments: Any, **options: Any) -> Any:
    sending, upgrades = vars(connection).pop(_PENDING, None) or (_sent_unseen(connection), True)
    if sending is None:
        return get(*arguments, **options)
    with sending.reading():
        response = _get_final_response(lambda: get(*arguments, **options), connection)
        try:
            if response.status < 200 and not (upgrades and response.status == 101):
                failure = sys.modules["http.client"].HTTPException
                raise failure(f"got the interim response {response.status}, and no final one")
            sending.answered(response.status, response.getheaders())
        except BaseException:
            response.close()
            connection.close()  # the next request must not read what follows
            raise
    vars(response)[OF_RESPONSE] = sending
    return response


def _sent_unseen(connection: Any) -> Exchange | None:
    """An answer is awaited, although we saw no request leave."""
    if (place := find_place()) is None or connection.sock is None or not connection._method:
        return None
    request = make_request(connection._method, url_on(connection, "/"), (), None)
    return Exchange(place, request, past_connecting=(BaseException,))


def _get_final_response(get: Callable[[], Any], connection: Any) -> Any:
    theirs = connection.response_class
    if not isinstance(theirs, type):  # botocore has read the status line itself
        return get()
    try:
        connection.response_class = _watched_class(theirs)
        return get()
    finally:
        connection.response_class = theirs


@cache
def _watched_class(theirs: Any) -> type:
    """Wrappers on a response itself would form a cycle, and keep a dropped one's socket open."""

    def read_status(response: Any) -> tuple[str, int, str]:
        # The library skips a 100, but takes a 102 or 103 for the final response. The real one would
        # stay on the pooled connection, and answer the next request.
        version, status, reason = theirs._read_status(response)
        return version, 100 if 102 <= status < 200 else status, reason

    def watch(name: str) -> Method:
        def read(response: Any, /, *arguments: Any, **options: Any) -> Any:
            sending = vars(response).get(OF_RESPONSE)
            if sending is None or response.isclosed():
                return getattr(theirs, name)(response, *arguments, **options)
            with sending.reading():
                data = getattr(theirs, name)(response, *arguments, **options)
            if response.isclosed() and response.length:  # a read in parts raises nothing
                sending.failed(_CUT_SHORT)
            return data

        return read

    reads = {name: watch(name) for name in _READS}
    return type(theirs.__name__, (theirs,), {"_read_status": read_status, **reads})


def _make_wrapper(theirs: Any, handler: Handler) -> Any:
    """The garbage collector closes connections, and must set no context variable, as a note would.

    If that happens in the middle of another `ContextVar.set`, Python 3.11 uses freed memory.
    """
    return make_wrapper(theirs, handler, may_run_twice=handler is _close)


_CONNECTION = {
    "HTTPConnection.endheaders": _end_headers,
    "HTTPConnection.getresponse": _get_response,
    "HTTPConnection.close": _close,
}
# Sentry gives botocore's connections an `endheaders` of their own, which may pass ours by.
_OF_AWS = {f"AWS{each}Connection.endheaders": _end_headers for each in ("HTTP", "HTTPS")}
LIBRARIES = [
    Library("http.client", _CONNECTION, make_wrapper=_make_wrapper),
    Library("botocore.awsrequest", _OF_AWS),
]
