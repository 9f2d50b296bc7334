"""The watcher that every client's `watch` returns, and what it checks around an attempt."""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from ... import CleanupFacts, InterruptionKind
from ...recording import Attempt, current_attempt
from ...recording._for_adapters import count_doubt, is_under_once, was_ever_marked, watchers_of
from ._ledger import Ledger
from ._registry import last_loss, note_leaving, register
from ._unwatched import find_unwatched_write

if TYPE_CHECKING:
    from ._forwarding import Forwarder

Hook = Callable[[Any], bool]

logger = logging.getLogger("recovery_evidence")

_STILL_SENDING = CleanupFacts(
    context_closed=True, resources_reclaimed=False, evidence_finalized=True
)


class Settings(NamedTuple):
    """What `watch` was given, besides the client."""

    harmless: Hook | None
    not_processed: Hook | None
    repeatable: Hook | None
    stop_on_doubt: bool


class HttpWatcher:
    """Promises that one client marks the current attempt before each request's first byte.

    Get one from an adapter's `watch`, and give it to `Operation.attempt` or `Journal.once`. It can
    serve any number of attempts, also at the same time.

    Args:
        harmless: As for `watch`.
        not_processed: As for `watch`.
        repeatable: As for `watch`.
        stop_on_doubt: As for `watch`.

    Raises:
        TypeError: A hook is no function, or `stop_on_doubt` is no `bool`.
    """

    __module__ = "recovery_evidence.adapters"

    # False lets a repeat go with a warning, unless `repeatable` or the attempt asks for more.
    _always_refuses_repeats = False
    _is_listed = False  # among the clients of `watched_clients`

    def __init__(
        self,
        harmless: Hook | None,
        not_processed: Hook | None,
        repeatable: Hook | None,
        stop_on_doubt: bool = False,
    ) -> None:
        self._settings = Settings(harmless, not_processed, repeatable, stop_on_doubt)
        self._has_warned_of_unwatched_write = False
        for name in ("harmless", "not_processed", "repeatable"):
            hook = getattr(self._settings, name)
            if hook is not None and not callable(hook):
                raise TypeError(f"{name}: expected a function, got {type(hook).__name__}")
        if type(stop_on_doubt) is not bool:
            raise TypeError(f"stop_on_doubt: expected a bool, got {type(stop_on_doubt).__name__}")

    def __del__(self) -> None:
        note_leaving(self)

    def __call__(self, attempt: Attempt) -> AbstractContextManager[None]:
        """Watch one attempt. The journal calls this for you.

        Args:
            attempt: The attempt that is being entered.

        Returns:
            A context manager to go around the attempt's block. Entering it raises `RuntimeError`
            if the client's hook has been removed since `watch`.
        """
        return _WatchedBlock(self, attempt)

    # What an adapter supplies.

    def _is_installed(self) -> bool:
        raise NotImplementedError

    def _prepare(self) -> None:
        """Undo or refuse settings that changed since `watch`."""

    def _is_timeout(self, error: BaseException) -> bool:
        """For timeouts that are no `TimeoutError`."""
        return False

    def _forwarders(self) -> "Callable[[], Forwarder] | None":
        """What makes a `Forwarder` for each browser context, if this client can send for one."""
        return None

    # What an adapter and its hops use.

    def _registered(self, client: object) -> "HttpWatcher":
        """The last step of `watch`, which makes the client one of `watched_clients`."""
        register(client, self)
        return self

    def _again(self, settings: Settings) -> "HttpWatcher":
        if settings != self._settings:
            raise ValueError("this client is already watched, with other hooks or options")
        return self

    def _ask(self, name: str, subject: object) -> bool:
        hook = getattr(self._settings, name)
        answer = False if hook is None else hook(subject)
        if type(answer) is not bool:  # a coroutine or a stray object must not pass for a promise
            raise TypeError(f"{name}: expected it to answer a bool, got {type(answer).__name__}")
        return answer

    # What `watched_clients` does differently.

    def _enter(self, ledger: Ledger) -> None:
        if not self._is_installed():
            raise RuntimeError("the client's hook was removed after watch(), so it cannot mark")
        self._prepare()

    def _has_lost_a_hook(self, loss_at_entry: object) -> bool:
        """If so, the requests since its removal have left unmarked."""
        return not self._is_installed()

    def _after_failure(
        self, attempt: Attempt, ledger: Ledger, error: BaseException, before: BaseException | None
    ) -> None:
        # The unwatched write may be a harmless request for a token, so the state is left alone.
        if ledger.is_open or ledger.has_watched_clients or self._has_warned_of_unwatched_write:
            return
        if _has_only_http_watchers(attempt) and (name := find_unwatched_write(error, before)):
            self._has_warned_of_unwatched_write = True
            logger.warning(
                "%r failed with %s from a write through a client that nobody watches, so a retry "
                "may act twice. Send it through a watched client, and use `watched_clients` as the "
                "watcher, which holds the operation after such a failure",
                attempt,
                name,
            )


class _WatchedBlock:
    """One watcher around one attempt.

    It is a class because `contextlib.contextmanager` assigns to the block's exception, which
    fails if that is a frozen dataclass.
    """

    def __init__(self, watcher: HttpWatcher, attempt: Attempt) -> None:
        self._watcher = watcher
        self._attempt = attempt

    def __enter__(self) -> None:
        self._ledger = Ledger.of(self._attempt)
        self._watcher._enter(self._ledger)
        self._loss_at_entry = last_loss()
        self._attempt.promise_marks()
        self._handled_before = sys.exception()
        self._is_first = self._ledger.open()

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        watcher, attempt, ledger = self._watcher, self._attempt, self._ledger
        if self._is_first:
            ledger.close()
            if ledger.in_flight:
                attempt.report(cleanup=_STILL_SENDING)
        # A request may have left unseen. Or the block is a generator that moved to another
        # context, where its requests marked another attempt.
        if ledger.unaccounted or current_attempt() is not attempt:
            count_doubt(attempt)
        if watcher._has_lost_a_hook(self._loss_at_entry):
            count_doubt(attempt)
        if error is None:
            ledger.has_succeeded = True
            if self._is_first:
                _warn_of_empty_success(attempt, ledger)
        else:
            watcher._after_failure(attempt, ledger, error, self._handled_before)
            errors = [error] if error.__cause__ is None else [error, error.__cause__]
            if isinstance(error, Exception) and any(map(watcher._is_timeout, errors)):
                attempt.report(kind=InterruptionKind.TIMEOUT)


def _warn_of_empty_success(attempt: Attempt, ledger: Ledger) -> None:
    """The block ended well. Say so if its watched clients show no sign that the work was done."""
    if not ledger.saw_request and not was_ever_marked(attempt):
        message = (
            "%r succeeded, but its watched clients saw no request. If it sent through another "
            "client, watch that one too: until then, nothing stops it from acting twice"
        )
    elif ledger.tried_write and not ledger.settled_write and is_under_once(attempt):
        message = (
            "%r returned, but none of its writes was answered with a success or a decline. "
            "A return completes the operation, and every later call gets the same result. "
            "If the work is still to be done, raise instead"
        )
    else:
        return
    if _has_only_http_watchers(attempt):
        logger.warning(message, attempt)


def _has_only_http_watchers(attempt: Attempt) -> bool:
    """With any other watcher, the work may have been done in a way that we cannot see."""
    return all(isinstance(watcher, HttpWatcher) for watcher in watchers_of(attempt))
