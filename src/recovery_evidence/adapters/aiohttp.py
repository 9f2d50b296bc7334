"""Hooks for one session of aiohttp. Needs the `aiohttp` extra."""

from collections.abc import Callable

from .._util.extras import needs_extra
from ..recording._internal import Rules
from ._http import HttpWatcher, watch_client, wrong_client

with needs_extra("aiohttp"):
    import aiohttp

__all__ = ["watch"]


def watch(
    client: aiohttp.ClientSession,
    harmless: Callable[[aiohttp.ClientRequest], bool] | None = None,
    not_processed: Callable[[aiohttp.ClientResponse], bool] | None = None,
    *,
    repeatable: Callable[[aiohttp.ClientRequest], bool] | None = None,
    stop_on_doubt: bool = True,
) -> HttpWatcher:
    """Give one session hooks of its own, and stop it from sending outside an attempt.

    An attempt sees the session without this. Once it is watched, a request that is not `harmless`
    raises `AttemptSealedError`, unsent, unless it is made in an attempt or in `find` or `void`.
    The hooks mean what those of `http_rules` mean, and take their place for this session.

    aiohttp resends a PUT or a DELETE after a reset. If that is refused, you get the reset's own
    error. A request class with its own `send` marks before it connects. A WebSocket's frames are
    not seen, so call `begin_effect` before you send one on a socket that was opened earlier.

    Args:
        client: An `aiohttp.ClientSession`.
        harmless: It gets the `ClientRequest`, and says whether that changes nothing that matters.
        not_processed: It gets the response, and says whether that means that nothing happened.
        repeatable: It gets the `ClientRequest`, and says whether that may be sent twice.
        stop_on_doubt: Whether a write in doubt stops every other write, or only the same one.

    Returns:
        A watcher that makes the promise of `watched_clients`. Watching again gives the same one.

    Raises:
        TypeError: The client is of another kind, or an option has the wrong type.
        ValueError: The client is already watched with other options.
        RuntimeError: This version of the library lacks a method that we wrap.

    Example:
        >>> import asyncio, aiohttp
        >>> from recovery_evidence.adapters.aiohttp import watch
        >>> from recovery_evidence.recording import AttemptSealedError
        >>> async def main():
        ...     async with aiohttp.ClientSession() as session:
        ...         watch(session, harmless=lambda request: request.method == "GET")
        ...         try:
        ...             await session.post("http://localhost/charges")
        ...         except AttemptSealedError:
        ...             print("not sent, as no attempt is open")
        >>> asyncio.run(main())
        not sent, as no attempt is open
    """
    if not isinstance(client, aiohttp.ClientSession):
        wrong_client(client, "an aiohttp.ClientSession")
    rules = Rules(
        harmless=harmless,
        not_processed=not_processed,
        repeatable=repeatable,
        stop_on_doubt=stop_on_doubt,
    )
    return watch_client(client, rules, "aiohttp")
