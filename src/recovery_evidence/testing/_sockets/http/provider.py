"""The caller's fake, as a function from a request to its answer."""

import http.client
import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from typing_extensions import override

from ...._util import bounds
from ...._util.bounds import MAX_INTERIM_ANSWERS
from ...._util.checks import check_int, check_type, wrong_type
from ....recording._internal import call_outside_attempts
from ..listener import check_loopback
from .messages import Answer, Headers, Request, end_to_end, json_answer

Provider = Callable[[Request], Answer]

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


def make_provider(provider: str | Callable[[Any], object] | None) -> Provider:
    if provider is None:
        return lambda request: json_answer(200, {})
    if isinstance(provider, str):
        return _ProviderAtUrl(provider)
    if not callable(provider):
        wrong_type("provider", provider, "a base URL or a function")
    return _ProviderFunction(provider)


def call_plainly(field: str, function: Callable[[Any], object], argument: object) -> object:
    """A coroutine would count as a true answer, although its code never ran."""
    answer = function(argument)
    if inspect.iscoroutine(answer):
        answer.close()
        raise TypeError(f"{field}: expected a plain function, since nothing would await it")
    return answer


class _ProviderFunction:
    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function
        self._lock = threading.Lock()  # so that the caller's fake needs none

    def __call__(self, request: Request) -> Answer:
        with self._lock:
            return _as_answer(call_plainly("provider", self._function, request))


def _as_answer(given: object) -> Answer:
    match given if isinstance(given, tuple) else (200, given):
        case int(status), value:
            headers: Mapping[str, str] = {}
        case int(status), value, Mapping() as headers:
            pass
        case _:
            raise TypeError(
                "provider's answer: expected a JSON value or bytes, or (status, value), or "
                "(status, value, headers)"
            )
    check_int("provider's status", int(status), 200, 599)  # it may be an `HTTPStatus`
    for name, text in headers.items():
        check_type("provider's header name", name, str)
        check_type("provider's header value", text, str)
    plain = Answer(status, [], value) if isinstance(value, bytes) else json_answer(status, value)
    _check_size(plain.body)
    own = Headers(end_to_end(headers.items()))
    defaults = [(name, text) for name, text in plain.headers if name not in own]
    return Answer(int(status), defaults + own.raw, plain.body)


def _check_size(body: bytes) -> None:
    if len(body) > bounds.MAX_BODY_BYTES:
        raise ValueError(f"provider's answer: expected at most {bounds.MAX_BODY_BYTES} bytes")


class _FinalResponse(http.client.HTTPResponse):
    """`http.client` passes over a 100, but would take a 102 or a 103 for the answer."""

    @override
    def begin(self) -> None:
        for _ in range(MAX_INTERIM_ANSWERS + 1):
            self.headers = None  # type: ignore[assignment]  # or it would not read another head
            super().begin()
            if self.status >= 200:
                return
        raise http.client.HTTPException(f"more than {MAX_INTERIM_ANSWERS} interim answers")


class _ProviderAtUrl:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or parts.query or parts.fragment or "@" in parts.netloc:
            raise ValueError("provider: expected a base URL, such as http://127.0.0.1:8000")
        check_loopback("provider", parts.hostname or "")
        self._connection_class = _CONNECTIONS[parts.scheme]
        self._host = parts.hostname or ""
        self._port = parts.port or self._connection_class.default_port
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self._prefix = parts.path.rstrip("/")

    def __call__(self, request: Request) -> Answer:
        try:
            return call_outside_attempts(self._forward, request)
        except (OSError, http.client.HTTPException) as error:
            error.add_note(f"check_http got no answer from the provider at {self._origin}")
            raise

    def _forward(self, request: Request) -> Answer:
        target = self._prefix + request.path + (f"?{request.query}" if request.query else "")
        connection = self._connection_class(
            self._host, self._port, timeout=bounds.MAX_PROVIDER_SECONDS
        )
        connection.response_class = _FinalResponse
        with closing(connection):
            # The Host header stays, so that the links which the fake builds lead through the check.
            has_host = "host" in request.headers
            connection.putrequest(request.method, target, has_host, skip_accept_encoding=True)
            for name, value in end_to_end(request.headers.raw):
                connection.putheader(name, value)
            if request.body or "content-length" in request.headers:
                connection.putheader("Content-Length", str(len(request.body)))
            connection.endheaders(request.body)
            with connection.getresponse() as response:
                body = response.read(bounds.MAX_BODY_BYTES + 1)
                _check_size(body)
                if response.length:  # given a size, `read` does not report an early end
                    raise http.client.IncompleteRead(body, response.length)
        headers = [
            (name, self._relocate(value, request) if name.lower() == "location" else value)
            for name, value in end_to_end(response.getheaders())
        ]
        if request.method == "HEAD" and (length := response.getheader("Content-Length")):
            headers.append(("Content-Length", length))
        return Answer(response.status, headers, body)

    def _relocate(self, location: str, request: Request) -> str:
        """A redirect to the fake's own address would lead the client around the check."""
        host = request.headers.get("host", "")
        ours = f"{request.scheme}://{host}"
        for theirs, replacement in (
            (self._origin, ours),
            (f"http://{host}", ours),
            (ours, ours),
            ("", ""),
        ):
            rest = location.removeprefix(theirs + self._prefix)
            if rest != location and rest[:1] in ("/", "?", "#", ""):
                return f"{replacement}/{rest.removeprefix('/')}"
        return location
