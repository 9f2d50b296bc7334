"""Hooks for one session of requests. Needs the `requests` extra."""

from collections.abc import Callable

from .._util.extras import needs_extra
from ..recording._internal import Rules
from ._http import HttpWatcher, watch_client, wrong_client

with needs_extra("requests"):
    import requests

__all__ = ["watch"]


def watch(
    client: requests.Session,
    harmless: Callable[[requests.PreparedRequest], bool] | None = None,
    not_processed: Callable[[requests.Response], bool] | None = None,
    *,
    repeatable: Callable[[requests.PreparedRequest], bool] | None = None,
    stop_on_doubt: bool = True,
) -> HttpWatcher:
    """Give one session hooks of its own, and stop it from sending outside an attempt.

    An attempt sees the session without this. Once it is watched, a request that is not `harmless`
    raises `AttemptSealedError`, unsent, unless it is made in an attempt or in `find` or `void`.
    The hooks mean what those of `http_rules` mean, and take their place for this session.

    Each resend of `max_retries` is judged like any other request. A custom adapter, a mock or a
    SOCKS proxy marks before it connects, so a refused connection then quarantines. `not_processed`
    is not asked there, except under responses. A copy of the session is not watched. In an attempt,
    `get_adapter` gives a stand-in, and the adapter itself stays in `session.adapters`.

    Args:
        client: A `requests.Session`.
        harmless: It gets the `PreparedRequest`, and says whether that changes nothing that matters.
        not_processed: It gets the `Response`, and says whether that means that nothing happened.
        repeatable: It gets the `PreparedRequest`, and says whether that may be sent twice.
        stop_on_doubt: Whether a write in doubt stops every other write, or only the same one.

    Returns:
        A watcher that makes the promise of `watched_clients`. Watching again gives the same one.

    Raises:
        TypeError: The client is of another kind, or an option has the wrong type.
        ValueError: The client is already watched with other options.
        RuntimeError: This version of the library lacks a method that we wrap.

    Example:
        >>> import requests
        >>> from recovery_evidence.adapters.requests import watch
        >>> from recovery_evidence.recording import AttemptSealedError
        >>> session = requests.Session()
        >>> watcher = watch(session, harmless=lambda request: request.method == "GET")
        >>> try:
        ...     session.post("http://localhost/charges")
        ... except AttemptSealedError:
        ...     print("not sent, as no attempt is open")
        not sent, as no attempt is open
    """
    if not isinstance(client, requests.Session):
        wrong_client(client, "a requests.Session")
    rules = Rules(
        harmless=harmless,
        not_processed=not_processed,
        repeatable=repeatable,
        stop_on_doubt=stop_on_doubt,
    )
    return watch_client(client, rules, "requests")
