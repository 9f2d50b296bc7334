"""urllib3, by itself or under requests and botocore. Each of its tries is one send."""

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from threading import Event
from types import ModuleType
from typing import Any

from ..exchange import Exchange, Sending, begin
from ..places import Place, find_place
from ..request import make_request
from ..wrapper import Handlers, Library, defining_package
from .http_client import OF_RESPONSE, Method, mark_if_unknown, url_of

# A manager or a pool with its own version of any of these may never reach our wrappers.
_MANAGER_ROUTING = ("connection_from_host", "connection_from_pool_key", "_new_pool")
_POOL_ROUTING = ("urlopen", "_make_request")

# It is set once the current call of `urlopen` has got as far as a try, or has called itself again.
_has_tried: ContextVar[Event | None] = ContextVar("recovery_evidence.urllib3", default=None)


def reaches_wrappers(manager: Any) -> bool:
    """For the clients above us, which hand their requests to this pool manager."""
    library = sys.modules["urllib3"]
    if type(manager) not in (library.PoolManager, library.ProxyManager):
        return False
    pools = manager.pool_classes_by_scheme.values()
    methods = [getattr(manager, name) for name in _MANAGER_ROUTING]
    methods += (getattr(pool, name, None) for pool in pools for name in _POOL_ROUTING)
    return all(defining_package(each) == "urllib3" for each in methods)


def _begin(pool: Any, method: str, target: str, body: object, headers: Any) -> Sending | None:
    def make_exchange(place: Place | None) -> Exchange:
        url = url_of(pool.scheme, pool.host, pool.port, target)
        content = b"" if body is None else body
        seen = make_request(method, url, (headers or {}).items(), content)
        return Exchange(place, seen, stream=body)

    return begin(method, target, make_exchange)


def _open(urlopen: Method, pool: Any, /, method: str, url: str, *rest: Any, **options: Any) -> Any:
    """A full pool or a proxy's tunnel can fail a request before its first try."""
    if find_place() is None:
        return urlopen(method, url, *rest, **options)
    around, has_tried = _note_try(), Event()
    try:
        _has_tried.set(has_tried)
        return urlopen(method, url, *rest, **options)
    except Exception as error:
        given = dict(zip(("body", "headers"), rest, strict=False)) | options
        body, headers = given.get("body"), given.get("headers") or pool.headers
        if not has_tried.is_set() and (sending := _begin(pool, method, url, body, headers)):
            sending.failed(error)
        raise
    finally:
        _has_tried.set(around)


def _note_try() -> Event | None:
    if (has_tried := _has_tried.get()) is not None:
        has_tried.set()
    return has_tried


def _try(
    send: Method, pool: Any, /, conn: Any, method: str, url: str, *rest: Any, **options: Any
) -> Any:
    _note_try()
    sending = _begin(pool, method, url, options.get("body"), options.get("headers"))
    if sending is None:
        return send(conn, method, url, *rest, **options)
    with sending:
        mark_if_unknown(sending, conn)
        response = send(conn, method, url, *rest, **options)
        try:
            sending.answered(response.status, response.headers.items())
        except BaseException:
            response.close()
            raise
    watch_body(response, sending)
    return response


def watch_body(response: Any, sending: Sending) -> None:
    """urllib3 reads chunks and decodes them by itself, so the wire does not see that fail."""
    theirs = sys.modules["urllib3"].HTTPResponse
    is_plain = type(response) is theirs
    if is_plain and not response.isclosed():
        vars(response)[OF_RESPONSE] = sending
        response.__class__ = _watched_class(theirs)


@cache
def _watched_class(theirs: Any) -> type:
    def watch(name: str) -> Method:
        def read(response: Any, /, *arguments: Any, **options: Any) -> Any:
            with vars(response)[OF_RESPONSE].reading():
                return getattr(theirs, name)(response, *arguments, **options)

        return read

    def read_chunked(response: Any, /, *arguments: Any, **options: Any) -> Iterator[bytes]:
        with vars(response)[OF_RESPONSE].reading():
            yield from theirs.read_chunked(response, *arguments, **options)

    reads = {name: watch(name) for name in ("read", "read1") if name in vars(theirs)}
    return type(theirs.__name__, (theirs,), {"read_chunked": read_chunked, **reads})


def _is_timeout(library: ModuleType, error: object) -> bool:
    errors = library.exceptions
    error = error.reason if isinstance(error, errors.MaxRetryError) else error
    is_refusal = isinstance(error, errors.NewConnectionError)  # it derives from a timeout
    return isinstance(error, (errors.TimeoutError, errors.EmptyPoolError)) and not is_refusal


_POOL: Handlers = {"HTTPConnectionPool.urlopen": _open, "HTTPConnectionPool._make_request": _try}
LIBRARIES = [Library("urllib3", _POOL, _is_timeout)]
