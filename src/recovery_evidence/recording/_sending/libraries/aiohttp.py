"""aiohttp. Below its middlewares, each send connects, sends the request and starts the response."""

import sys
from contextvars import ContextVar
from functools import partial
from typing import Any

import attrs
from typing_extensions import override

from ..._context import put_back
from ..._errors import AttemptSealedError
from ..exchange import ClientCall, Exchange, Sending, begin, join
from ..places import Place, find_place, note_sent_outside
from ..request import make_request
from ..rules import rules_of
from ..wrapper import Library, defining_package
from .http_client import Method

_OF_PROTOCOL = "_recovery_evidence_send"
_RESENT_METHODS = ("PUT", "DELETE")
_READS = ("read", "readany", "readchunk", "readexactly", "readline", "readuntil")
_ITERATORS = ("iter_any", "iter_chunked", "iter_chunks")

# The errors with which the current call of a session has lost a connection.
_resets: ContextVar[list[Exception] | None] = ContextVar("recovery_evidence.aiohttp", default=None)


@attrs.define
class _Send:
    """It waits on the connection's protocol, which each of the three steps is given."""

    sending: Sending
    upgrades: bool
    is_marked: bool = False


async def _call(request: Method, session: object, /, *arguments: Any, **options: Any) -> Any:
    if find_place() is None:
        return await request(*arguments, **options)
    around, resets = _resets.get(), list[Exception]()
    try:
        _resets.set(resets)
        with ClientCall():
            return await request(*arguments, **options)
    finally:
        put_back(_resets, resets, around)


def _begin(request: Any) -> _Send | None:
    rules = None if request._session is None else rules_of(request._session)

    def make_exchange(place: Place | None) -> Exchange:
        body = request.body
        if isinstance(body, sys.modules["aiohttp"].BytesPayload):
            body = body._value
        seen = make_request(request.method, request.url, request.headers.items(), body)
        payloads = [part for part, *_ in getattr(body, "_parts", None) or [(body,)]]
        stream = [getattr(each, "_value", None) for each in payloads]
        return Exchange(place, seen, client=rules, subject=request, stream=stream)

    target = request.url.raw_path
    try:
        sending = begin(request.method, target, make_exchange, is_watched=rules is not None)
    except AttemptSealedError:
        # aiohttp resends these once by itself. The caller expects the error that it would hide.
        resets = _resets.get()
        if not (resets and request.method in _RESENT_METHODS):
            raise
    else:
        return None if sending is None else _Send(sending, "upgrade" in request.headers)
    raise resets.pop()


async def _connect(
    connect: Method, connector: object, /, req: Any, *rest: Any, **options: Any
) -> Any:
    if (send := _begin(req)) is None:
        connection = await connect(req, *rest, **options)
        vars(connection.protocol).pop(_OF_PROTOCOL, None)  # an earlier send may not have ended
        return connection
    with send.sending.reading():
        if defining_package(req.send) != "aiohttp":  # it may never reach our wrapper
            await send.sending.mark_at_once(hides_resends=True, blocking=False)
            send.is_marked = True
        connection = await connect(req, *rest, **options)
        vars(connection.protocol)[_OF_PROTOCOL] = send
    return connection


async def _send(write: Method, request: Any, /, conn: Any) -> Any:
    send = vars(conn.protocol).get(_OF_PROTOCOL)
    if send is None and request.method == "CONNECT":  # a proxy's tunnel changes nothing
        join(request.method, "")
        return await write(conn)
    if (send := send or _begin(request)) is None:  # a custom connector may have passed us by
        note_sent_outside(request.method)
        return await write(conn)
    with send.sending.reading():
        vars(conn.protocol)[_OF_PROTOCOL], send.is_marked = send, True
        await send.sending.first_byte(conn, blocking=False)
        return await write(conn)


async def _start(start: Method, response: Any, /, connection: Any) -> Any:
    protocol, library = connection.protocol, sys.modules["aiohttp"]
    if (send := vars(protocol).pop(_OF_PROTOCOL, None)) is None:
        return await start(connection)
    with send.sending.reading():
        if not send.is_marked:  # the request has left by a way that we do not know
            await send.sending.mark_at_once(hides_resends=True, blocking=False)
        try:
            result = await start(connection)
        except (library.ClientOSError, library.ServerDisconnectedError) as error:
            if (resets := _resets.get()) is not None:
                resets[:] = [error]
            raise
        if response.status < 200 and not send.upgrades:
            protocol.close()  # aiohttp has pooled it by now, and a later request would read on
            raise library.ClientConnectionError("got the interim response 101, and no final one")
        send.sending.answered(response.status, response.headers.items(), subject=response)
    if not response.content.is_eof() or response.content.exception() is not None:
        response.content = _WatchedBody(response.content, send.sending)
    return result


class _WatchedBody:
    """Stands in for a response's `content`, which takes no attributes, to see a read fail."""

    _reader: Any
    _sending: Sending

    def __init__(self, reader: object, sending: Sending) -> None:
        vars(self).update(_reader=reader, _sending=sending)

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        return type(self._reader)  # aiohttp checks this when one body is sent on as another

    def __getattr__(self, name: str) -> Any:
        reader = object.__getattribute__(self, "_reader")
        if name in _READS:
            return partial(self._read, getattr(reader, name))
        if name in _ITERATORS:  # these are built on the reads of the object that they are given
            return partial(getattr(type(reader), name), self)
        return getattr(reader, name)

    @override
    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._reader, name, value)

    def __aiter__(self) -> Any:
        return type(self._reader).__aiter__(self)

    async def _read(self, read: Method, *arguments: Any, **options: Any) -> Any:
        with self._sending.reading():
            return await read(*arguments, **options)


_HANDLERS = {
    "ClientSession._request": _call,
    "BaseConnector.connect": _connect,
    "ClientRequest.send": _send,
    "ClientResponse.start": _start,
}
LIBRARIES = [Library("aiohttp", _HANDLERS)]
