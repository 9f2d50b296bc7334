"""The life of one request: admitted, marked, sent, and then answered or failed."""

from collections.abc import Iterator
from contextlib import ContextDecorator
from typing import NoReturn

from ... import Cause
from ...recording import Attempt, AttemptSealedError, Mark, current_attempt, require_attempt
from ...recording._for_adapters import refuses_repeats, set_first_cause
from ._ledger import Ledger, Outgoing, Repeat
from ._watcher import HttpWatcher, logger

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_SEE_OTHER = (301, 302, 303)  # unlike 307 and 308, these may follow a commit


class Hop:
    """One request on its way out. A redirect or an auth flow's next request is another hop.

    An adapter calls `before_first_byte`, and `mark` ahead of it where that call may never come.
    It ends every hop with `answered` or `failed`, and calls `failed` too if the body then breaks.
    """

    def __init__(self, watcher: HttpWatcher, subject: object, request: Outgoing) -> None:
        """`subject` is what `harmless` and `repeatable` are asked about."""
        self.watcher = watcher
        self.request = request
        self.status: int | None = None
        self.redirected_from: Hop | None = None
        self._subject = subject
        self._mark: Mark | None = None
        self._is_admitted = self._is_sent = self._is_refuted = False
        self._attempt = current_attempt()
        if self._attempt is not None:
            self._ledger = Ledger.of(self._attempt)
            self._ledger.note_request()
        # What follows an upgrade, such as a WebSocket's frames, passes no hook.
        if watcher._ask("harmless", subject) and not request.upgrades:
            self._attempt = None  # so that it marks nothing, and needs no ledger
        elif self._attempt is None:
            _refuse_outside_attempt(None)

    @property
    def may_have_acted(self) -> bool:
        return self._mark is not None and not self._is_refuted

    # Before it leaves.

    def admit(self) -> None:
        """Refuse a repeat. `mark` does so too, but by then the client may have connected."""
        if self._attempt is not None and not self._is_admitted:
            repeat = self._ledger.find_repeat(self.request)
            if repeat is not None:
                self._judge(repeat, self._attempt)
        self.skip_admission()

    def skip_admission(self) -> None:
        self._is_admitted = True
        self._subject = None  # a request that holds its hop would otherwise be a cycle

    def _judge(self, repeat: Repeat, attempt: Attempt) -> None:
        watcher = self.watcher
        if watcher._hooks["repeatable"] is not None:
            if watcher._ask("repeatable", self._subject):
                return
        elif repeat.has_same_key or self.request.method in _SAFE_METHODS:
            return
        elif not watcher._always_refuses_repeats and not refuses_repeats(attempt):
            self._warn_once(repeat)
            return
        set_first_cause(attempt, repeat.failure)
        _refuse(
            f"a watched client sent nothing, as this request repeats {repeat.ending}, "
            "and may have acted; if a repeat is harmless, say so with `repeatable`",
            attempt,
        )

    def _warn_once(self, repeat: Repeat) -> None:
        if not self._ledger.has_warned:
            self._ledger.has_warned = True
            logger.warning(
                "%r sends a request that repeats %s, so it may act twice. To refuse such repeats, "
                "give watch() a `repeatable` that answers False for them",
                self._attempt,
                repeat.ending,
            )

    def set_astray(self, is_astray: bool) -> None:
        """A hop that is still astray at the attempt's end counts as a mark."""
        if self._attempt is not None:
            (self._ledger.astray.add if is_astray else self._ledger.astray.discard)(self)

    def mark(self) -> None:
        if self._attempt is not None and self._take_off():
            try:
                self._mark = self._attempt.begin_effect()
            finally:
                self._after_marking()

    async def amark(self) -> None:
        """Once there is a mark, this never yields to other tasks."""
        if self._attempt is not None and self._take_off():
            try:
                self._mark = await self._attempt.abegin_effect()
            finally:
                self._after_marking()

    def _take_off(self) -> bool:
        """Whether it still needs a mark."""
        self._ledger.astray.discard(self)
        self.admit()
        self._ledger.in_flight.add(self)  # before the check, so that an end misses neither
        self._require_open()
        return self._mark is None

    def _after_marking(self) -> None:
        if self._mark is None:
            self.landed()
        else:
            self._require_open()  # the attempt may have ended during the write

    def _require_open(self) -> None:
        # If the attempt has succeeded, this very mark completes its operation, so it must go.
        if not (self._is_open() or (self._mark is not None and self._ledger.has_succeeded)):
            self.landed()
            _refuse_outside_attempt(self._attempt)

    def _is_open(self) -> bool:
        return self._attempt is not None and current_attempt() is self._attempt

    def before_first_byte(self) -> None:
        self._count_send()
        self.mark()

    async def abefore_first_byte(self) -> None:
        self._count_send()
        await self.amark()

    def _count_send(self) -> None:
        # This comes before the mark, as a transport may send twice at the same time.
        if self._is_sent and self._attempt is not None:
            self.refuse_resend()
        self._is_sent = True

    def refuse_resend(self) -> NoReturn:
        _refuse(
            "a watched client was stopped from sending a request again; that comes from retries in "
            "its transport or middleware, or from an HTTP/2 server that closed the connection",
            self._attempt,
        )

    # After it has left.

    def landed(self) -> None:
        """The client has stopped sending, with or without a response."""
        if self._attempt is not None:
            self._ledger.in_flight.discard(self)

    def is_interim(self, status: int) -> bool:
        """Whether the real response is still to come on the same connection."""
        return status < 200 and not (status == 101 and self.request.upgrades)

    def answered(self, subject: object, status: int, *, saw_every_send: bool) -> None:
        """`subject` is what `not_processed` is asked about.

        A response speaks for the last send alone, so it refutes nothing if others may have gone.
        """
        self.status = status
        try:
            if self._was_hidden():
                self.mark()
            elif saw_every_send and status >= 200:
                self._refute_if_promised(subject)
        except BaseException as error:
            self.failed(error)
            raise
        self.landed()
        if status == 408 or status >= 500:
            self.failed(Cause(name=f"HTTP {status}"))
        elif status >= 400:
            # A retry or an auth flow begins again, though only the last hop was turned away.
            for hop in self._redirects():
                if hop.status in _SEE_OTHER:
                    hop._doubt(Cause(name=f"HTTP {status}"))

    async def aanswered(self, subject: object, status: int, *, saw_every_send: bool) -> None:
        is_hidden = self._was_hidden()
        try:
            if is_hidden:
                await self.amark()
        finally:  # a cancellation undoes that mark, but the request has left, so this marks again
            self.answered(subject, status, saw_every_send=saw_every_send and not is_hidden)

    def _was_hidden(self) -> bool:
        """Whether something that we did not expect kept the first byte from us."""
        self.skip_admission()  # it is too late to refuse
        return self._mark is None and self._is_open()

    def _refute_if_promised(self, subject: object) -> None:
        if self._mark is None or self.watcher._hooks["not_processed"] is None:
            return
        if self._is_open() and self.watcher._ask("not_processed", subject):
            self._mark.refute()
            self._is_refuted = True

    def failed(self, failure: Cause | BaseException) -> None:
        """Puts this request in doubt if its mark stands, and likewise those that led to it."""
        for hop in (self, *self._redirects()):
            hop._doubt(failure)
        self.landed()

    def call_failed(self, error: BaseException) -> None:
        """The client raised after this hop. A bad status speaks for itself."""
        if (self.status or 0) < 400:
            self.failed(error)

    def noting_failure(self) -> "_NotingFailure":
        """Goes around the sending, and around each read of the body."""
        return _NotingFailure(self)

    def _redirects(self) -> Iterator["Hop"]:
        hop = self.redirected_from
        while hop is not None:
            yield hop
            hop = hop.redirected_from

    def _doubt(self, failure: Cause | BaseException) -> None:
        if self.may_have_acted:
            self._ledger.doubt(self.request, failure)


class _NotingFailure(ContextDecorator):
    def __init__(self, hop: Hop) -> None:
        self._hop = hop

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        # A reader that stops early closes its generator, and a body left unread is no failure.
        if error is not None and not isinstance(error, GeneratorExit):
            self._hop.failed(error)


def _refuse_outside_attempt(attempt: Attempt | None) -> NoReturn:
    operation: str | None
    try:
        operation = (attempt or require_attempt()).id.operation
    except AttemptSealedError as refusal:  # it names the ended attempt that left this work behind
        operation = refusal.operation
    raise AttemptSealedError(
        "a watched client sent nothing, as no attempt is open in this context; open one, "
        "carry the context into this thread, or exempt the request with `harmless`",
        operation,
    )


def _refuse(message: str, attempt: Attempt | None) -> NoReturn:
    raise AttemptSealedError(message, None if attempt is None else attempt.id.operation)
