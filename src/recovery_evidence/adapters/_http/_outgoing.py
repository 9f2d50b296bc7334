"""A request as the ledger needs it, whichever library made it."""

import re
from collections.abc import Mapping
from hashlib import sha256
from types import MappingProxyType
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

READ_METHODS = ("GET", "HEAD", "OPTIONS")

# The SDKs of openai, anthropic and many others count their resends in `X-Stainless-Retry-Count`.
_RETRY_COUNTER = re.compile(rb"(.*-)?retry-(count|attempt|num|number)", re.IGNORECASE)
_ABOVE_ZERO = re.compile(rb"\s*0*[1-9][0-9]*\s*")


class Outgoing(NamedTuple):
    """The parts of a request that tell whether it repeats another."""

    method: str
    url: object
    body: bytes | str | None  # None cannot be compared, and so equals every body
    key: bytes | str | None  # the server is trusted to act once for each key
    upgrades: bool
    headers: Mapping[Any, Any] = MappingProxyType({})

    @classmethod
    def of(cls, method: str, url: object, headers: Any, body: object) -> Self:
        """Headers are looked up in lower case. Any body but text or bytes counts as a stream."""
        # A multipart body gets a new random boundary each time that it is built.
        is_multipart = _as_bytes(headers.get("content-type", ""))[:10].lower() == b"multipart/"
        comparable = body if isinstance(body, (bytes, str)) and not is_multipart else None
        key = headers.get("idempotency-key")
        return cls(method, url, comparable, key, "upgrade" in headers, headers)

    @property
    def is_write(self) -> bool:
        return self.method not in READ_METHODS

    @property
    def calls_itself_a_retry(self) -> bool:
        return any(
            _RETRY_COUNTER.fullmatch(_as_bytes(name)) and _ABOVE_ZERO.fullmatch(_as_bytes(value))
            for name, value in self.headers.items()
        )


class Digests(NamedTuple):
    """All that is kept of a request, so that its size and its secrets do not matter."""

    target: bytes  # the method and the URL
    body: bytes | None
    key: bytes | None

    @classmethod
    def of(cls, request: Outgoing) -> Self:
        url = urlsplit(str(request.url))
        target = f"{request.method} {url.scheme}://{url.netloc}{url.path or '/'}?{url.query}"
        body = None if request.body is None else _digest(request.body)
        key = _as_bytes(request.key or "").strip()
        return cls(_digest(target), body, _digest(key) if key else None)

    def may_equal(self, other: Self) -> bool:
        """A body that cannot be compared counts as the same as any other."""
        bodies = (self.body, other.body)
        return self.target == other.target and (self.body == other.body or None in bodies)

    def shares_key(self, other: Self) -> bool:
        return self.key is not None and self.key == other.key


def _as_bytes(text: bytes | str) -> bytes:
    return text if isinstance(text, bytes) else str(text).encode(errors="surrogatepass")


def _digest(text: bytes | str) -> bytes:
    return sha256(_as_bytes(text)).digest()
