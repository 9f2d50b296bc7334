"""How one attempt's hops have ended. The ledger holds its lock around every call.

- A hop has *failed* if it never left, got no whole answer, or got a status that asks for another
  try. Any other 4xx is a *decline*, which settles the request.
- A failure is *mended* by a later hop with the same method, path, query and body, at any host.
  That hop is then judged in its turn.
- A hop is *in doubt* if it failed in a way that leaves open whether it acted. The doubt lasts until
  a repeat that was allowed has succeeded or was declined, or until its mark is taken back.
"""

from collections import deque
from collections.abc import Collection, Iterator
from urllib.parse import unquote, urlsplit

from ... import Cause
from ..._util.bounds import MAX_REMEMBERED_REQUESTS, MAX_REQUESTS_IN_DOUBT
from .hop import Hop, Sender, next_moment
from .request import READ_METHODS, Identity, Request

_CHALLENGES = (401, 407)  # the next send has other credentials, which may be in its body
_TRY_LATER = (*_CHALLENGES, 403, 425, 429)
_MOVED = (301, 307, 308)  # a write is not done until it has gone to the new place
_SEE_OTHER = (301, 302, 303)  # a server may answer so after it has acted
_KEY_IS_BUSY = 409  # the first send is still being worked on, so its doubt remains

# Past a table's bound, hops share this key. Nothing mends it, and it is every write's twin.
_TOO_MANY = object()


class Book:
    def __init__(self) -> None:
        self.unanswered: dict[object, set[Hop]] = {}  # by twin
        self.last: Hop | None = None
        self.last_write: Hop | None = None
        self._successes: dict[object, Hop] = {}  # writes, by what they sent to any host
        self._latest_successes: deque[Hop] = deque(maxlen=MAX_REMEMBERED_REQUESTS)
        self._first_sends: dict[object, int] = {}  # the moment, by route
        self._failures: dict[object, Hop] = {}  # by what would mend them, the latest last
        self._doubts: dict[object, list[Hop]] = {}  # the same
        self._redirects: dict[object, Hop] = {}  # writes, by the place to which they lead
        self._last_page_write: Hop | None = None
        self._has_page_succeeded = False

    # What happens to a hop.

    def note_begun(self, hop: Hop) -> None:
        self.unanswered.setdefault(hop.identity.twin, set()).add(hop)
        if hop.thread is None or self.last is None:
            self.last = hop
        if not hop.is_write:
            hop.redirected_write = self._redirects.get((hop.identity.path, hop.identity.query))
        elif hop.sender is not Sender.CODE:
            self._last_page_write = hop
        if hop.sender is Sender.CODE:
            self._note_resend(hop)

    def _note_resend(self, hop: Hop) -> None:
        """A loop that starts over can mend the failure before it comes to its earlier writes.

        A batch that went on past a failed write sends that one again first. And in "read, write,
        read", the first read of the new round mends the last one of the old.
        """
        route = _route(hop.identity)
        first_send = self._first_sends.setdefault(_bounded(self._first_sends, route), hop.began)
        failed = self._failures.get(route)
        if failed is None or failed.status in _MOVED or failed.thread is not None:
            return
        if failed.is_write or first_send < failed.began:
            while self._latest_successes and self._latest_successes[-1].began > first_send:
                success = self._latest_successes.pop()
                is_in_batch = failed.is_write and success.began > failed.began
                if _route(success.identity) != route:
                    success.is_behind_a_restart = is_in_batch or not success.is_poll

    def note_refused(self, hop: Hop) -> None:
        """The hop was never let in, so it mends nothing. Its work is still to be done."""
        if hop.is_write:
            self._add_failure(hop, _route(hop.identity))

    def note_answered(self, hop: Hop, status: int, location: str | None) -> None:
        """`status` is what the answer amounts to, and `location` is where it leads."""
        self._close(hop)
        if status == 308 and location is None:  # Google's uploads answer each chunk in this way
            status = 200
        identity, route = hop.identity, _route(hop.identity)
        is_doubtful = status == 408 or status >= 500
        if is_doubtful or status in _TRY_LATER or (hop.is_refuted and status < 400):
            self._add_failure(hop, _any_body(identity) if status in _CHALLENGES else route)
        elif hop.is_write and status in _MOVED:
            self._add_failure(hop, _route(_moved(identity, location)))
        elif hop.is_allowed_repeat and status != _KEY_IS_BUSY:
            self._end_doubts(hop, route)
        if is_doubtful or (status >= 400 and hop.redirected_write):
            self._add_doubt(hop)
        elif hop.may_have_acted or hop.redirected_write:
            self._note_success(hop, status, location)

    def note_failed(self, hop: Hop, cause: Cause, *, mended_by_any_body: bool = False) -> None:
        """No whole answer came. This may follow `note_answered`, as when the body breaks."""
        hop.failure = hop.failure or cause
        self._close(hop)
        self._add_failure(hop, (_any_body if mended_by_any_body else _route)(hop.identity))
        self._add_doubt(hop)

    def _close(self, hop: Hop) -> None:
        twins = self.unanswered.get(hop.identity.twin, set())
        twins.discard(hop)
        if not twins:
            self.unanswered.pop(hop.identity.twin, None)
        if hop.is_write and hop.may_have_acted:
            self.last_write = hop
        for key in (_route(hop.identity), _any_body(hop.identity)):
            earlier = self._failures.get(key)
            if earlier is not None and earlier.failed_at < hop.began:
                del self._failures[key]
                if earlier.thread is None:  # the attempt's own work stays its own
                    hop.thread = None

    def _note_success(self, hop: Hop, status: int, location: str | None) -> None:
        if hop.is_write and (status < 300 or status in _SEE_OTHER):
            hop.is_poll = _at_any_host(hop.identity) in self._successes
            self._successes[_bounded(self._successes, _at_any_host(hop.identity))] = hop
            self._latest_successes.append(hop)
            self._has_page_succeeded |= hop.sender is not Sender.CODE and status not in _MOVED
        # If the read that follows fails, the client's whole call fails, and an SDK starts again
        # with the write.
        write = hop if hop.is_write and status in _SEE_OTHER else hop.redirected_write
        if write is not None and location is not None and 300 <= status < 400:
            target = _moved(hop.identity, location)
            self._redirects[_bounded(self._redirects, (target.path, target.query))] = write

    def _add_failure(self, hop: Hop, key: object) -> None:
        key = _bounded(self._failures, key)
        # Two hops can have one key, and then the one that would fail the attempt's end is kept.
        earlier = self._failures.pop(key, hop)
        kept = self._failures[key] = hop if _is_own_write(hop) else earlier
        kept.failed_at = hop.failed_at = next_moment()

    def _end_doubts(self, repeat: Hop, route: object) -> None:
        remaining = [
            doubt
            for doubt in self._doubts.pop(route, ())
            if doubt.failed_at > repeat.began or doubt.identity.key != repeat.identity.key
        ]
        if remaining:
            self._doubts[route] = remaining

    def _add_doubt(self, hop: Hop) -> None:
        if (hop.redirected_write or hop).may_have_acted:
            key = _route(hop.identity)
            # A write's doubt must never be lost, so reads leave half of the room to writes.
            if hop.is_write or hop.redirected_write:
                key = _bounded(self._doubts, key, MAX_REQUESTS_IN_DOUBT)
            elif len(self._doubts) >= MAX_REQUESTS_IN_DOUBT // 2:
                return
            others = [each for each in self._doubts.get(key, ()) if _adds_to(each, hop)]
            self._doubts[key] = [*others[:MAX_REQUESTS_IN_DOUBT], hop]

    # What stands in the way of a new hop.

    def leads_to(self, request: Request) -> bool:
        """Whether a write was redirected to this read. It needs no lock."""
        if not self._redirects or request.method not in READ_METHODS:
            return False
        identity = Identity.of(request)
        return (identity.path, identity.query) in self._redirects

    def find_obstacles(self, hop: Hop) -> Iterator[Hop]:
        """The earlier hops that this one may repeat, or whose doubt stops it."""
        for key, doubts in self._doubts.items():
            for doubt in filter(_is_in_doubt, doubts):
                if hop.identity.may_be_twin_of(doubt.identity):
                    yield doubt
                elif hop.is_write and (key is _TOO_MANY or _stops(doubt, hop)):
                    yield doubt.redirected_write or doubt
        if hop.is_write:
            yield from self.unanswered.get(hop.identity.twin, ())
            success = self.find_success(hop)
            is_redirected = success is not None and success.status in _SEE_OTHER
            if success and is_redirected and success.identity.origin == hop.identity.origin:
                yield success

    def find_success(self, hop: Hop) -> Hop | None:
        success = self._successes.get(_at_any_host(hop.identity)) or self._successes.get(_TOO_MANY)
        return success if success is not None and success.may_have_acted else None

    def has_failed_since(self, success: Hop, hop: Hop) -> bool:
        """Whether a failure followed `success` that `hop` does not mend, as in a restarted loop."""
        if success.is_behind_a_restart:
            return True
        route = _route(hop.identity)
        for key, failed in reversed(self._failures.items()):
            if failed.failed_at < success.began:
                break
            is_mended = route in (key, _route(failed.identity))
            if not is_mended and failed.sender is Sender.CODE and failed.binds(hop):
                return True
        return False

    # What the attempt's end asks.

    def standing_doubts(self) -> Iterator[Hop]:
        for doubts in self._doubts.values():
            yield from (each for each in doubts if each.is_write and _is_in_doubt(each))

    def find_undone(self) -> Hop | None:
        """A write of the attempt that is not known to be done."""
        unanswered = (hop for twins in self.unanswered.values() for hop in twins)
        for hop in (*self.standing_doubts(), *unanswered, *self._failures.values()):
            # If a request for a token has failed, an SDK never gets as far as its write.
            is_needed = hop.is_write or (hop.identity.method == "POST" and self.last_write is None)
            if is_needed and hop.sender is not Sender.PAGE and not hop.is_in_live_thread:
                return hop
        return None if self._has_page_succeeded else self._last_page_write


def _route(identity: Identity) -> object:
    """Two streams of unknown length may be anything, so only a key shows that they are the same."""
    content = identity.content or identity.key or object()
    return identity.method, identity.path, identity.query, content


def _at_any_host(identity: Identity) -> object:
    return identity.method, identity.path, identity.query, identity.content


def _any_body(identity: Identity) -> object:
    return identity.method, identity.path


def _moved(identity: Identity, location: str | None) -> Identity:
    """S3 names no location. Its client tries another host, with the same path."""
    if location is None:
        return identity
    url = urlsplit(location)
    return identity._replace(path=unquote(url.path) or "/", query=unquote(url.query))


def _bounded(table: Collection[object], key: object, most: int = MAX_REMEMBERED_REQUESTS) -> object:
    return key if key in table or len(table) < most else _TOO_MANY


def _is_own_write(hop: Hop) -> bool:
    return hop.is_write and hop.thread is None and hop.sender is not Sender.PAGE


def _is_in_doubt(hop: Hop) -> bool:
    return (hop.redirected_write or hop).may_have_acted


def _adds_to(earlier: Hop, hop: Hop) -> bool:
    """Whether an earlier doubt says something that this hop's doubt does not."""
    is_same = earlier.identity == hop.identity and earlier.cover is hop.cover
    return _is_in_doubt(earlier) and not (is_same and earlier.thread is hop.thread)


def _stops(doubt: Hop, hop: Hop) -> bool:
    """An SDK may sign its resend afresh, or word it anew, so it need not look like a repeat."""
    write = doubt.redirected_write or doubt
    if not (write.is_write and doubt.binds(hop) and (write.stops_on_doubt or hop.stops_on_doubt)):
        return False
    return write.sender is Sender.CODE or write.identity.shares_path_with(hop.identity)
