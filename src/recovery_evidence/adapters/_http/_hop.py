"""The life of one request: admitted, marked, sent, and then answered or failed."""

from collections.abc import Iterator
from contextlib import ContextDecorator
from typing import NoReturn

from ... import Cause
from ...recording import Attempt, AttemptSealedError, Mark, current_attempt, require_attempt
from ...recording._for_adapters import has_ended, in_lookup
from ._ledger import Ledger
from ._outgoing import Outgoing
from ._repeats import check_repeat
from ._watcher import HttpWatcher

_SEE_OTHER = (301, 302, 303)  # unlike 307 and 308, these may follow a commit
_TRY_LATER = (408, 425, 429)  # unlike any other 4xx, these do not decline the request


class Hop:
    """One request on its way out. A redirect or an auth flow's next request is another hop.

    An adapter calls `before_first_byte`, and `mark` ahead of it where that call may never come.
    It ends every hop with `answered` or `failed`, and calls `failed` too if the body then breaks.

    A harmless request, and one from a `find` or `void` hook, belongs to no attempt. Its hop marks
    nothing and has no ledger.
    """

    def __init__(self, watcher: HttpWatcher, subject: object, request: Outgoing) -> None:
        """`subject` is what `harmless` and `repeatable` are asked about."""
        self.watcher = watcher
        self.request = request
        self.status: int | None = None
        self.redirected_from: Hop | None = None
        self.always_refuses_repeats = watcher._always_refuses_repeats
        self.expects_answer = True  # False for a hop that only marks, and never sees a response
        self._is_write = request.is_write
        self._subject = subject
        self._mark: Mark | None = None
        self._redirect_ticket: object = None
        self._is_admitted = self._is_sent = self._is_refuted = self._is_for_lookup = False
        self._attempt = current_attempt()
        if self._attempt is not None:
            self._ledger = Ledger.of(self._attempt)
            self._ledger.note_request()
        # What follows an upgrade, such as a WebSocket's frames, passes no hook.
        if watcher._ask("harmless", subject) and not request.upgrades:
            self._attempt = None
        elif self._attempt is None:
            self._is_for_lookup = True
            self._require_lookup()

    @property
    def may_have_acted(self) -> bool:
        return self._mark is not None and not self._is_refuted

    # Before it leaves.

    def follows(self, redirect: "Hop") -> None:
        """Say that this hop follows the other's redirect. If it fails, both are in doubt."""
        self.redirected_from = redirect
        # A copy of the redirected request can pass for its next hop, and is a repeat instead.
        ours, theirs = self.request, redirect.request
        if (ours.method, ours.url) != (theirs.method, theirs.url):
            redirect.note_redirect_followed()

    def admit(self) -> None:
        """Refuse a repeat. `mark` does so too, but by then the client may have connected."""
        if self._is_admitted:
            return
        if self._attempt is not None:
            if self._is_write and self.expects_answer:
                self._ledger.note_tried_write()
            if self._ledger.may_bar_requests:
                check_repeat(
                    self._attempt,
                    self._ledger,
                    self.watcher,
                    self.request,
                    self._subject,
                    always_refuses=self.always_refuses_repeats,
                )
        self.skip_admission()

    def skip_admission(self) -> None:
        self._is_admitted = True
        self._subject = None  # a request that holds its hop would otherwise be a cycle

    def set_unaccounted(self, is_unaccounted: bool) -> None:
        """A hop that is unaccounted for at the attempt's end may have left, and forbids a retry."""
        if self._attempt is not None:
            hops = self._ledger.unaccounted
            (hops.add if is_unaccounted else hops.discard)(self)

    def mark(self) -> None:
        if self._attempt is None:
            self._require_lookup()
        elif self._start_sending():
            try:
                self._mark = self._attempt.begin_effect()
            finally:
                self._after_marking(self._attempt)

    async def amark(self) -> None:
        """Once there is a mark, this never yields to other tasks."""
        if self._attempt is None:
            self._require_lookup()
        elif self._start_sending():
            try:
                self._mark = await self._attempt.abegin_effect()
            finally:
                self._after_marking(self._attempt)

    def _require_lookup(self) -> None:
        # A hook can leave a task behind that is still connecting when the hook returns. By then
        # the hook's answer has been acted on, so that request must not go.
        if self._is_for_lookup and not in_lookup():
            _refuse_outside_attempt(None)

    def _start_sending(self) -> bool:
        """Count the hop as in flight, and say whether it still needs a mark."""
        self._ledger.unaccounted.discard(self)
        self.admit()
        # If the attempt ends in another thread just now, either it sees this hop in flight, or
        # the check below sees that it has ended.
        self._ledger.in_flight.add(self)
        self._require_open()
        return self._mark is None

    def _after_marking(self, attempt: Attempt) -> None:
        if self._mark is None:
            self.stop_sending()
        elif has_ended(attempt):  # another thread or task may have ended it during the write
            self._require_open()

    def _require_open(self) -> None:
        # A block can end well while a request that it marked is still connecting. The operation is
        # then already recorded as done, so the request has to be sent.
        if not (self._is_open() or (self._mark is not None and self._ledger.has_succeeded)):
            self.stop_sending()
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
        raise AttemptSealedError(
            "a watched client was stopped from sending a request again; that comes from retries in "
            "its transport or middleware, or from an HTTP/2 server that closed the connection",
            None if self._attempt is None else self._attempt.id.operation,
        )

    # After it has left.

    def stop_sending(self) -> None:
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
            if self._left_unmarked():
                self.mark()
            elif saw_every_send and status >= 200:
                self._refute_if_promised(subject)
        except BaseException as error:
            self.failed(error)
            raise
        if self._attempt is not None and self._is_write:
            self._note_answered_write(status)
        self.stop_sending()
        if status == 408 or status >= 500:
            self.failed(Cause(name=f"HTTP {status}"))
        elif status >= 400:
            # A POST commits and is redirected, and the next hop is turned away. A retry or an auth
            # flow would begin again with the POST.
            for hop in self._redirects():
                if hop.status in _SEE_OTHER:
                    hop._doubt(Cause(name=f"HTTP {status}"))

    async def aanswered(self, subject: object, status: int, *, saw_every_send: bool) -> None:
        is_unmarked = self._left_unmarked()
        try:
            if is_unmarked:
                await self.amark()
        finally:  # a cancellation undoes that mark, but the request has left, so this marks again
            self.answered(subject, status, saw_every_send=saw_every_send and not is_unmarked)

    def _left_unmarked(self) -> bool:
        """Whether something that we did not expect kept the first byte from us."""
        if self._mark is not None:
            return False
        self.skip_admission()  # it is too late to refuse
        return self._is_open()

    def _refute_if_promised(self, subject: object) -> None:
        if self._mark is None or self.watcher._settings.not_processed is None:
            return
        if self._is_open() and self.watcher._ask("not_processed", subject):
            self._mark.refute()
            self._is_refuted = True

    def _note_answered_write(self, status: int) -> None:
        is_success = not self._is_refuted and (status < 300 or status in _SEE_OTHER)
        if is_success or (400 <= status < 500 and status not in _TRY_LATER):
            self._ledger.note_settled_write()
        # A client that does not follow this redirect may raise for it, and a loop then sends the
        # write again. So the ledger keeps it until some hop follows.
        if is_success and status in _SEE_OTHER and self.request.body is not None:
            self._redirect_ticket = object()
            self._ledger.note_redirect(self._redirect_ticket, self.request, status)

    def note_redirect_followed(self) -> None:
        if self._redirect_ticket is not None:
            self._ledger.forget_redirect(self._redirect_ticket)

    def failed(self, failure: Cause | BaseException) -> None:
        """Puts this request in doubt if its mark stands, and likewise those that led to it."""
        for hop in (self, *self._redirects()):
            hop._doubt(failure)
        self.stop_sending()

    def call_failed(self, error: BaseException) -> None:
        """The client raised after this hop. If it had a bad status, `answered` has judged that."""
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
            self._ledger.doubt(self.request, failure, stops=self.watcher._settings.stop_on_doubt)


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
