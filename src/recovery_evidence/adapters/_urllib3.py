"""The hook inside urllib3's connections, for every client that is built on them."""

import http.client
import threading
from contextvars import ContextVar
from functools import cache
from typing import Any

import urllib3
from typing_extensions import override

from .._locking import locked
from ._http import NO_COVERAGE, HookCoverage, Hop, is_unpatched, note_watched

__all__ = ["Sending", "hook_manager", "watch_body"]

_hop: ContextVar[Hop | None] = ContextVar("recovery_evidence.urllib3", default=None)

# A manager or pool with its own version of any of these may use connections that have no hook.
_MANAGER_ROUTING = ("connection_from_host", "connection_from_pool_key", "_new_pool")
_POOL_ROUTING = ("_get_conn", "_new_conn", "_make_request")
# botocore's connections add `Expect: 100-continue`, and never resend.
_KNOWN = ("urllib3", "botocore")


class Sending:
    """Inside this block, hooked connections call the hop before their first byte.

    It is a class because `contextlib.contextmanager` assigns to an exception that passes through,
    which fails if that is a frozen dataclass.
    """

    def __init__(self, hop: Hop) -> None:
        self._hop = hop

    def __enter__(self) -> None:
        self._token = _hop.set(self._hop)

    def __exit__(self, *_: object) -> None:
        _hop.reset(self._token)


def hook_manager(manager: Any) -> HookCoverage:
    """Hook a pool manager's connections. Call it before each request, as pools can be swapped."""
    if type(manager) not in (urllib3.PoolManager, urllib3.ProxyManager) or not _pools.hook(manager):
        return NO_COVERAGE
    pools = manager.pool_classes_by_scheme.values()
    first_byte = all(is_unpatched(manager, name, "urllib3") for name in _MANAGER_ROUTING) and all(
        is_unpatched(pool, name, "urllib3") for pool in pools for name in _POOL_ROUTING
    )
    return HookCoverage(first_byte, every_send=first_byte and all(map(_sends_once, pools)))


def _sends_once(pool: Any) -> bool:
    connection = getattr(pool.ConnectionCls, "_unhooked", None)
    return is_unpatched(pool, "urlopen", "urllib3") and all(
        is_unpatched(connection, name, *_KNOWN) for name in ("request", "getresponse")
    )


class _Pools:
    """One lock serves every client, since clients may share a manager."""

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

    def getresponse(self: Any, *arguments: Any, **options: Any) -> Any:
        response = super().getresponse(*arguments, **options)  # type: ignore[misc]
        hop = _hop.get()
        if hop is not None and hop.is_interim(response.status):
            # One that `_SkipsInterim` could not skip. The next request must not read what follows.
            self.close()
            raise http.client.HTTPException(f"got the interim response {response.status}")
        return response


class _SkipsInterim:
    """http.client skips a 100, but takes a 102 or 103 for the final response.

    The real one would stay on the pooled connection, and answer the next request.
    """

    def _read_status(self) -> tuple[str, int, str]:
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if 102 <= status < 200 else status, reason


def _hooked_pool(pool: Any) -> Any:
    plain = vars(pool).get("_unhooked", pool)
    return _subclass(plain, plain.ConnectionCls)  # which recorders such as vcrpy swap


@cache
def _subclass(pool: type, connection: type) -> type:
    if issubclass(connection, _MarksFirst):
        return pool
    members = {"_unhooked": connection}
    if isinstance(response := getattr(connection, "response_class", None), type):
        members["response_class"] = type(response.__name__, (_SkipsInterim, response), {})
    marking = type(connection.__name__, (_MarksFirst, connection), members)
    return type(pool.__name__, (pool,), {"ConnectionCls": marking, "_unhooked": pool})


def watch_body(response: Any, hop: Hop) -> None:
    """Tell the hop if reading this urllib3 response fails."""
    if isinstance(response, urllib3.HTTPResponse):
        note_watched(response)
    # Wrappers on the instance would form a cycle, and keep a dropped response's socket open.
    if type(response) is urllib3.HTTPResponse:
        vars(response)["_hop"] = hop
        response.__class__ = _WatchedResponse


class _WatchedResponse(urllib3.HTTPResponse):
    _hop: Hop

    @override
    def read(self, *arguments: Any, **options: Any) -> bytes:
        with self._hop.noting_failure():
            return super().read(*arguments, **options)

    @override
    def read1(self, *arguments: Any, **options: Any) -> bytes:
        with self._hop.noting_failure():
            return super().read1(*arguments, **options)

    @override
    def read_chunked(self, *arguments: Any, **options: Any) -> Any:
        with self._hop.noting_failure():
            yield from super().read_chunked(*arguments, **options)
