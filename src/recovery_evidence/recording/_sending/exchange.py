"""One request, from the client that takes it down to the wire that sends it.

A request passes several wrappers, as from requests through urllib3 to `http.client`. The outermost
one knows the body and the client's own hooks, and the innermost one sees the first byte and each
resend. Every one of them calls `begin`, and then reports to what it got in the same way:

    with sending:                     # an exception here is the request's failure
        sending.mark_at_once(...)     # if what follows may send without our seeing
        sending.first_byte(...)       # if this wrapper is the wire, once it has connected
        response = send()
        sending.answered(...)

The outermost wrapper gets an `Exchange`, and the others get a `Joined` that feeds it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Self
from urllib.parse import unquote, urljoin

from ... import Cause
from .._attempt.attempt import standing_cover
from .._context import in_lookup, innermost, is_unseen, put_back
from .._errors import AttemptSealedError
from .book import Book
from .hop import Hop, Sender
from .ledger import note_stray_write
from .places import Place, find_place
from .request import HeaderPairs, Headers, Identity, Request, Response, is_write
from .rules import HookName, Rules

_current: ContextVar["Exchange | None"] = ContextVar("recovery_evidence.exchange", default=None)
_call: ContextVar["ClientCall | None"] = ContextVar("recovery_evidence.call", default=None)

_SENT_AGAIN = Cause(name="SentAgainByTheClient")
_NO_RULES = Rules()


def begin(
    method: str,
    target: str,
    make_exchange: "Callable[[Place | None], Exchange]",
    *,
    is_watched: bool = False,
) -> "Exchange | Joined | None":
    """`target` is the request's path or URL. None means that the wrapper has nothing to do."""
    if (joined := join(method, target)) is not None:
        return joined
    place = find_place()
    return make_exchange(place) if place is not None or is_watched else None


def join(method: str, target: str) -> "Joined | None":
    """The exchange that an outer wrapper has opened for this very request, if there is one."""
    outer = _current.get()
    return Joined(outer) if outer is not None and outer.is_for(method, target) else None


class Exchange:
    """Making one asks the hooks and the ledger, and raises if the request must not go.

    `client` holds a watched client's hooks, and `subject` is the request as those take it.
    `stream` is a streamed body or its fields, and `identity` is for a library that makes its own.
    `past_connecting` are the library's errors that can come only after it has connected.
    """

    sender = Sender.CODE

    def __init__(
        self,
        place: Place | None,
        request: Request,
        *,
        client: Rules | None = None,
        subject: object = None,
        stream: object = None,
        identity: Identity | None = None,
        past_connecting: tuple[type[BaseException], ...] = (),
    ) -> None:
        self.request = request
        self.hop: Hop | None = None  # a request that belongs to no attempt has none
        self._last_admitted: Hop | None = None  # it stays when a resend is refused
        self._place = place
        self._client = client
        self._subject = subject
        self._past_connecting = past_connecting
        self._rules = (place.ledger.rules if place and self._is_http else None) or _NO_RULES
        self._context = innermost.get()
        self._is_open = self._is_for_lookup = self._hides_resends = self._has_seen_wire = False
        self._has_seen_first_byte = False
        self._heard: tuple[int, Headers] | None = None
        try:
            if self._ask("harmless") and not self._is_more_than_itself():
                return
        except Exception:
            if place is not None:  # the request is not sent, and an SDK may swallow this error
                place.ledger.note(Book.note_refused, self._new_hop(place, Identity.of(request)))
            raise
        if place is None:
            # Inside an attempt, a logging handler or a refresh of credentials may use the client.
            self._is_for_lookup = not (is_unseen() and self._context is not None)
            self._require_lookup()
        else:
            self._admit(place, identity or Identity.of(request, stream))
            ClientCall.note(self)

    def _is_more_than_itself(self) -> bool:
        """What follows an upgrade passes no wrapper, and a write's redirect is a part of it."""
        place, request = self._place, self.request
        return "upgrade" in request.headers or bool(place and place.ledger.book.leads_to(request))

    @property
    def _is_http(self) -> bool:
        return not self.request.url.startswith("smtp:")

    def is_for(self, method: str, target: str) -> bool:
        """A transport may send a request of its own, as for a token, while ours is open."""
        if not self._is_open or self._context is not innermost.get():
            return False
        if method == "CONNECT" != self.request.method:  # a proxy's tunnel, which makes no mark
            self._has_seen_wire = True
        path = target.partition("?")[0].partition("#")[0]
        if not path.startswith("/"):
            path = "/" + path.partition("://")[2].partition("/")[2]
        return method.upper() == self.request.method and unquote(path) == unquote(self.request.path)

    def __enter__(self) -> Self:
        self._around, self._is_open = _current.get(), True
        _current.set(self)
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self._is_open, self._subject = False, None
        put_back(_current, self, self._around)
        if error is None:
            return
        heard, hop = self._heard, self.hop
        if heard is not None and heard[0] >= 400 and hop is not None and hop.status is None:
            self.answered(heard[0], heard[1].items())  # the client's own retries have run out
        else:
            self.failed(error)

    # The hooks. A watched client's own go first.

    def _ask(self, name: HookName) -> bool | None:
        """None if nobody has given this hook."""
        if self._client is not None and getattr(self._client, name) is not None:
            return self._client.ask(name, self._subject)
        return None if getattr(self._rules, name) is None else self._rules.ask(name, self.request)

    def _is_not_processed(self, status: int, headers: Headers, subject: object) -> bool:
        if self._hides_resends or status < 200:  # an answer speaks for the last send alone
            return False
        if self._client is not None and self._client.not_processed is not None:
            return subject is not None and self._client.ask("not_processed", subject)
        if self._rules.not_processed is None:
            return False
        response = Response(status=status, headers=headers, request=self.request)
        return self._rules.ask("not_processed", response)

    # Before it leaves.

    def _new_hop(self, place: Place, identity: Identity) -> Hop:
        return Hop(
            identity=identity,
            host=self.request.host,
            is_write=is_write(self.request),
            sender=self.sender,
            stops_on_doubt=(self._client or self._rules).stop_on_doubt,
            thread=place.thread,
        )

    def _admit(self, place: Place, identity: Identity) -> None:
        ledger, hop, self.hop = place.ledger, self._new_hop(place, identity), None
        if obstacles := ledger.admit(hop):
            try:
                self._require_repeatable(place, hop, obstacles)
            except BaseException:
                ledger.note(Book.note_refused, hop)
                raise
            hop.is_allowed_repeat = True
            ledger.note(Book.note_begun, hop)
        self.hop = self._last_admitted = hop
        if self._is_too_late(place, hop):
            refusal = _sealed(ledger.owner.plan.name)
            self.failed(refusal)
            raise refusal

    def _require_repeatable(self, place: Place, hop: Hop, obstacles: list[Hop]) -> None:
        ours, answer = hop.identity, self._ask("repeatable")
        has_same_key = ours.key is not None and any(
            ours.key == each.identity.key and ours.may_be_twin_of(each.identity)
            for each in obstacles
        )
        if answer or (answer is None and (has_same_key or not hop.is_write)):
            return
        earlier, owner = obstacles[0], place.ledger.owner
        if place.thread is None and (earlier.failure or earlier.status):
            owner.note_hidden_failure(earlier.failure or Cause(name=f"HTTP {earlier.status}"))
        raise AttemptSealedError(
            f"a request was not sent, since it could repeat an earlier one that may have acted "
            f"({earlier}). If that one only reads, say so with `harmless`. If this one may be "
            "sent twice, say so with `repeatable`",
            owner.plan.name,
        )

    def _is_too_late(self, place: Place, hop: Hop) -> bool:
        """An attempt that is over may be retried, so its leftover work must have no effect."""
        ledger = place.ledger
        is_over = ledger.owner.is_sealed and place.thread is None and not ledger.is_completing
        return is_over and (hop.is_write or self._is_promised(place))

    def _require_lookup(self) -> None:
        # A lookup can leave a task behind that is still connecting when the hook returns. By then
        # the hook's answer has been acted on, so that request must not go.
        if self._is_for_lookup and not in_lookup():
            raise AttemptSealedError(
                "a watched client sent nothing, as no attempt is open in this context; open one, "
                "or exempt the request with `harmless`"
            )

    async def mark_at_once(self, *, hides_resends: bool, blocking: bool) -> None:
        """For a transport that we do not know. If it may resend unseen, no answer refutes it."""
        self._hides_resends |= hides_resends
        await self._mark(blocking=blocking)

    async def first_byte(self, connection: object, *, blocking: bool) -> None:
        """If this raises, send nothing. The browser's relay needs the library's `connection`."""
        if self._has_seen_first_byte:
            self._begin_resend()
        self._has_seen_first_byte = True
        await self._mark(blocking=blocking)

    def _begin_resend(self) -> None:
        """Something between the outermost wrapper and the wire sends the request again."""
        if self._place is None or (last := self._last_admitted) is None:
            return
        heard, self._heard = self._heard, None
        if heard is not None and heard[0] >= 300:
            self.answered(heard[0], heard[1].items())
        else:  # a client that turns a success down has not got the whole of it
            self.failed(_SENT_AGAIN)
        self._admit(self._place, last.identity)

    async def _mark(self, *, blocking: bool) -> None:
        place, hop = self._place, self.hop
        if place is None or hop is None:
            self._require_lookup()
            return
        owner = place.ledger.owner
        if not hop.has_left and not owner.is_sealed and self._needs_mark(place, hop):
            try:
                await owner.mark(hop, is_weak=not self._proves_success(place), blocking=blocking)
            except AttemptSealedError:
                if not owner.is_sealed:  # another worker has taken the operation
                    raise
        # If the attempt ends in another thread just now, either it sees that this hop has left, or
        # the check below sees that it has ended.
        had_left, hop.has_left = hop.has_left, True
        if self._is_too_late(place, hop):
            hop.has_left = had_left
            raise _sealed(owner.plan.name)
        if hop.is_write and owner.is_sealed:
            owner.note_unmarked_effect()  # it still counts for the attempts around this one
        if hop.is_write and place.thread is not None:
            note_stray_write()  # a lasting worker may be doing another attempt's work

    def _needs_mark(self, place: Place, hop: Hop) -> bool:
        if self._is_promised(place):
            return True
        hop.cover = standing_cover(place.ledger.owner)
        return hop.is_write and hop.cover is None

    def _is_promised(self, place: Place) -> bool:
        """Whether the caller relies on this request's own mark, and so counts a read too."""
        return place.ledger.is_promised_every_effect or self._client is not None

    def _proves_success(self, place: Place) -> bool:
        return self._is_promised(place) and place.thread is None

    # After it has left.

    def answered(
        self, status: int, headers: HeaderPairs, *, subject: object = None, means: int | None = None
    ) -> None:
        """`subject` is what the client's own `not_processed` gets, and None if it is not asked.

        `means` is the status that the answer amounts to, for a server that does not use the usual.
        """
        place, hop = self._place, self.hop
        if place is None or hop is None or hop.failure is not None:
            return
        hop.status = status
        is_asked = (self._client or _NO_RULES).not_processed or self._rules.not_processed
        fields = Headers(headers if is_asked or 300 <= status < 400 else ())
        if not hop.has_left:
            self._note_left_unseen(place, hop)
        elif is_asked and self._is_not_processed(status, fields, subject):
            self.refute()
        location = _absolute(self.request.url, fields.get("location"))
        place.ledger.note(Book.note_answered, hop, means or status, location)

    def heard(self, status: int, headers: HeaderPairs) -> None:
        """The wire has an answer. It is judged by the outermost wrapper, or before a resend."""
        self._heard = (status, Headers(headers if status >= 300 else ()))

    def refute(self) -> None:
        if (
            self._place is not None
            and self.hop is not None
            and not self._place.ledger.owner.has_ended
        ):
            self._place.ledger.owner.refute(self.hop)
            self.hop.is_refuted = True

    def failed(self, failure: BaseException | Cause) -> None:
        """No whole answer came. This may follow `answered`, as when the body breaks."""
        place, hop = self._place, self.hop
        # A reader that stops early closes its generator, and a body left unread is no failure.
        if place is None or hop is None or isinstance(failure, GeneratorExit):
            return
        has_wire_failed_us = isinstance(failure, self._past_connecting) and not self._has_seen_wire
        if has_wire_failed_us and not hop.has_left:
            self._note_left_unseen(place, hop)
        if not isinstance(failure, Cause):
            failure = Cause.from_exception(failure, describe=place.ledger.owner.recorder.describe)
        place.ledger.note(Book.note_failed, hop, failure)

    def _note_left_unseen(self, place: Place, hop: Hop) -> None:
        """The library has sent by a way that passes none of our wrappers."""
        hop.has_left, owner = True, place.ledger.owner
        if self._needs_mark(place, hop) and not owner.has_ended:
            owner.note_unmarked_effect()

    def reading(self) -> "_NotingFailure":
        """Goes around each read of the body that comes after the `with` block."""
        return _NotingFailure(self)


class Joined:
    """An inner wrapper's part in an exchange. It may be one of several, if the client resends."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.mark_at_once = exchange.mark_at_once
        self.first_byte = exchange.first_byte

    def __enter__(self) -> Self:
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.failed(error)

    def answered(
        self, status: int, headers: HeaderPairs, *, subject: object = None, means: int | None = None
    ) -> None:
        self._exchange.heard(status, headers)

    def failed(self, failure: BaseException | Cause) -> None:
        # After a failure to connect, the client may try again with the same hop.
        if self._exchange._has_seen_first_byte:
            self._exchange.failed(failure)

    def reading(self) -> "_NotingFailure":
        return _NotingFailure(self)


Sending = Exchange | Joined


class _NotingFailure:
    # `contextlib.contextmanager` assigns to an exception that passes, which a frozen one refuses.

    def __init__(self, sending: Sending) -> None:
        self._sending = sending

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._sending.failed(error)


class ClientCall:
    """Goes around one call of a client, with its auth flow, its redirects and its response hooks.

    If one of those raises after a success, the caller gets no response, and an SDK takes that for a
    lost request.
    """

    def __enter__(self) -> None:
        self._last: Exchange | None = None
        self._around = _call.get()  # a hook may make a call of its own
        _call.set(self)

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        last, self._last = self._last, None
        put_back(_call, self, self._around)
        if error is not None and last and last.hop and (last.hop.status or 400) < 400:
            last.failed(error)

    @staticmethod
    def note(exchange: Exchange) -> None:
        call = _call.get()
        if call is not None and not (call._last and call._last._is_open):
            call._last = exchange


def _absolute(url: str, location: str | None) -> str | None:
    try:
        return None if location is None else urljoin(url, location)
    except ValueError:  # the client will not follow it either
        return None


def _sealed(operation: str) -> AttemptSealedError:
    message = "a request was not sent, since the attempt that it belongs to is over"
    return AttemptSealedError(message, operation)
