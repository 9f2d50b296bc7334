"""Marks for httpx and httpx2, sync and async. Needs the `httpx` or the `httpx2` extra."""

from __future__ import annotations

import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, overload

from typing_extensions import override

from .._extras import needs_extra
from ._http import (
    BLIND,
    MOCKS,
    Call,
    Hook,
    Hop,
    HttpWatcher,
    Outgoing,
    Sight,
    author,
    class_version,
    wrong_client,
)

if TYPE_CHECKING:
    import httpx
    import httpx2
elif find_spec("httpx2") is None:
    with needs_extra("httpx", "httpx2"):
        import httpx

__all__ = ["watch"]

_FIRST_BYTE = ("http11.send_request_headers.started", "http2.send_request_headers.started")
_READS, _ASYNC_READS = ("iter_bytes", "iter_raw"), ("aiter_bytes", "aiter_raw")
_WRAPPED = (*_READS, *_ASYNC_READS, "__getstate__")
_SEND = "_send_single_request"  # one hop, after the request hooks and before the response hooks
_CALL = "_send_handling_auth"  # all the hops of one call, with their hooks
_OURS = "recovery_evidence"  # our key among a request's extensions


@overload
def watch(
    client: httpx.Client | httpx.AsyncClient,
    harmless: Callable[[httpx.Request], bool] | None = None,
    not_processed: Callable[[httpx.Response], bool] | None = None,
    *,
    repeatable: Callable[[httpx.Request], bool] | None = None,
) -> HttpWatcher: ...
@overload
def watch(
    client: httpx2.Client | httpx2.AsyncClient,
    harmless: Callable[[httpx2.Request], bool] | None = None,
    not_processed: Callable[[httpx2.Response], bool] | None = None,
    *,
    repeatable: Callable[[httpx2.Request], bool] | None = None,
) -> HttpWatcher: ...
def watch(
    client: Any,
    harmless: Hook | None = None,
    not_processed: Hook | None = None,
    *,
    repeatable: Hook | None = None,
) -> HttpWatcher:
    """Make `client` mark the current attempt just before each request's first byte.

    `harmless` exempts a request; any other outside an open attempt is refused, unsent.
    `not_processed` is your promise that a response means that nothing happened.
    `repeatable` is your promise that a request may repeat one that failed after it was sent.
    """
    library = _library_of(client)
    for hook in client.event_hooks["request"]:
        watcher = getattr(hook, "__self__", None)
        if isinstance(watcher, _Watcher) and watcher._client is client:
            return watcher._again(harmless, not_processed, repeatable)
    kind = _AsyncWatcher if isinstance(client, library.AsyncClient) else _Watcher
    return kind(client, library, harmless, not_processed, repeatable)


def _library_of(client: object) -> Any:
    # Whoever made the client has imported its library, so we need not load the other.
    for library in map(sys.modules.get, ("httpx", "httpx2")):
        if library is not None and isinstance(client, (library.Client, library.AsyncClient)):
            return library
    wrong_client(client, "an httpx or httpx2 client")


class _Trace:
    """httpcore's `trace` extension for one hop, in front of the caller's own."""

    def __init__(self, passage: _Passage, theirs: Any) -> None:
        self.passage = passage
        self._theirs: Any = theirs._theirs if isinstance(theirs, _Trace) else theirs

    def __call__(self, event: str, info: dict[str, Any]) -> Any:
        if event in _FIRST_BYTE and self.passage.is_new_send(info):
            self.passage.hop.before_first_byte()
        return self._theirs(event, info) if self._theirs else None


class _AsyncTrace(_Trace):
    @override
    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        if event in _FIRST_BYTE and self.passage.is_new_send(info):
            await self.passage.hop.abefore_first_byte()
        if self._theirs:
            await self._theirs(event, info)


class _Passage:
    """A hop, as its request carries it. A redirect's request inherits the last one."""

    def __init__(self, hop: Hop, request: Any) -> None:
        self.hop = hop
        self.request = weakref.ref(request)
        self.is_taken = False
        self._last_send: object = None
        # A client that was given a copy of our hook never takes it, and may send in any way.
        hop.set_astray(True)

    def take(self) -> _Passage:
        self.is_taken = True
        self.hop.set_astray(False)
        Call.note(self.hop)
        return self

    def __enter__(self) -> None:
        """Goes around the sending."""

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self._last_send = None  # it would be a cycle, and hold the body
        if error is not None:
            self.hop.failed(error)

    def is_new_send(self, info: dict[str, Any]) -> bool:
        # A trace that was put in our place may pass us an event again, or a later hop's.
        request = info["request"]
        if info is self._last_send or request.extensions.get(_OURS, self) is not self:
            return False
        self._last_send = info
        return bool(request.method != b"CONNECT" or self.hop.request.method == "CONNECT")


class _Extensions(dict[str, Any]):
    """Gives httpcore our trace, also if instrumentation has put its own in that place."""

    def __init__(self, theirs: dict[str, Any], passage: _Passage, kind: type[_Trace]) -> None:
        self.trace = kind(passage, dict.get(theirs, "trace"))
        super().__init__(theirs, trace=self.trace, **{_OURS: passage})

    @override
    def get(self, key: str, default: Any = None, /) -> Any:
        value, ours = dict.get(self, key, default), self.trace
        return value if value is ours or key != "trace" else type(ours)(ours.passage, value)


class _Watcher(HttpWatcher):
    """A request hook starts each hop. No hook sees a failure, so we also wrap the sending."""

    _trace = _Trace
    _handle = "handle_request"

    def __init__(self, client: Any, library: Any, *hooks: Hook | None) -> None:
        super().__init__(*hooks)
        for private in (_SEND, _CALL):
            if not hasattr(client, private):
                raise RuntimeError(
                    f"{library.__name__} {library.__version__} cannot be watched: no {private}"
                )
        self._client = client
        self._library = library
        self._packages = {library.__name__, library.__name__.replace("httpx", "httpcore")}
        theirs = vars(client).get(_SEND)
        earlier = getattr(theirs, "__self__", None)
        self._theirs: Any = earlier._theirs if isinstance(earlier, _Watcher) else theirs
        vars(client).update({_SEND: self._send, _CALL: self._call})
        self._prepare()

    @override
    def _is_installed(self) -> bool:
        client = self._client
        return (
            self._on_request in client.event_hooks["request"]
            and vars(client).get(_SEND) == self._send
        )

    @override
    def _prepare(self) -> None:
        # Ours sees the request last. A new list, as another thread may be looping over this one.
        hooks = self._client.event_hooks
        if hooks["request"][-1:] != [self._on_request]:
            theirs = [hook for hook in hooks["request"] if hook != self._on_request]
            hooks["request"] = [*theirs, self._on_request]

    @override
    def _is_timeout(self, error: BaseException) -> bool:
        return isinstance(error, self._library.TimeoutException)

    def _on_request(self, request: Any) -> Any:
        self._begin(request)

    def _begin(self, request: Any) -> _Passage:
        is_whole = isinstance(request.stream, self._library.ByteStream)
        body = b"".join(request.stream) if is_whole else None
        # httpx's own look-up of a header costs more than this does for all of them.
        headers = {name.decode("latin-1").lower(): value for name, value in request.headers.raw}
        hop = Hop(self, request, Outgoing.of(request.method, request.url, headers, body))
        if (last := request.extensions.get(_OURS)) is not None:
            if last.request() is request:
                last.take()  # this one replaces it
            elif 300 <= (last.hop.status or 0) < 400:
                hop.redirected_from = last.hop
        passage = _Passage(hop, request)
        request.extensions = _Extensions(request.extensions, passage, self._trace)
        return passage

    def _passage_of(self, request: Any) -> _Passage | None:
        """None once the caller has removed our hook."""
        extensions = request.extensions
        if isinstance(extensions, _Extensions):
            passage = extensions.trace.passage
            if passage.hop.watcher is self and not passage.is_taken:
                return passage.take()
        # A later hook may have displaced it.
        return self._begin(request).take() if self._is_installed() else None

    def _their_send(self) -> Any:
        return self._theirs or class_version(self._client, _SEND)

    def _call(self, *arguments: Any, **options: Any) -> Any:
        with Call():
            return class_version(self._client, _CALL)(*arguments, **options)

    def _send(self, request: Any) -> Any:
        send, passage = self._their_send(), self._passage_of(request)
        if passage is None:
            return send(request)
        hop, sight = passage.hop, self._sight(send, request.url)
        with passage:
            hop.admit()
            if not sight.first_byte:
                hop.mark()
            response = send(request)
        try:
            hop.answered(response, response.status_code, saw_every_send=sight.every_send)
        except BaseException:
            response.close()
            raise
        _watch_body(response, hop, _read, *_READS)
        return response

    def _sight(self, send: object, url: object) -> Sight:
        """Only the library's own transport traces. Under HTTP/2, a slow trace corrupts streams."""
        library, own = self._library, self._packages
        try:
            choose = self._client._transport_for_url
            transport = choose(url)
            authors = {author(send), author(choose), author(getattr(transport, self._handle))}
            in_process = (library.MockTransport, library.ASGITransport, library.WSGITransport)
            if isinstance(transport, in_process):
                return Sight(first_byte=False, every_send=authors <= own)
            pool = transport._pool
            authors |= {author(getattr(pool, self._handle)), author(pool.create_connection)}
            return Sight(
                first_byte=authors <= own and pool._http2 is False,
                every_send=authors <= {*own, *MOCKS},
            )
        except AttributeError:  # a custom transport, or private names that have moved
            return BLIND


class _AsyncWatcher(_Watcher):
    _trace = _AsyncTrace
    _handle = "handle_async_request"

    @override
    async def _on_request(self, request: Any) -> None:
        self._begin(request)

    @override
    async def _call(self, *arguments: Any, **options: Any) -> Any:
        with Call():
            return await class_version(self._client, _CALL)(*arguments, **options)

    @override
    async def _send(self, request: Any) -> Any:
        send, passage = self._their_send(), self._passage_of(request)
        if passage is None:
            return await send(request)
        hop, sight = passage.hop, self._sight(send, request.url)
        with passage:
            hop.admit()
            if not sight.first_byte:
                await hop.amark()
            response = await send(request)
        try:
            await hop.aanswered(response, response.status_code, saw_every_send=sight.every_send)
        except BaseException:
            await response.aclose()
            raise
        _watch_body(response, hop, _aread, *_ASYNC_READS)
        return response


def _watch_body(response: Any, hop: Hop, read: Callable[..., object], *names: str) -> None:
    """Every way to read a body goes through one of two methods, and only once."""
    if not response.is_closed:
        for name in names:
            setattr(response, name, partial(read, hop, response, name))
        response.__getstate__ = partial(_state_without_wrappers, response)


def _state_without_wrappers(response: Any) -> dict[str, Any]:
    state = class_version(response, "__getstate__")()
    return {name: value for name, value in state.items() if name not in _WRAPPED}


def _unwrapped(response: Any, name: str) -> Any:
    """The first read takes our wrappers off again, since they make a cycle that holds the body."""
    for each in _WRAPPED:
        vars(response).pop(each, None)
    return getattr(response, name)


def _read(hop: Hop, response: Any, name: str, *arguments: Any, **options: Any) -> Iterator[bytes]:
    with hop.noting_failure():
        yield from _unwrapped(response, name)(*arguments, **options)


async def _aread(
    hop: Hop, response: Any, name: str, *arguments: Any, **options: Any
) -> AsyncIterator[bytes]:
    with hop.noting_failure():
        async with aclosing(_unwrapped(response, name)(*arguments, **options)) as chunks:
            async for chunk in chunks:
                yield chunk
