"""Marks for requests. Needs the `requests` extra."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from typing_extensions import override

from .._extras import needs_extra
from ._http import (
    MOCKS,
    NO_COVERAGE,
    ClientCall,
    HookCoverage,
    Hop,
    HttpWatcher,
    Outgoing,
    Settings,
    class_version,
    defining_package,
    note_watched,
    wrong_client,
)

with needs_extra("requests"):
    import requests
    from requests.adapters import BaseAdapter, HTTPAdapter
    from requests.utils import prepend_scheme_if_needed, select_proxy
    from urllib3.exceptions import EmptyPoolError, ReadTimeoutError

    from ._urllib3 import Sending, hook_manager, watch_body

__all__ = ["watch"]

# The last hop in this context that was answered with a redirect.
_redirect: ContextVar[tuple[Hop, requests.PreparedRequest] | None] = ContextVar(
    "recovery_evidence.requests", default=None
)

# An adapter with its own version of any of these may use connections that have no hook.
_ROUTING = ("send", "get_connection_with_tls_context", "proxy_manager_for", "cert_verify")


def watch(
    client: requests.Session,
    harmless: Callable[[requests.PreparedRequest], bool] | None = None,
    not_processed: Callable[[requests.Response], bool] | None = None,
    *,
    repeatable: Callable[[requests.PreparedRequest], bool] | None = None,
    stop_on_doubt: bool = False,
) -> HttpWatcher:
    """Make a session mark the current attempt just before each request's first byte.

    Call it once, where the client is made. From then on, a request that is not `harmless` raises
    `AttemptSealedError`, unsent, unless it is made in an attempt or in a `find` or `void` hook.

    Args:
        client: A `requests.Session`. Once watched, it cannot be copied or pickled.
        harmless: Your promise that a request changes nothing that matters, so that it needs no
            attempt and leaves no mark. It gets the `PreparedRequest`, and must answer a `bool`.
        not_processed: Your promise that a response means that nothing happened, which takes back
            that request's mark. It gets the `Response`, whose body has not been read yet.
        repeatable: Your promise that a request may go although it repeats one in doubt, which is
            one that was sent and then failed. It gets what `harmless` gets. It replaces the
            default, which allows GET, HEAD, OPTIONS and an unchanged idempotency key.
        stop_on_doubt: Once a request is in doubt, treat each later write of the attempt as a
            repeat, whatever its URL or body, and refuse it. Use it for an SDK that signs each
            resend afresh.

    Returns:
        The client's watcher, for `attempt` or `once`. You need not keep it if you give them
        `watched_clients`. Watching a client again gives the same watcher.

    Raises:
        TypeError: The client is of another kind, or an option has the wrong type.
        ValueError: The session is already watched with other options, or one of its adapters
            has `max_retries`.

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
    settings = Settings(harmless, not_processed, repeatable, stop_on_doubt)
    watcher = getattr(client.get_adapter, "__self__", None)
    if isinstance(watcher, _Watcher):
        return watcher._again(settings)
    return _Watcher(client, settings)._registered(client)


class _Watcher(HttpWatcher):
    """Every hop asks the session for its adapter, so adapters mounted later are covered too."""

    def __init__(self, session: requests.Session, settings: Settings) -> None:
        super().__init__(*settings)
        self._session = session
        self._prepare()
        self._theirs = vars(session).get("get_adapter")
        self._their_send = vars(session).get("send")
        vars(session).update(
            get_adapter=self._get_adapter, send=self._send, __getstate__=_refuse_copy
        )

    @override
    def _is_installed(self) -> bool:
        return vars(self._session).get("get_adapter") == self._get_adapter

    @override
    def _prepare(self) -> None:
        for adapter in list(self._session.adapters.values()):
            _refuse_retries(adapter)

    @override
    def _is_timeout(self, error: BaseException) -> bool:
        if isinstance(error, (requests.Timeout, EmptyPoolError)):
            return True
        # requests wraps a timeout in the response's body as a connection error.
        wrapped = error.args[0] if error.args else None
        return isinstance(error, requests.ConnectionError) and isinstance(wrapped, ReadTimeoutError)

    def _send(self, *arguments: Any, **options: Any) -> Any:
        with ClientCall():
            return (self._their_send or class_version(self._session, "send"))(*arguments, **options)

    def _get_adapter(self, url: str) -> "_WatchedAdapter":
        session = self._session
        adapter = self._theirs(url) if self._theirs else type(session).get_adapter(session, url)
        return _WatchedAdapter(self, adapter)


class _WatchedAdapter:
    """Stands in for an adapter, which other sessions may share, and passes all else through."""

    _watcher: _Watcher
    _adapter: BaseAdapter

    def __init__(self, watcher: _Watcher, adapter: BaseAdapter) -> None:
        vars(self).update(_watcher=watcher, _adapter=adapter)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_adapter"), name)

    @override
    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._adapter, name, value)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        _refuse_retries(self._adapter)
        hop = self._begin(request)
        with hop.noting_failure():
            hop.admit()
            coverage = _hook_connections(self._adapter, request, options.get("proxies"))
            if not coverage.first_byte:
                hop.mark()
            with Sending(hop):
                response = self._adapter.send(request, **options)
            vars(response)["connection"] = self  # auth flows send their next request through this
            try:
                _note_answer(hop, response, coverage)
            except BaseException:
                response.close()
                raise
        if response.is_redirect:
            _redirect.set((hop, request))
        return response

    def _begin(self, request: requests.PreparedRequest) -> Hop:
        body = b"" if request.body is None else request.body
        outgoing = Outgoing.of(request.method or "", request.url, request.headers, body)
        hop = Hop(self._watcher, request, outgoing)
        note_watched(request)
        if (redirect := _redirect.get()) is not None:
            last, original = redirect
            # A redirect's request is a copy, which shares the original's hooks.
            if request.hooks is original.hooks and request is not original:
                hop.follows(last)
                _redirect.set(None)
        ClientCall.note(hop)
        return hop


def _note_answer(hop: Hop, response: requests.Response, coverage: HookCoverage) -> None:
    note_watched(response)
    status = response.status_code or 200  # a mock may leave it out
    if hop.is_interim(status):  # from a connection that we could not hook
        raise requests.ConnectionError(f"got the interim response {status}, and no final one")
    hop.answered(response, status, saw_every_send=coverage.every_send)
    watch_body(response.raw, hop)


def _refuse_copy() -> NoReturn:
    raise TypeError("a watched session cannot be copied or pickled: the copy would not mark")


def _refuse_retries(adapter: BaseAdapter) -> None:
    # Even "connect errors only" is unsafe: behind a proxy, urllib3 takes a reset for one.
    wrapped = [each for each in vars(adapter).values() if isinstance(each, BaseAdapter)]
    for each in (adapter, *wrapped):
        retries = getattr(each, "max_retries", 0)
        if getattr(retries, "total", retries) != 0:
            raise ValueError("a watched session must not resend by itself: set max_retries=0")


def _hook_connections(adapter: BaseAdapter, request: Any, proxies: Any) -> HookCoverage:
    """Make the adapter's connections call the current hop, and say how much that shows."""
    if not isinstance(adapter, HTTPAdapter):
        return NO_COVERAGE
    proxy = select_proxy(request.url, proxies)
    manager = adapter.poolmanager
    if proxy:
        manager = adapter.proxy_manager_for(prepend_scheme_if_needed(proxy, "http"))
    coverage = hook_manager(manager)
    packages = {defining_package(getattr(adapter, method, None)) for method in _ROUTING}
    return HookCoverage(
        first_byte=coverage.first_byte and packages == {"requests"},
        every_send=coverage.every_send and packages <= {"requests", *MOCKS},
    )
