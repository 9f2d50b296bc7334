"""Marks for requests. Needs the `requests` extra."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, NoReturn

from typing_extensions import override

from .._extras import needs_extra
from .._locking import locked
from ._http import Hook, Hop, HttpWatcher, is_unpatched

with needs_extra("requests"):
    import requests
    import urllib3
    from requests.adapters import BaseAdapter, HTTPAdapter
    from requests.utils import prepend_scheme_if_needed, select_proxy
    from urllib3.exceptions import EmptyPoolError, ReadTimeoutError

__all__ = ["watch"]

_hop: ContextVar[Hop | None] = ContextVar("recovery_evidence.requests", default=None)

# An adapter with its own version of any of these may use connections that have no hook.
_ROUTING = ("send", "get_connection_with_tls_context", "proxy_manager_for", "cert_verify")


def watch(
    client: requests.Session,
    harmless: Callable[[requests.PreparedRequest], bool] | None = None,
    not_processed: Callable[[requests.Response], bool] | None = None,
) -> HttpWatcher:
    """Make a session mark the current attempt just before each request's first byte.

    `harmless` exempts a request; any other outside an open attempt is refused, unsent.
    `not_processed` is your promise that a response means that nothing happened.
    An adapter with `max_retries` is a `ValueError`.
    """
    if not isinstance(client, requests.Session):
        raise TypeError(f"client: expected a requests.Session, got {type(client).__name__}")
    watcher = getattr(client.get_adapter, "__self__", None)
    if isinstance(watcher, _Watcher):
        return watcher._again(harmless, not_processed)
    return _Watcher(client, harmless, not_processed)


class _Watcher(HttpWatcher):
    """Every hop asks the session for its adapter, so adapters mounted later are covered too."""

    def __init__(
        self, session: requests.Session, harmless: Hook | None, not_processed: Hook | None
    ) -> None:
        super().__init__(harmless, not_processed)
        self._session = session
        self._prepare()
        self._theirs = vars(session).get("get_adapter")
        vars(session).update(get_adapter=self._get_adapter, __getstate__=_refuse_copy)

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
        hop = Hop(self._watcher, request)
        if not _hook_connections(self._adapter, request, options.get("proxies")):
            hop.mark()
        token = _hop.set(hop)
        try:
            response = self._adapter.send(request, **options)
        finally:
            _hop.reset(token)
            hop.landed()
        vars(response)["connection"] = self  # auth flows send their next request through this
        resends = getattr(getattr(response.raw, "retries", None), "history", ())
        try:
            hop.answered(response, speaks_for_all=not resends)
        except BaseException:
            response.close()
            raise
        return response


def _refuse_copy() -> NoReturn:
    raise TypeError("a watched session cannot be copied or pickled: the copy would not mark")


def _refuse_retries(adapter: BaseAdapter) -> None:
    # Even "connect errors only" is unsafe: behind a proxy, urllib3 takes a reset for one.
    wrapped = [each for each in vars(adapter).values() if isinstance(each, BaseAdapter)]
    for each in (adapter, *wrapped):
        retries = getattr(each, "max_retries", 0)
        if getattr(retries, "total", retries) != 0:
            raise ValueError("a watched session must not resend by itself: set max_retries=0")


def _hook_connections(adapter: BaseAdapter, request: Any, proxies: Any) -> bool:
    """Make the adapter's connections call the current hop. False if they may not all do so."""
    if not isinstance(adapter, HTTPAdapter):
        return False
    proxy = select_proxy(request.url, proxies)
    manager = adapter.poolmanager
    if proxy:
        manager = adapter.proxy_manager_for(prepend_scheme_if_needed(proxy, "http"))
    if type(manager) not in (urllib3.PoolManager, urllib3.ProxyManager):
        return False
    hooked = _pools.hook(manager)
    return hooked and all(is_unpatched(adapter, method, "requests") for method in _ROUTING)


class _Pools:
    """One lock serves every session, since sessions may share an adapter."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    @locked
    def hook(self, manager: Any) -> bool:
        pools = manager.pool_classes_by_scheme
        if not all(isinstance(pool, type) for pool in pools.values()):
            return False
        hooked = {scheme: _hooked_pool(pool) for scheme, pool in pools.items()}
        if hooked != pools:
            try:
                manager.pool_classes_by_scheme = hooked
                manager.clear()  # the connections pooled so far have no hook
            except BaseException:
                manager.pool_classes_by_scheme = pools  # so that the next request clears them
                raise
        return True


_pools = _Pools()


class _MarksFirst:
    """Goes in front of a urllib3 connection class."""

    def request(self: Any, *arguments: Any, **options: Any) -> None:
        hop = _hop.get()
        if hop is not None:
            if self.sock is None:
                self.connect()  # plain HTTP would connect lazily, after the mark
            hop.before_first_byte()
        super().request(*arguments, **options)  # type: ignore[misc]


def _hooked_pool(pool: Any) -> Any:
    plain = vars(pool).get("_unhooked", pool)
    return _subclass(plain, plain.ConnectionCls)  # which recorders such as vcrpy swap


@cache
def _subclass(pool: type, connection: type) -> type:
    if issubclass(connection, _MarksFirst):
        return pool
    marking = type(connection.__name__, (_MarksFirst, connection), {})
    return type(pool.__name__, (pool,), {"ConnectionCls": marking, "_unhooked": pool})
