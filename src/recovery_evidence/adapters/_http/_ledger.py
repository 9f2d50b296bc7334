"""What one attempt remembers of its requests, whichever watched clients sent them."""

import threading
import weakref
from contextlib import suppress
from contextvars import ContextVar, Token
from hashlib import sha256
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from ... import Cause
from ..._bounds import MAX_REQUESTS_IN_DOUBT
from ..._locking import locked
from ...recording import Attempt, AttemptSealedError


class Outgoing(NamedTuple):
    """The parts of a request that tell whether another one repeats it."""

    method: str
    url: object
    body: bytes | str | None  # None cannot be compared, and so equals every body
    key: bytes | str | None  # the server is trusted to act once for each key
    upgrades: bool

    @classmethod
    def of(cls, method: str, url: object, headers: Any, body: object) -> Self:
        """Headers are looked up in lower case. Any body but text or bytes counts as a stream."""
        # A multipart body gets a new random boundary each time that it is built.
        is_multipart = _as_bytes(headers.get("content-type", ""))[:10].lower() == b"multipart/"
        comparable = body if isinstance(body, (bytes, str)) and not is_multipart else None
        return cls(method, url, comparable, headers.get("idempotency-key"), "upgrade" in headers)


class _Digests(NamedTuple):
    """All that is kept of a request, so that its size and its secrets do not matter."""

    target: bytes
    body: bytes | None
    key: bytes | None

    @classmethod
    def of(cls, request: Outgoing) -> Self:
        url = urlsplit(str(request.url))
        target = f"{request.method} {url.scheme}://{url.netloc}{url.path or '/'}?{url.query}"
        body = None if request.body is None else _digest(request.body)
        key = _as_bytes(request.key or "").strip()
        return cls(_digest(target), body, _digest(key) if key else None)


class Repeat(NamedTuple):
    """How the earlier request ended, and whether this one carries the same key."""

    ending: str
    failure: Cause | BaseException
    has_same_key: bool


class Ledger:
    """A request counts for its own attempt and for the attempts around it.

    Attempts side by side are separate operations, so one's requests never repeat the other's.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.in_flight: set[object] = set()
        self.astray: set[object] = set()  # requests that may have left past our hook
        self.saw_request = False
        self.has_warned = False
        self.has_succeeded = False
        self._attempt = weakref.ref(attempt)
        self._token: Token[Ledger | None] | None = None  # while a watcher has it open
        self._doubts: dict[str, _Doubts] = {}  # "own" and "inner", each once there is one
        self._outers: tuple[Ledger, ...] = ()
        if (around := _innermost.get()) is not None:
            self._outers = tuple(each for each in (around, *around._outers) if each._is_live())

    @classmethod
    def of(cls, attempt: Attempt) -> "Ledger":
        """A client also marks attempts that were not given its watcher, so any can have one."""
        return _ledgers.get(attempt) or _ledgers.setdefault(attempt, cls(attempt))

    def open(self) -> bool:
        """True for the attempt's first watcher alone. It exits last, and must call `close`."""
        if self._token is not None:
            return False
        self._token = _innermost.set(self)
        return True

    def close(self) -> None:
        token, self._token, self._doubts = self._token, None, {}
        assert token is not None
        with suppress(ValueError):  # a generator may end its block in another context
            _innermost.reset(token)

    def _is_live(self) -> bool:
        """A signal's exception can skip `close`, so we ask the attempt itself."""
        if (attempt := self._attempt()) is not None:
            with suppress(AttemptSealedError):
                attempt.report()  # which reports nothing, and raises once it has ended
                return True
        return False

    def note_request(self) -> None:
        for ledger in (self, *self._outers):
            ledger.saw_request = True

    def doubt(self, request: Outgoing, failure: Cause | BaseException) -> None:
        digests = _Digests.of(request)
        cause = failure if isinstance(failure, Cause) else Cause.from_exception(failure)
        for ledger in (self, *self._outers):
            doubts = ledger._doubts.setdefault("own" if ledger is self else "inner", _Doubts())
            # An exception's frames hold the attempt, which only `close` would then let go.
            doubts.add(digests, cause, failure if ledger._token else cause)

    def find_repeat(self, request: Outgoing) -> Repeat | None:
        books = list(self._doubts.values())
        for outer in self._outers:
            if "own" in outer._doubts:
                books.append(outer._doubts["own"])
        if not books:
            return None  # the usual case, in which nothing is hashed
        digests = _Digests.of(request)
        found = [repeat for doubts in books if (repeat := doubts.find(digests))]
        return max(found, key=lambda repeat: repeat.has_same_key, default=None)


class _Doubts:
    """Requests that may have acted, and then failed."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._causes: dict[bytes, dict[_Digests, Cause]] = {}  # by target
        self._overflow: Cause | None = None
        # An exception holds its frames, and their bodies, so only the last one is kept whole.
        self._latest: tuple[_Digests, Cause | BaseException] | None = None
        self._count = 0

    @locked
    def add(self, request: _Digests, cause: Cause, failure: Cause | BaseException) -> None:
        if request in self._causes.get(request.target, ()):
            return
        if self._count >= MAX_REQUESTS_IN_DOUBT:
            self._overflow = self._overflow or cause
        else:
            self._count += 1
            self._causes.setdefault(request.target, {})[request] = cause
            self._latest = (request, failure)

    @locked
    def find(self, request: _Digests) -> Repeat | None:
        same = {
            earlier: cause
            for earlier, cause in self._causes.get(request.target, {}).items()
            if earlier.body == request.body or None in (earlier.body, request.body)
        }
        if same:
            first, cause = next(iter(same.items()))
            failure = self._latest[1] if self._latest and self._latest[0] == first else cause
            has_same_key = request.key is not None and any(each.key == request.key for each in same)
            return Repeat(f"an earlier one that ended in {cause.name}", failure, has_same_key)
        if self._overflow is None:
            return None
        ending = f"one of over {MAX_REQUESTS_IN_DOUBT} that failed, which is too many to tell apart"
        return Repeat(ending, self._overflow, has_same_key=False)


_ledgers: weakref.WeakKeyDictionary[Attempt, Ledger] = weakref.WeakKeyDictionary()
_innermost: ContextVar[Ledger | None] = ContextVar("recovery_evidence.ledger", default=None)


def _as_bytes(text: bytes | str) -> bytes:
    return text if isinstance(text, bytes) else str(text).encode(errors="surrogatepass")


def _digest(text: bytes | str) -> bytes:
    return sha256(_as_bytes(text)).digest()
