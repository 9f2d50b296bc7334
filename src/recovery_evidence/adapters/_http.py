"""What the HTTP adapters share: the watcher, and the life of one request."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from .. import CleanupFacts, InterruptionKind
from ..recording import Attempt, AttemptSealedError, Mark, current_attempt

Hook = Callable[[Any], bool]

_STILL_SENDING = CleanupFacts(
    context_closed=True, resources_reclaimed=False, evidence_finalized=True
)


class HttpWatcher:
    """Promises that one client marks the current attempt before each request's first byte."""

    def __init__(self, harmless: Hook | None, not_processed: Hook | None) -> None:
        for name, hook in (("harmless", harmless), ("not_processed", not_processed)):
            if hook is not None and not callable(hook):
                raise TypeError(f"{name}: expected a function, got {type(hook).__name__}")
        self._harmless = harmless
        self._not_processed = not_processed
        self._in_flight: dict[Attempt, set[Hop]] = {}

    def _is_installed(self) -> bool:
        raise NotImplementedError

    def _prepare(self) -> None:
        """Undo or refuse settings that changed since `watch`."""

    def _is_timeout(self, error: BaseException) -> bool:
        """For timeouts that are no `TimeoutError`."""
        return False

    def _again(self, harmless: Hook | None, not_processed: Hook | None) -> "HttpWatcher":
        if (harmless, not_processed) != (self._harmless, self._not_processed):
            raise ValueError("this client is already watched, with other hooks")
        return self

    @contextmanager
    def __call__(self, attempt: Attempt) -> Iterator[None]:
        if not self._is_installed():
            raise RuntimeError("the client's hook was removed after watch(), so it cannot mark")
        self._prepare()
        attempt.promise_marks()
        in_flight = self._in_flight.setdefault(attempt, set())
        try:
            yield
        except Exception as error:
            if self._is_timeout(error) or (error.__cause__ and self._is_timeout(error.__cause__)):
                attempt.report(kind=InterruptionKind.TIMEOUT)
            raise
        finally:
            self._in_flight.pop(attempt, None)
            if any(hop.sender != _running() for hop in in_flight.copy()):
                attempt.report(cleanup=_STILL_SENDING)
            # Requests may have left unseen, or, if a generator changed context, marked another.
            if not self._is_installed() or current_attempt() is not attempt:
                with suppress(AttemptSealedError):  # raised during an exit, but the mark counts
                    attempt.begin_effect()


class Hop:
    """One request on its way out. A redirect or an auth flow's next request is another hop."""

    def __init__(self, watcher: HttpWatcher, request: Any) -> None:
        self.sender = _running()
        self.may_have_acted = False
        self._not_processed = watcher._not_processed
        self._attempt: Attempt | None = None  # stays None for a harmless request
        self._in_flight: set[Hop] = set()
        self._mark: Mark | None = None
        self._sent = False
        # What follows an upgrade, such as a WebSocket's frames, passes no hook.
        if not _ask("harmless", watcher._harmless, request) or "Upgrade" in request.headers:
            self._attempt = current_attempt() or _refuse_outside_attempt()
            self._in_flight = watcher._in_flight.get(self._attempt, self._in_flight)

    def mark(self) -> None:
        """Call at once, where the first byte cannot be seen."""
        if self._attempt is None:
            return
        self._in_flight.add(self)  # before the check, so that the attempt's end misses neither
        try:
            if current_attempt() is not self._attempt:
                _refuse_outside_attempt()
            self._mark = self._mark or self._attempt.begin_effect()
        except BaseException:
            self.landed()
            raise
        self.may_have_acted = True

    def before_first_byte(self) -> None:
        if self._sent and self._attempt is not None:
            refuse_resend()
        self.mark()
        self._sent = True

    def landed(self) -> None:
        """The client has stopped sending, with or without a response."""
        self._in_flight.discard(self)

    def answered(self, response: object, *, speaks_for_all: bool = True) -> None:
        """`speaks_for_all` is False if the response followed resends that we did not see."""
        try:
            if self._attempt is not None and current_attempt() is self._attempt:
                self.mark()  # in case something patched the transport, and hid the first byte
                if speaks_for_all and _ask("not_processed", self._not_processed, response):
                    assert self._mark is not None
                    self._mark.refute()
                    self.may_have_acted = False
        finally:
            self.landed()


def is_unpatched(instance: object, method: str, package: str) -> bool:
    """Whether the method is the package's own, and neither an override nor a mock."""
    module = getattr(getattr(instance, method, None), "__globals__", {}).get("__name__", "")
    return bool(module.partition(".")[0] == package)


def _running() -> object:
    """This task, or else this thread."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.get_ident()


def _ask(name: str, hook: Hook | None, subject: object) -> bool:
    answer = False if hook is None else hook(subject)
    if type(answer) is not bool:  # a coroutine or a stray object must not pass for a promise
        raise TypeError(f"{name}: expected it to answer a bool, got {type(answer).__name__}")
    return answer


def _refuse_outside_attempt() -> NoReturn:
    raise AttemptSealedError(
        "a watched client sent nothing, as no attempt is open in this context; open one, "
        "carry the context into this thread, or exempt the request with `harmless`"
    )


def refuse_resend() -> NoReturn:
    raise AttemptSealedError(
        "a watched client was stopped from sending a request again; that comes from retries in "
        "its transport or middleware, or from an HTTP/2 server that closed the connection"
    )
