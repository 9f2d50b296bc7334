"""The watchers for HTTP. They only hand the caller's promises to an attempt or to a client."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from typing_extensions import override

from ..recording import Attempt, Watcher, current_attempt
from ..recording._internal import (
    Request,
    Response,
    Rules,
    note_unmarked_effect,
    promise_seen_effects,
    require_wrappers,
    set_attempt_rules,
    set_rules,
)

_OF_CLIENT = "_recovery_evidence_watcher"


class HttpWatcher:
    """Your promise that every effect of an attempt is an HTTP request or a mail that we see.

    `watched_clients` is one, and so is what an adapter's `watch` returns. They all make the same
    promise. Each request that is not `harmless` then marks the attempt just before its first byte,
    so an attempt that fails before that may run again.

    We see httpx, httpx2, aiohttp, smtplib and `http.client`, which is under requests, urllib3,
    urllib, httplib2 and botocore. We do not see a database, gRPC, a bare socket or a child process.
    Call `begin_effect` before an effect of that kind.

    Example:
        >>> import httpx
        >>> from recovery_evidence.adapters import watched_clients
        >>> from recovery_evidence.recording import MemoryJournal
        >>> client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(201)))
        >>> @MemoryJournal().once("charge-{order}", watched_clients)
        ... def charge(order: int) -> int:
        ...     return client.post("http://localhost/charges").raise_for_status().status_code
        >>> charge(17)
        201
    """

    _client: Any = None
    _rules: Rules | None = None

    @override
    def __repr__(self) -> str:
        return "watched_clients" if self._rules is None else "<HttpWatcher of a client>"

    def __call__(self, attempt: Attempt) -> AbstractContextManager[None]:
        """Watch one attempt. The journal calls this for you.

        Args:
            attempt: The attempt that is being entered.

        Returns:
            A context manager to go around the attempt's block.
        """
        return _PromisedBlock(attempt)


class _PromisedBlock:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        promise_seen_effects(self._attempt)

    def __exit__(self, cls: object, error: object, traceback: object) -> None:
        # The block is a generator that moved to another context, where its requests went unmarked.
        if current_attempt() is not self._attempt:
            note_unmarked_effect(self._attempt)


watched_clients: HttpWatcher = HttpWatcher()
"""The promise that every effect of an attempt is an HTTP request or a mail that we see."""


def http_rules(
    *,
    harmless: Callable[[Request], bool] | None = None,
    not_processed: Callable[[Response], bool] | None = None,
    repeatable: Callable[[Request], bool] | None = None,
    stop_on_doubt: bool = True,
) -> Watcher:
    """Give hooks to every HTTP request of an attempt, also inside an SDK that hides its client.

    Put the result among the watchers. It promises nothing about the attempt's other effects, so an
    attempt that has no other watcher is still marked from its start. The hooks do not apply to an
    attempt inside this one. A hook that was given to a client's `watch` takes the place of the same
    hook here, for that client. Each hook must answer a `bool`.

    Args:
        harmless: Your promise that a request changes nothing that matters, as a read by POST does.
            It leaves no mark, is never refused, and its failure does not count. A request with an
            `Upgrade` header is never harmless, since we do not see a WebSocket's frames.
        not_processed: Your promise that a response means that nothing happened, which takes back
            that request's mark. It is not asked behind a custom transport, which may have sent the
            request before.
        repeatable: Your promise that a request may be sent twice. It is asked about each request
            that could repeat an earlier one. It replaces the default, which allows reads and an
            unchanged idempotency key.
        stop_on_doubt: Once a write is in doubt, refuse every other write, since an SDK may sign or
            word its resend anew. With False, only the same write is refused.

    Returns:
        A watcher, for `attempt` or `once`. An attempt takes one at most.

    Raises:
        TypeError: A hook is no function, or `stop_on_doubt` is no `bool`.

    Example:
        >>> import httpx
        >>> from recovery_evidence.adapters import http_rules, watched_clients
        >>> from recovery_evidence.recording import MemoryJournal
        >>> rules = http_rules(not_processed=lambda response: response.status == 429)
        >>> client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(429)))
        >>> operation = MemoryJournal().operation("charge-17")
        >>> with operation.attempt(watched_clients, rules):
        ...     client.post("http://localhost/charges").status_code
        429
        >>> operation.state.name
        'READY'
    """
    rules = Rules(
        harmless=harmless,
        not_processed=not_processed,
        repeatable=repeatable,
        stop_on_doubt=stop_on_doubt,
    )

    def apply_rules(attempt: Attempt) -> AbstractContextManager[None]:
        set_attempt_rules(attempt, rules)
        return nullcontext()

    return apply_rules


def watch_client(client: object, rules: Rules, *packages: str) -> HttpWatcher:
    """What every `watch` does. `packages` are those whose wrappers the client needs."""
    require_wrappers(*packages)
    watcher: HttpWatcher | None = vars(client).get(_OF_CLIENT)
    if watcher is None or watcher._client is not client:  # a copy has the original's watcher
        watcher = vars(client)[_OF_CLIENT] = HttpWatcher()
        watcher._client, watcher._rules = client, rules
        set_rules(client, rules)
    elif watcher._rules != rules:
        raise ValueError("this client is already watched, with other hooks or options")
    return watcher


def wrong_client(client: object, expected: str) -> NoReturn:
    package = str(type(client).__module__).partition(".")[0]
    raise TypeError(f"client: expected {expected}, got {package}.{type(client).__name__}")
