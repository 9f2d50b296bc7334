"""What one attempt remembers of its requests, whichever watched clients sent them.

A request is *in doubt* if its mark stands and it failed, so that it may or may not have acted.
A browser page's write is also in doubt while it is unanswered.
A later request *repeats* it if it has the same method, URL and body.
"""

import threading
import weakref
from typing import NamedTuple

from ... import Cause
from ..._bounds import MAX_REQUESTS_IN_DOUBT, MAX_UNFOLLOWED_REDIRECTS
from ..._locking import locked
from ...recording import Attempt
from ...recording._for_adapters import attempts_around, has_ended
from ._outgoing import Digests, Outgoing


class Earlier(NamedTuple):
    """An earlier request that may have acted, and so stands in the way of a new one."""

    description: str
    failure: Cause | BaseException
    has_same_key: bool = False


class _Unanswered(NamedTuple):
    request: Digests
    is_write: bool
    stops: bool


_NO_ANSWER = Earlier("an earlier one that has no answer yet", Cause(name="NoAnswerYet"))


class Ledger:
    """A request counts for its own attempt and for the attempts around it.

    Attempts side by side are separate operations, so one's requests never repeat the other's.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.in_flight: set[object] = set()  # hops that are still being sent
        self.unaccounted: set[object] = set()  # hops that may have left past our hook
        self.is_open = False  # from the entry of the attempt's first HTTP watcher to its exit
        self.has_succeeded = False
        self.has_watched_clients = False  # the attempt was given `watched_clients`

        # These only decide which warnings are logged.
        self.saw_request = False
        self.tried_write = False
        self.settled_write = False  # a write was answered with a success or a decline
        self.has_warned_of_repeat = False

        self._books: dict[str, _Book] = {}  # "own" and "inner", each once it has an entry
        self._outers: list[Ledger] = []
        for outer in attempts_around(attempt):
            if not has_ended(outer):
                self._outers.append(Ledger.of(outer))

    @classmethod
    def of(cls, attempt: Attempt) -> "Ledger":
        """A client also marks attempts that were not given its watcher, so any can have one."""
        return _ledgers.get(attempt) or _ledgers.setdefault(attempt, cls(attempt))

    def open(self) -> bool:
        """True for the attempt's first watcher alone. It exits last, and must call `close`."""
        was_open, self.is_open = self.is_open, True
        return not was_open

    def close(self) -> None:
        self.is_open, self._books = False, {}

    @property
    def is_under_watched_clients(self) -> bool:
        return any(ledger.has_watched_clients for ledger in (self, *self._outers))

    # What hops write.

    def note_request(self) -> None:
        for ledger in (self, *self._outers):
            ledger.saw_request = True

    def note_tried_write(self) -> None:
        for ledger in (self, *self._outers):
            ledger.tried_write = True

    def note_settled_write(self) -> None:
        for ledger in (self, *self._outers):
            ledger.settled_write = True

    def doubt(self, request: Outgoing, failure: Cause | BaseException, *, stops: bool) -> None:
        """`stops` is the `stop_on_doubt` of the client that sent the request."""
        digests = Digests.of(request)
        cause = failure if isinstance(failure, Cause) else Cause.from_exception(failure)
        for ledger, book in self._books_to_write():
            # An exception's frames hold the attempt, and only `close` would let go of them.
            book.add_doubt(digests, cause, failure if ledger.is_open else cause, stops)

    def note_redirect(self, ticket: object, request: Outgoing, status: int) -> None:
        """Remember a write that was answered with a redirect, until that is followed."""
        digests, cause = Digests.of(request), Cause(name=f"HTTP {status}")
        for _, book in self._books_to_write():
            book.add_redirect(ticket, digests, cause)

    def forget_redirect(self, ticket: object) -> None:
        for _, book in self._books_to_write():
            book.remove_redirect(ticket)

    def note_unanswered(self, ticket: object, request: Outgoing, *, stops: bool) -> None:
        """Hold a page's request in doubt until `forget_unanswered`."""
        entry = _Unanswered(Digests.of(request), request.is_write, stops)
        for _, book in self._books_to_write():
            book.unanswered[ticket] = entry

    def forget_unanswered(self, ticket: object) -> None:
        for _, book in self._books_to_write():
            book.unanswered.pop(ticket, None)

    def _books_to_write(self) -> "list[tuple[Ledger, _Book]]":
        return [
            (ledger, ledger._books.setdefault("own" if ledger is self else "inner", _Book()))
            for ledger in (self, *self._outers)
        ]

    # What hops ask.

    @property
    def may_bar_requests(self) -> bool:
        """False in the usual case, where nothing has gone wrong and no attempt is around."""
        return bool(self._books or self._outers)

    def find_repeated(self, request: Outgoing) -> Earlier | None:
        """The request that this one would repeat. One with the same key is preferred."""
        books = self._books_to_read()
        if not books:
            return None  # so that a large body is not hashed for nothing
        digests = Digests.of(request)
        found = [earlier for book in books for earlier in book.find(digests)]
        return max(found, key=lambda earlier: earlier.has_same_key, default=None)

    def find_stopping_doubt(self, *, stops: bool) -> Earlier | None:
        """A request in doubt that bars every write, if either client has `stop_on_doubt`."""
        for book in self._books_to_read():
            if (cause := book.first_doubt if stops else book.first_stopping_doubt) is not None:
                return Earlier(f"an earlier one that ended in {cause.name}", cause)
            if any(
                each.is_write and (stops or each.stops) for each in book.unanswered.copy().values()
            ):
                return _NO_ANSWER
        return None

    def _books_to_read(self) -> "list[_Book]":
        books = list(self._books.values())
        for outer in self._outers:
            if (book := outer._books.get("own")) is not None:
                books.append(book)
        return books


class _Book:
    """The requests in doubt, and the writes whose redirect nobody has followed."""

    def __init__(self) -> None:
        self.first_doubt: Cause | None = None
        self.first_stopping_doubt: Cause | None = None  # from a client with `stop_on_doubt`
        self.unanswered: dict[object, _Unanswered] = {}  # by ticket
        self._lock = threading.RLock()
        self._doubts: dict[bytes, dict[Digests, Cause]] = {}  # by target
        self._count = 0
        self._overflow: Cause | None = None
        # An exception holds its frames, and their bodies, so only the last one is kept whole.
        self._latest: tuple[Digests, Cause | BaseException] | None = None
        self._redirects: dict[object, tuple[Digests, Cause]] = {}  # by ticket, the oldest first

    @locked
    def add_doubt(
        self, request: Digests, cause: Cause, failure: Cause | BaseException, stops: bool
    ) -> None:
        self.first_doubt = self.first_doubt or cause
        if stops:
            self.first_stopping_doubt = self.first_stopping_doubt or cause
        if request in self._doubts.get(request.target, ()):
            return
        if self._count >= MAX_REQUESTS_IN_DOUBT:
            self._overflow = self._overflow or cause
        else:
            self._count += 1
            self._doubts.setdefault(request.target, {})[request] = cause
            self._latest = (request, failure)

    @locked
    def add_redirect(self, ticket: object, request: Digests, cause: Cause) -> None:
        self._redirects[ticket] = (request, cause)
        if len(self._redirects) > MAX_UNFOLLOWED_REDIRECTS:
            del self._redirects[next(iter(self._redirects))]

    @locked
    def remove_redirect(self, ticket: object) -> None:
        self._redirects.pop(ticket, None)

    @locked
    def find(self, request: Digests) -> list[Earlier]:
        """Every entry that the request would repeat, the oldest doubt first."""
        same = [
            (earlier, cause)
            for earlier, cause in self._doubts.get(request.target, {}).items()
            if request.may_equal(earlier)
        ]
        if not same and self._overflow is not None:
            many = f"one of over {MAX_REQUESTS_IN_DOUBT} that failed, too many to tell apart"
            return [Earlier(many, self._overflow)]
        # A redirect is no failure, so it bars only a body that is known to be the same.
        same += [
            (earlier, cause)
            for earlier, cause in self._redirects.values()
            if earlier.target == request.target and earlier.body == request.body
        ]
        return [
            Earlier(
                f"an earlier one that ended in {cause.name}",
                self._latest[1] if self._latest and self._latest[0] == earlier else cause,
                has_same_key=request.shares_key(earlier),
            )
            for earlier, cause in same
        ] + self._find_unanswered(request)

    def _find_unanswered(self, request: Digests) -> list[Earlier]:
        return [
            _NO_ANSWER._replace(has_same_key=request.shares_key(earlier))
            for earlier, _, _ in self.unanswered.copy().values()
            if request.may_equal(earlier)
        ]


_ledgers: weakref.WeakKeyDictionary[Attempt, Ledger] = weakref.WeakKeyDictionary()
