"""httpx and httpx2, sync and async, with httpcore and httpcore2 as their wire."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from ..._threads import run_blocking
from ..exchange import ClientCall, Exchange, Sending, begin, join
from ..places import Place, note_sent_outside
from ..request import make_request
from ..rules import rules_of
from ..wrapper import MOCKS, Library, defining_package

_PAST_CONNECTING = ("ReadError", "WriteError", "ReadTimeout", "WriteTimeout", "RemoteProtocolError")
_READS, _ASYNC_READS = ("iter_bytes", "iter_raw"), ("aiter_bytes", "aiter_raw")
_ON_RESPONSE = (*_READS, *_ASYNC_READS, "__getstate__")

Method = Callable[..., Any]


# The client.


def _call(send: Method, client: object, /, *arguments: Any, **options: Any) -> Any:
    with ClientCall():
        return send(*arguments, **options)


async def _acall(send: Method, client: object, /, *arguments: Any, **options: Any) -> Any:
    with ClientCall():
        return await send(*arguments, **options)


def _send(send: Method, client: Any, request: Any) -> Any:
    """This comes after the client's request hooks, and before its response hooks."""
    sending = _begin(client, request)
    if sending is None:
        return send(request)
    with sending:
        run_blocking(mark_if_unknown(sending, client, request.url, blocking=True))
        response = send(request)
        try:
            sending.answered(response.status_code, response.headers.raw, subject=response)
        except BaseException:
            response.close()
            raise
    _watch_body(response, sending, _read, _READS)
    return response


async def _asend(send: Method, client: Any, request: Any) -> Any:
    sending = _begin(client, request)
    if sending is None:
        return await send(request)
    with sending:
        await mark_if_unknown(sending, client, request.url, blocking=False)
        response = await send(request)
        try:
            sending.answered(response.status_code, response.headers.raw, subject=response)
        except BaseException:
            await response.aclose()
            raise
    _watch_body(response, sending, _aread, _ASYNC_READS)
    return response


def _begin(client: Any, request: Any) -> Sending | None:
    rules = rules_of(client)

    def make_exchange(place: Place | None) -> Exchange:
        library = library_of(client)
        body = b"".join(request.stream) if isinstance(request.stream, library.ByteStream) else None
        described = make_request(request.method, request.url, request.headers.raw, body)
        return Exchange(
            place,
            described,
            stream=_parts_of(request.stream),
            client=rules,
            subject=request,
            past_connecting=tuple(getattr(library, name) for name in _PAST_CONNECTING),
        )

    target = request.url.raw_path.decode("latin-1")
    return begin(request.method, target, make_exchange, is_watched=rules is not None)


def _parts_of(stream: object) -> object:
    """httpx streams every multipart form, though only the contents of open files are unknown."""
    if type(stream).__name__ != "MultipartStream":
        return getattr(stream, "_stream", None)
    names = ("name", "value", "filename", "file")
    return [vars(field).get(name) for field in getattr(stream, "fields", ()) for name in names]


def library_of(client: object) -> Any:
    """The package of an httpx or httpx2 client, and None for any other object."""
    # A test may have put a factory in the place of `httpx.Client`, so that name is not asked.
    for cls in type(client).__mro__:
        if cls.__name__ == "BaseClient" and cls.__module__ in ("httpx._client", "httpx2._client"):
            return sys.modules[cls.__module__.partition(".")[0]]
    return None


class _Route(NamedTuple):
    reaches_wire: bool
    hides_resends: bool


async def mark_if_unknown(sending: Sending, client: Any, url: object, *, blocking: bool) -> None:
    """Only the library's own transport is sure to reach our wrappers on the wire."""
    route = _route(client, url, "handle_request" if blocking else "handle_async_request")
    if not route.reaches_wire:
        await sending.mark_at_once(hides_resends=route.hides_resends, blocking=blocking)


def _route(client: Any, url: object, handle: str) -> _Route:
    library = library_of(client)
    own = {library.__name__, library.__name__.replace("httpx", "httpcore")}
    try:
        transport = client._transport_for_url(url)
        methods = [client._send_single_request, client._transport_for_url]
        methods.append(getattr(transport, handle))
        in_process = (library.MockTransport, library.ASGITransport, library.WSGITransport)
        if not (is_in_process := isinstance(transport, in_process)):
            methods += (getattr(transport._pool, handle), transport._pool.create_connection)
    except AttributeError:  # a custom transport, or private names that have moved
        return _Route(reaches_wire=False, hides_resends=True)
    others = set(map(defining_package, methods)) - own
    return _Route(reaches_wire=not (others or is_in_process), hides_resends=bool(others - {*MOCKS}))


def _is_timeout(library: ModuleType, error: object) -> bool:
    return isinstance(error, library.TimeoutException)


# The response's body. Every way to read it goes through one of two methods, and only once.


def _watch_body(response: Any, sending: Sending, read: Method, names: tuple[str, ...]) -> None:
    if not response.is_closed:
        for name in names:
            setattr(response, name, partial(read, sending, response, name))
        response.__getstate__ = partial(_state_without_wrappers, response)


def _state_without_wrappers(response: Any) -> dict[str, Any]:
    cls: Any = type(response)
    state = cls.__getstate__(response)
    return {name: value for name, value in state.items() if name not in _ON_RESPONSE}


def _unwrapped(response: Any, name: str) -> Any:
    """The first read takes our wrappers off again, since they make a cycle that holds the body."""
    for each in _ON_RESPONSE:
        vars(response).pop(each, None)
    return getattr(response, name)


def _read(
    sending: Sending, response: Any, name: str, *arguments: Any, **options: Any
) -> Iterator[bytes]:
    with sending.reading():
        yield from _unwrapped(response, name)(*arguments, **options)


async def _aread(
    sending: Sending, response: Any, name: str, *arguments: Any, **options: Any
) -> AsyncIterator[bytes]:
    with sending.reading():
        async with aclosing(_unwrapped(response, name)(*arguments, **options)) as chunks:
            async for chunk in chunks:
                yield chunk


# The wire. An HTTP/1.1 connection is marked where it writes the headers, since it cleans up after
# an error there. An HTTP/2 connection is marked before it opens a stream, since waiting for the
# journal any later would corrupt its other streams.


def _begin_on_wire(request: Any) -> Sending | None:
    method = request.method.decode("latin-1")

    def make_exchange(place: Place | None) -> Exchange:
        url = bytes(request.url).decode("latin-1")
        body = getattr(request.stream, "_content", None)
        return Exchange(place, make_request(method, url, request.headers, body))

    target = request.url.target.decode("latin-1")
    # A tunnel through a proxy changes nothing, so it is left alone unless the caller asked for it.
    return join(method, target) if method == "CONNECT" else begin(method, target, make_exchange)


async def _first_byte(connection: object, request: Any, *, blocking: bool) -> None:
    method = request.method.decode("latin-1")
    if (joined := join(method, request.url.target.decode("latin-1"))) is not None:
        await joined.first_byte(connection, blocking=blocking)
    elif method != "CONNECT":
        note_sent_outside(method)


def _handle(handle: Method, connection: object, request: Any) -> Any:
    sending = _begin_on_wire(request)
    if sending is None:
        return handle(request)
    with sending:
        response = handle(request)
        sending.answered(response.status, response.headers)
        return response


async def _ahandle(handle: Method, connection: object, request: Any) -> Any:
    sending = _begin_on_wire(request)
    if sending is None:
        return await handle(request)
    with sending:
        response = await handle(request)
        sending.answered(response.status, response.headers)
        return response


def _after_first_byte(send: Method, connection: object, request: Any) -> Any:
    run_blocking(_first_byte(connection, request, blocking=True))
    return send(request)


async def _aafter_first_byte(send: Method, connection: object, request: Any) -> Any:
    await _first_byte(connection, request, blocking=False)
    return await send(request)


def _handle_http2(handle: Method, connection: object, request: Any) -> Any:
    return _handle(partial(_after_first_byte, handle, connection), connection, request)


async def _ahandle_http2(handle: Method, connection: object, request: Any) -> Any:
    return await _ahandle(partial(_aafter_first_byte, handle, connection), connection, request)


_CLIENT = {
    "Client.send": _call,
    "Client._send_single_request": _send,
    "AsyncClient.send": _acall,
    "AsyncClient._send_single_request": _asend,
}
_HTTP11 = {
    "HTTP11Connection.handle_request": _handle,
    "HTTP11Connection._send_request_headers": _after_first_byte,
    "AsyncHTTP11Connection.handle_async_request": _ahandle,
    "AsyncHTTP11Connection._send_request_headers": _aafter_first_byte,
}

# Without h2, httpcore never loads its modules for HTTP/2.
LIBRARIES = [
    library
    for suffix in ("", "2")
    for library in (
        Library(f"httpx{suffix}", _CLIENT, _is_timeout),
        Library(f"httpcore{suffix}", _HTTP11),
        Library(f"httpcore{suffix}._sync.http2", {"HTTP2Connection.handle_request": _handle_http2}),
        Library(
            f"httpcore{suffix}._async.http2",
            {"AsyncHTTP2Connection.handle_async_request": _ahandle_http2},
        ),
    )
]
