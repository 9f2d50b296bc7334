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
    MOCKS,
    NO_COVERAGE,
    ClientCall,
    Forwarder,
    Hook,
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
from ._httpx_transfer import HttpxTransfer, transfer_of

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
    stop_on_doubt: bool = False,
) -> HttpWatcher: ...
@overload
def watch(
    client: httpx2.Client | httpx2.AsyncClient,
    harmless: Callable[[httpx2.Request], bool] | None = None,
    not_processed: Callable[[httpx2.Response], bool] | None = None,
    *,
    repeatable: Callable[[httpx2.Request], bool] | None = None,
    stop_on_doubt: bool = False,
) -> HttpWatcher: ...
def watch(
    client: Any,
    harmless: Hook | None = None,
    not_processed: Hook | None = None,
    *,
    repeatable: Hook | None = None,
    stop_on_doubt: bool = False,
) -> HttpWatcher:
    """Make a client mark the current attempt just before each request's first byte.

    Call it once, where the client is made. From then on, a request that is not `harmless` raises
    `AttemptSealedError`, unsent, unless it is made in an attempt or in a `find` or `void` hook.

    Args:
        client: A `Client` or `AsyncClient` of httpx or httpx2.
        harmless: Your promise that a request changes nothing that matters, so that it needs no
            attempt and leaves no mark. It gets the `Request`, and must answer a `bool`.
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
        ValueError: The client is already watched with other options.
        RuntimeError: This version of the library lacks a private name that the adapter needs.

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
    library = _library_of(client)
    settings = Settings(harmless, not_processed, repeatable, stop_on_doubt)
    for hook in client.event_hooks["request"]:
        watcher = getattr(hook, "__self__", None)
        if isinstance(watcher, _Watcher) and watcher._client is client:
            return watcher._again(settings)
    kind = _AsyncWatcher if isinstance(client, library.AsyncClient) else _Watcher
    return kind(client, library, settings)._registered(client)


def _library_of(client: object) -> Any:
    # Whoever made the client has imported its library, so we need not load the other.
    for library in map(sys.modules.get, ("httpx", "httpx2")):
        if library is not None and isinstance(client, (library.Client, library.AsyncClient)):
            return library
    wrong_client(client, "an httpx or httpx2 client")


class _Trace:
    """httpcore's `trace` extension for one hop, in front of the caller's own."""

    def __init__(self, carried: _CarriedHop, theirs: Any) -> None:
        self.carried = carried
        self._theirs: Any = theirs._theirs if isinstance(theirs, _Trace) else theirs

    def __call__(self, event: str, info: dict[str, Any]) -> Any:
        if event in _FIRST_BYTE and self.carried.is_new_send(info):
            self.carried.hop.before_first_byte()
        return self._theirs(event, info) if self._theirs else None


class _AsyncTrace(_Trace):
    @override
    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        if event in _FIRST_BYTE and self.carried.is_new_send(info):
            await self.carried.hop.abefore_first_byte()
        if self._theirs:
            await self._theirs(event, info)


class _CarriedHop:
    """A hop, as its request carries it from our request hook to our wrapper around the sending.

    httpx copies a request's extensions to its redirect, which so learns the hop that it follows.
    """

    def __init__(self, hop: Hop, request: Any) -> None:
        self.hop = hop
        self.request = weakref.ref(request)
        self.is_taken = False
        self._last_send: object = None
        # Another client may have been given a copy of our request hook. It lacks our wrapper, so
        # it never calls `take`, and we cannot tell what it sends.
        hop.set_unaccounted(True)

    def take(self) -> _CarriedHop:
        self.is_taken = True
        self.hop.set_unaccounted(False)
        ClientCall.note(self.hop)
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

    def __init__(self, theirs: dict[str, Any], carried: _CarriedHop, kind: type[_Trace]) -> None:
        self.trace = kind(carried, dict.get(theirs, "trace"))
        super().__init__(theirs, trace=self.trace, **{_OURS: carried})

    @override
    def get(self, key: str, default: Any = None, /) -> Any:
        value, ours = dict.get(self, key, default), self.trace
        return value if value is ours or key != "trace" else type(ours)(ours.carried, value)


class _Watcher(HttpWatcher):
    """A request hook starts each hop. No hook sees a failure, so we also wrap the sending."""

    _trace = _Trace
    _handle = "handle_request"

    def __init__(self, client: Any, library: Any, settings: Settings) -> None:
        super().__init__(*settings)
        for private in (_SEND, _CALL):
            if not hasattr(client, private):
                raise RuntimeError(
                    f"{library.__name__} {library.__version__} cannot be watched: no {private}"
                )
        self._client = client
        self._library = library
        self._packages = {library.__name__, library.__name__.replace("httpx", "httpcore")}
        self._packages_that_send_once = {*self._packages, *MOCKS}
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
        # Other hooks may change the request, so ours has to come last. The list is replaced, as
        # another thread may be looping over it.
        hooks = self._client.event_hooks
        if hooks["request"][-1:] != [self._on_request]:
            theirs = [hook for hook in hooks["request"] if hook != self._on_request]
            hooks["request"] = [*theirs, self._on_request]

    @override
    def _is_timeout(self, error: BaseException) -> bool:
        return isinstance(error, self._library.TimeoutException)

    @override
    def _forwarders(self) -> Callable[[], Forwarder] | None:
        transfers = partial(HttpxTransfer, self._client, self._library, self._is_installed)
        return partial(Forwarder, transfers)

    def _on_request(self, request: Any) -> Any:
        self._begin(request)

    def _begin(self, request: Any) -> _CarriedHop:
        is_whole = isinstance(request.stream, self._library.ByteStream)
        body = b"".join(request.stream) if is_whole else None
        # httpx's own look-up of a header costs more than this does for all of them.
        headers = {name.decode("latin-1").lower(): value for name, value in request.headers.raw}
        transfer = transfer_of(request)
        new_hop = Hop if transfer is None else transfer.forwarding.new_hop
        hop = new_hop(self, request, Outgoing.of(request.method, request.url, headers, body))
        if (last := request.extensions.get(_OURS)) is not None:
            if last.request() is request:
                last.take()  # this one replaces it
            elif 300 <= (last.hop.status or 0) < 400:
                hop.follows(last.hop)
        note_watched(request)
        carried = _CarriedHop(hop, request)
        request.extensions = _Extensions(request.extensions, carried, self._trace)
        return carried

    def _carried_hop_of(self, request: Any) -> _CarriedHop | None:
        """None once the caller has removed our hook."""
        extensions = request.extensions
        if isinstance(extensions, _Extensions):
            carried = extensions.trace.carried
            if carried.hop.watcher is self and not carried.is_taken:
                return carried.take()
        # A hook that ran after ours may have replaced the request's extensions.
        return self._begin(request).take() if self._is_installed() else None

    def _their_send(self) -> Any:
        return self._theirs or class_version(self._client, _SEND)

    def _call(self, *arguments: Any, **options: Any) -> Any:
        with ClientCall():
            return class_version(self._client, _CALL)(*arguments, **options)

    def _send(self, request: Any) -> Any:
        send, carried = self._their_send(), self._carried_hop_of(request)
        transfer = transfer_of(request)
        if carried is None:
            return send(request)
        hop, coverage = carried.hop, self._hook_coverage(send, request.url)
        with carried:
            hop.admit()
            if not coverage.first_byte:
                hop.mark()
            response = send(request) if transfer is None else transfer.send_by_transport(request)
        note_watched(response)
        try:
            hop.answered(response, response.status_code, saw_every_send=coverage.every_send)
        except BaseException:
            response.close()
            raise
        _watch_body(response, hop, _read, *_READS)
        return response

    def _hook_coverage(self, send: object, url: object) -> HookCoverage:
        """Only the library's own transport is sure to call our trace before the first byte.

        Under HTTP/2 the trace must not wait for a journal, since that corrupts other streams.
        """
        library, own = self._library, self._packages
        try:
            choose = self._client._transport_for_url
            transport = choose(url)
            packages = {
                defining_package(send),
                defining_package(choose),
                defining_package(getattr(transport, self._handle)),
            }
            in_process = (library.MockTransport, library.ASGITransport, library.WSGITransport)
            if isinstance(transport, in_process):
                return HookCoverage(first_byte=False, every_send=packages <= own)
            pool = transport._pool
            packages |= {
                defining_package(getattr(pool, self._handle)),
                defining_package(pool.create_connection),
            }
            return HookCoverage(
                first_byte=packages <= own and pool._http2 is False,
                every_send=packages <= self._packages_that_send_once,
            )
        except AttributeError:  # a custom transport, or private names that have moved
            return NO_COVERAGE


class _AsyncWatcher(_Watcher):
    _trace = _AsyncTrace
    _handle = "handle_async_request"

    @override
    def _forwarders(self) -> None:
        """The relay's threads have no event loop."""

    @override
    async def _on_request(self, request: Any) -> None:
        self._begin(request)

    @override
    async def _call(self, *arguments: Any, **options: Any) -> Any:
        with ClientCall():
            return await class_version(self._client, _CALL)(*arguments, **options)

    @override
    async def _send(self, request: Any) -> Any:
        send, carried = self._their_send(), self._carried_hop_of(request)
        if carried is None:
            return await send(request)
        hop, coverage = carried.hop, self._hook_coverage(send, request.url)
        with carried:
            hop.admit()
            if not coverage.first_byte:
                await hop.amark()
            response = await send(request)
        note_watched(response)
        try:
            await hop.aanswered(response, response.status_code, saw_every_send=coverage.every_send)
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
