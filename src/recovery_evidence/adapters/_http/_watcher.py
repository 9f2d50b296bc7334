"""The watcher that every client's `watch` returns."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ... import CleanupFacts, InterruptionKind
from ...recording import Attempt, AttemptSealedError, current_attempt
from ...recording._for_adapters import was_ever_marked, watchers_of
from ._ledger import Ledger

Hook = Callable[[Any], bool]

logger = logging.getLogger("recovery_evidence")

_STILL_SENDING = CleanupFacts(
    context_closed=True, resources_reclaimed=False, evidence_finalized=True
)


class HttpWatcher:
    """Promises that one client marks the current attempt before each request's first byte.

    An adapter's `watch` makes them.
    """

    __module__ = "recovery_evidence.adapters"

    # False lets a repeat go with a warning, unless `repeatable` or the attempt asks for more.
    _always_refuses_repeats = False

    def __init__(
        self, harmless: Hook | None, not_processed: Hook | None, repeatable: Hook | None
    ) -> None:
        self._hooks = {
            "harmless": harmless,
            "not_processed": not_processed,
            "repeatable": repeatable,
        }
        for name, hook in self._hooks.items():
            if hook is not None and not callable(hook):
                raise TypeError(f"{name}: expected a function, got {type(hook).__name__}")

    def _is_installed(self) -> bool:
        raise NotImplementedError

    def _prepare(self) -> None:
        """Undo or refuse settings that changed since `watch`."""

    def _is_timeout(self, error: BaseException) -> bool:
        """For timeouts that are no `TimeoutError`."""
        return False

    def _again(self, *hooks: Hook | None) -> "HttpWatcher":
        if hooks != tuple(self._hooks.values()):
            raise ValueError("this client is already watched, with other hooks")
        return self

    def _ask(self, name: str, subject: object) -> bool:
        hook = self._hooks[name]
        answer = False if hook is None else hook(subject)
        if type(answer) is not bool:  # a coroutine or a stray object must not pass for a promise
            raise TypeError(f"{name}: expected it to answer a bool, got {type(answer).__name__}")
        return answer

    @contextmanager
    def __call__(self, attempt: Attempt) -> Iterator[None]:
        if not self._is_installed():
            raise RuntimeError("the client's hook was removed after watch(), so it cannot mark")
        self._prepare()
        attempt.promise_marks()
        ledger = Ledger.of(attempt)
        is_first = ledger.open()
        try:
            yield
        except Exception as error:
            if self._is_timeout(error) or (error.__cause__ and self._is_timeout(error.__cause__)):
                attempt.report(kind=InterruptionKind.TIMEOUT)
            raise
        finally:
            if is_first:
                ledger.close()
                if ledger.in_flight:
                    attempt.report(cleanup=_STILL_SENDING)
            # Requests may have left unseen, or, if a generator changed context, marked another.
            if not self._is_installed() or ledger.astray or current_attempt() is not attempt:
                with suppress(AttemptSealedError):  # raised during an exit, but the mark counts
                    attempt.begin_effect()
        ledger.has_succeeded = True
        if is_first and not ledger.saw_request and not was_ever_marked(attempt):
            _warn_of_silence(attempt)


def _warn_of_silence(attempt: Attempt) -> None:
    if all(isinstance(watcher, HttpWatcher) for watcher in watchers_of(attempt)):
        logger.warning(
            "%r succeeded, but its watched clients saw no request. If it sent through another "
            "client, watch that one too: until then, nothing stops it from acting twice",
            attempt,
        )
