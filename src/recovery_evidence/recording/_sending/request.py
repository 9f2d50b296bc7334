"""A request and its response, whichever library made them, and what tells two requests apart."""

import re
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from io import BytesIO
from typing import NamedTuple, Self, final
from urllib.parse import unquote, urlsplit

import attrs
from typing_extensions import override

READ_METHODS = ("GET", "HEAD", "OPTIONS")

_GRANT_TYPE = re.compile(rb"(^|&)grant_type=")

HeaderPairs = Iterable[tuple[str | bytes, object]]


class Headers(Mapping[str, str]):
    """Ignores the case of names. The values of a repeated header are joined by commas."""

    def __init__(self, pairs: HeaderPairs) -> None:
        self._values: dict[str, str] = {}
        for raw_name, raw_value in pairs:
            name, value = _as_text(raw_name).lower(), _as_text(raw_value)
            self._values[name] = f"{self._values[name]}, {value}" if name in self._values else value

    @override
    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    @override
    def __len__(self) -> int:
        return len(self._values)


@final
@attrs.frozen(kw_only=True)
class Request:
    """An HTTP request, as the hooks of `http_rules` get it. Its `repr` holds no secret.

    Attributes:
        method: Such as `"POST"`.
        url: The whole URL, with its query.
        host: The host's name, in lower case and without the port.
        path: The path as it is sent, without the query.
        headers: The headers. Their names ignore case.
        body: The body, or None if it is streamed.
    """

    method: str
    url: str = attrs.field(repr=False)
    host: str
    path: str = attrs.field(repr=False)
    headers: Mapping[str, str] = attrs.field(repr=False)
    body: bytes | None = attrs.field(repr=False)


@final
@attrs.frozen(kw_only=True)
class Response:
    """The head of an HTTP response, as the `not_processed` hook of `http_rules` gets it.

    Attributes:
        status: Such as 429.
        headers: The headers. Their names ignore case.
        request: The request that it answers.
    """

    status: int
    headers: Mapping[str, str] = attrs.field(repr=False)
    request: Request


def make_request(method: str, url: object, headers: HeaderPairs, body: object) -> Request:
    """A body that is neither text nor bytes counts as streamed. Give `b""` for no body."""
    if isinstance(body, str):
        body = body.encode(errors="surrogatepass")
    parts = urlsplit(text := str(url))
    return Request(
        method=method.upper(),
        url=text,
        host=parts.hostname or "",
        path=parts.path or "/",
        headers=Headers(headers),
        body=bytes(body) if isinstance(body, (bytes, bytearray, memoryview)) else None,
    )


def is_write(request: Request) -> bool:
    """Asking for an OAuth token is a POST, but a second one does no harm."""
    if request.method in READ_METHODS:
        return False
    is_form = "x-www-form-urlencoded" in request.headers.get("content-type", "")
    return not (is_form and request.body and _GRANT_TYPE.search(request.body))


class Identity(NamedTuple):
    """What is kept of a request, to tell whether a later one is the same."""

    method: str
    origin: str
    path: str
    query: str
    content: bytes | str | None
    """The body's digest. For a stream, it is the length, if known, and what is in memory of it."""
    key: str | None
    """An idempotency key. The server is trusted to act once for each."""

    @classmethod
    def of(cls, request: Request, stream: object = None) -> Self:
        """`stream` is a streamed body, or the fields from which it is made."""
        url, content = urlsplit(request.url), _content(request)
        if isinstance(content, str) and (parts := list(_parts_in_memory(stream))):
            content += " " + sha256(b"".join(sha256(each).digest() for each in parts)).hexdigest()
        key = request.headers.get("idempotency-key", "").strip() or None
        origin, path, query = f"{url.scheme}://{url.netloc}", request.path, url.query
        return cls(request.method, origin, unquote(path), unquote(query), content, key)

    @property
    def twin(self) -> object:
        """Equal for two sends of the same request to the same host."""
        return self[:5]

    def may_be_twin_of(self, other: Self) -> bool:
        """For a request that is in doubt, any streamed body is taken to be the same one."""
        is_comparable = isinstance(self.content, bytes) and isinstance(other.content, bytes)
        return self[:4] == other[:4] and (self.content == other.content or not is_comparable)

    def shares_path_with(self, other: Self) -> bool:
        return self[:3] == other[:3]


def _content(request: Request) -> bytes | str | None:
    if request.body is None:
        return request.headers.get("content-length")
    body, content_type = request.body, request.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/"):
        # The parts get a new random boundary each time that the body is built.
        boundary = content_type.partition("boundary=")[2].partition(";")[0].strip('" ').encode()
        if not boundary or boundary not in body:
            return str(len(body))
        body = body.replace(boundary, b"")
    return sha256(body).digest()


def _parts_in_memory(stream: object) -> Iterator[bytes]:
    """A file or a generator cannot be read twice, so it gives nothing."""
    if isinstance(stream, (bytes, str)):
        yield stream if isinstance(stream, bytes) else stream.encode(errors="surrogatepass")
    elif isinstance(stream, BytesIO) and not stream.closed:
        yield stream.getvalue()
    elif isinstance(stream, (list, tuple, dict)):
        for part in stream.items() if isinstance(stream, dict) else stream:
            yield from _parts_in_memory(part)


def _as_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
