"""What the HTTP adapters share: the watcher, and the life of one request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from .. import InterruptionKind
from ..recording import Attempt, AttemptSealedError, Mark, current_attempt

Hook = Callable[[Any], bool]


class HttpWatcher:
    """Promises that one client marks the current attempt before each request's first byte."""

    def __init__(self, harmless: Hook | None, not_processed: Hook | None) -> None:
        for name, hook in (("harmless", harmless), ("not_processed", not_processed)):
            if hook is not None and not callable(hook):
                raise TypeError(f"{name}: expected a function, got {type(hook).__name__}")
        self._harmless = harmless
        self._not_processed = not_processed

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
        try:
            yield
        except Exception as error:
            if self._is_timeout(error) or (error.__cause__ and self._is_timeout(error.__cause__)):
                attempt.report(kind=InterruptionKind.TIMEOUT)
            raise
        finally:
            if not self._is_installed():  # requests may have left unseen
                with suppress(AttemptSealedError):  # raised during an exit, but the mark counts
                    attempt.begin_effect()


class Hop:
    """One request on its way out. A redirect or an auth flow's next request is another hop."""

    def __init__(self, watcher: HttpWatcher, request: object) -> None:
        self._not_processed = watcher._not_processed
        self._attempt: Attempt | None = None  # stays None for a harmless request
        self._mark: Mark | None = None
        self._sent = False
        self.unanswered = False
        if not _ask("harmless", watcher._harmless, request):
            self._attempt = current_attempt() or _refuse_outside_attempt()

    def mark(self) -> None:
        """Call at once, where the first byte cannot be seen."""
        if self._attempt is not None and self._mark is None:
            if current_attempt() is not self._attempt:
                _refuse_outside_attempt()
            self._mark = self._attempt.begin_effect()

    def before_first_byte(self) -> None:
        if self._attempt is not None:
            if self._sent:
                refuse_resend()
            self.mark()
            self._sent = self.unanswered = True

    def answered(self, response: object) -> None:
        self.unanswered = False
        if self._attempt is not None and current_attempt() is self._attempt:
            self.mark()  # in case something patched the transport, and hid the first byte
            if self._mark is not None and _ask("not_processed", self._not_processed, response):
                self._mark.refute()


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
        "a watched client tried to send the same request again, and was stopped; "
        "turn off the retries in its transport or middleware"
    )
