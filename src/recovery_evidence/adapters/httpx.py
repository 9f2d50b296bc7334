"""Hooks for one client of httpx or httpx2. Needs the `httpx` or the `httpx2` extra."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, overload

from .._util.extras import needs_extra
from ..recording._internal import Hook, Rules, library_of
from ._http import HttpWatcher, watch_client, wrong_client

if TYPE_CHECKING:
    import httpx
    import httpx2
elif find_spec("httpx2") is None:
    with needs_extra("httpx", "httpx2"):
        import httpx

__all__ = ["watch"]


@overload
def watch(
    client: httpx.Client | httpx.AsyncClient,
    harmless: Callable[[httpx.Request], bool] | None = None,
    not_processed: Callable[[httpx.Response], bool] | None = None,
    *,
    repeatable: Callable[[httpx.Request], bool] | None = None,
    stop_on_doubt: bool = True,
) -> HttpWatcher: ...
@overload
def watch(
    client: httpx2.Client | httpx2.AsyncClient,
    harmless: Callable[[httpx2.Request], bool] | None = None,
    not_processed: Callable[[httpx2.Response], bool] | None = None,
    *,
    repeatable: Callable[[httpx2.Request], bool] | None = None,
    stop_on_doubt: bool = True,
) -> HttpWatcher: ...
def watch(
    client: Any,
    harmless: Hook | None = None,
    not_processed: Hook | None = None,
    *,
    repeatable: Hook | None = None,
    stop_on_doubt: bool = True,
) -> HttpWatcher:
    """Give one client hooks of its own, and stop it from sending outside an attempt.

    An attempt sees the client without this. Once it is watched, a request that is not `harmless`
    raises `AttemptSealedError`, unsent, unless it is made in an attempt or in `find` or `void`.
    The hooks mean what those of `http_rules` mean, and take their place for this client.

    Watched or not, a client whose transport is custom, mocked or patched is marked before it
    connects, since we might miss its first byte. A refused connection then quarantines.

    Args:
        client: A `Client` or `AsyncClient` of httpx or httpx2.
        harmless: It gets the `Request`, and says whether that changes nothing that matters.
        not_processed: It gets the `Response`, and says whether that means that nothing happened.
            To look at the body, it has to call `read()` first, which an async client cannot.
        repeatable: It gets the `Request`, and says whether that may be sent twice.
        stop_on_doubt: Whether a write in doubt stops every other write, or only the same one.

    Returns:
        A watcher that makes the promise of `watched_clients`. Watching again gives the same one.

    Raises:
        TypeError: The client is of another kind, or an option has the wrong type.
        ValueError: The client is already watched with other options.
        RuntimeError: This version of the library lacks a method that we wrap.

    Example:
        >>> import httpx
        >>> from recovery_evidence.adapters.httpx import watch
        >>> from recovery_evidence.recording import MemoryJournal
        >>> client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(429)))
        >>> watcher = watch(client, not_processed=lambda response: response.status_code == 429)
        >>> operation = MemoryJournal().operation("charge-17")
        >>> with operation.attempt(watcher):
        ...     client.post("http://localhost/charges").status_code
        429
        >>> operation.state.name
        'READY'
    """
    if (library := library_of(client)) is None:
        wrong_client(client, "an httpx or httpx2 client")
    rules = Rules(
        harmless=harmless,
        not_processed=not_processed,
        repeatable=repeatable,
        stop_on_doubt=stop_on_doubt,
    )
    return watch_client(client, rules, library.__name__)
