"""Marks for aiohttp. Needs the `aiohttp` extra."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from typing_extensions import override

from .._extras import needs_extra
from ._http import (
    Hop,
    HttpWatcher,
    Outgoing,
    Settings,
    class_version,
    is_unpatched,
    note_watched,
    wrong_client,
)

with needs_extra("aiohttp"):
    import aiohttp

__all__ = ["watch"]

_Request = aiohttp.ClientRequest | aiohttp.TraceRequestHeadersSentParams
_CHALLENGES = (401, 407)
_READS = ("read", "readany", "readchunk", "readexactly", "readline", "readuntil")
_ITERATORS = ("iter_any", "iter_chunked", "iter_chunks")

_hop: ContextVar[tuple[Hop, aiohttp.ClientRequest] | None] = ContextVar(
    "recovery_evidence.aiohttp", default=None
)


def watch(
    client: aiohttp.ClientSession,
    harmless: Callable[[_Request], bool] | None = None,
    not_processed: Callable[[aiohttp.ClientResponse], bool] | None = None,
    *,
    repeatable: Callable[[_Request], bool] | None = None,
    stop_on_doubt: bool = False,
) -> HttpWatcher:
    """Make a session mark the current attempt just before each request's first byte.

    Call it once, where the client is made. From then on, a request that is not `harmless` raises
    `AttemptSealedError`, unsent, unless it is made in an attempt or in a `find` or `void` hook.
    The session also stops resending PUT and DELETE after a reset.

    Args:
        client: An `aiohttp.ClientSession`.
        harmless: Your promise that a request changes nothing that matters, so that it needs no
            attempt and leaves no mark. It gets an object with the request's `method`, `url` and
            `headers`, and must answer a `bool`.
        not_processed: Your promise that a response means that nothing happened, which takes back
            that request's mark. It gets the `ClientResponse`, whose body has not been read yet.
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
    settings = Settings(harmless, not_processed, repeatable, stop_on_doubt)
    for config in client.trace_configs:
        for hook in config.on_request_headers_sent:
            watcher = getattr(hook, "__self__", None)
            if isinstance(watcher, _Watcher) and watcher._session is client:
                return watcher._again(settings)
    return _Watcher(client, settings)._registered(client)


class _Watcher(HttpWatcher):
    """The trace marks, as no request can avoid it. The middleware sees each hop's response."""

    def __init__(self, session: aiohttp.ClientSession, settings: Settings) -> None:
        super().__init__(*settings)
        self._session = session
        self._config = cast(Any, aiohttp.TraceConfig(_TracedCall))  # it is typed for its own class
        self._config.on_request_start.append(self._on_start)
        self._config.on_request_headers_sent.append(self._before_headers)  # despite its name
        self._config.on_request_redirect.append(_on_redirect)
        self._config.on_request_end.append(_on_end)
        self._config.on_request_exception.append(_on_error)
        self._config.freeze()
        self._prepare()
        # A new list: the caller's own may serve other sessions too.
        session._trace_configs = [*session.trace_configs, self._config]
        self._their_request = vars(session).get("_request")
        vars(session)["_request"] = self._request

    @override
    def _is_installed(self) -> bool:
        return self._config in self._session.trace_configs

    @override
    def _prepare(self) -> None:
        session = self._session
        # None of these can be changed through a public name.
        for private in ("_retry_connection", "_middlewares", "_trace_configs"):
            if not hasattr(session, private):
                raise RuntimeError(f"aiohttp {aiohttp.__version__} cannot be watched: no {private}")
        session._retry_connection = False
        theirs = [each for each in session._middlewares or () if each != self._middleware]
        session._middlewares = (*theirs, self._middleware)

    def _request(self, *arguments: Any, **options: Any) -> Any:
        if options.get("middlewares") is not None:  # they take the place of the session's
            theirs = [each for each in options["middlewares"] if each != self._middleware]
            options["middlewares"] = (*theirs, self._middleware)
        request = self._their_request or class_version(self._session, "_request")
        return request(*arguments, **options)

    async def _on_start(
        self, session: Any, call: "_TracedCall", start: aiohttp.TraceRequestStartParams
    ) -> None:
        # A request class with its own `send` may skip the trace, and the call our middleware.
        if not _shows_sends(getattr(session, "_request_class", None)):
            hop = Hop(self, start, Outgoing.of(start.method, start.url, start.headers, None))
            hop.skip_admission()  # the body is not known yet
            await hop.amark()
            hop.stop_sending()

    async def _middleware(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if not self._is_installed():
            return await handler(request)
        outgoing = Outgoing.of(request.method, request.url, request.headers, _body_of(request))
        hop, is_seen = Hop(self, request, outgoing), _shows_sends(request)
        token = _hop.set((hop, request))
        try:
            with hop.noting_failure():
                if request.response is None:  # else it is a middleware's resend, judged below
                    hop.admit()
                if not is_seen:
                    await hop.amark()
                response = await handler(request)
        finally:
            _hop.reset(token)
        await _note_answer(hop, response, saw_every_send=is_seen)
        return response

    async def _before_headers(
        self, session: Any, call: "_TracedCall", sent: aiohttp.TraceRequestHeadersSentParams
    ) -> None:
        last, credentials = call.hop, sent.headers.get("Authorization")
        hop, request = _hop.get() or (None, None)
        if hop is None or request is None or request.headers is not sent.headers:
            # The call went around our middleware, so we see no body and no response to this hop.
            hop = Hop(self, sent, Outgoing.of(sent.method, sent.url, sent.headers, None))
        if last is not None:
            last.stop_sending()
            if last.may_have_acted and not _is_auth_flow(last, credentials != call.credentials):
                last.refuse_resend()
        if call.redirected is not None:
            hop.follows(call.redirected)
        call.hop, call.credentials = hop, credentials
        await hop.abefore_first_byte()


class _TracedCall(SimpleNamespace):
    """What the trace remembers of one call to the session, across its hops."""

    hop: Hop | None = None
    redirected: Hop | None = None
    credentials: str | None = None


async def _on_redirect(
    session: Any, call: _TracedCall, end: aiohttp.TraceRequestRedirectParams
) -> None:
    hop = call.hop
    await _on_end(session, call, end)
    if hop is not None:
        hop.note_redirect_followed()  # now, as the middleware admits the next hop before the trace
        call.redirected = hop


async def _on_end(
    session: Any,
    call: _TracedCall,
    end: aiohttp.TraceRequestEndParams | aiohttp.TraceRequestRedirectParams,
) -> None:
    hop, call.hop = call.hop, None
    if hop is not None and hop.status is None:  # our middleware did not run
        await _note_answer(hop, end.response, saw_every_send=False)


async def _on_error(
    session: Any, call: _TracedCall, end: aiohttp.TraceRequestExceptionParams
) -> None:
    if call.hop is None and call.redirected is not None:  # the next hop never got to send
        call.redirected.failed(end.exception)
    elif call.hop is not None:
        call.hop.call_failed(end.exception)


def _is_auth_flow(last: Hop, has_new_credentials: bool) -> bool:
    """New credentials alone show nothing, since a digest or a signature changes with each send."""
    was_turned_away = 400 <= (last.status or 0) < 500 and last.status != 408
    return last.status in _CHALLENGES or (was_turned_away and has_new_credentials)


def _shows_sends(request: object) -> bool:
    return is_unpatched(request, "send", "aiohttp")


def _body_of(request: aiohttp.ClientRequest) -> object:
    body = request.body
    return getattr(body, "_value", None) if isinstance(body, aiohttp.BytesPayload) else body


async def _note_answer(hop: Hop, response: aiohttp.ClientResponse, *, saw_every_send: bool) -> None:
    note_watched(response)
    try:
        if hop.is_interim(response.status):  # a 101 that nobody asked for
            # aiohttp has pooled its connection by now, where a later request would read on.
            cast(Any, response)._protocol.close()
            raise aiohttp.ClientConnectionError("got the interim response 101, and no final one")
        await hop.aanswered(response, response.status, saw_every_send=saw_every_send)
    except BaseException as error:
        hop.failed(error)
        response.close()
        raise
    if not response.content.is_eof() or response.content.exception() is not None:
        response.content = cast(aiohttp.StreamReader, _WatchedBody(response.content, hop))


class _WatchedBody:
    """Stands in for a response's `content`, which takes no attributes, to see a read fail."""

    _reader: aiohttp.StreamReader
    _hop: Hop

    def __init__(self, reader: aiohttp.StreamReader, hop: Hop) -> None:
        vars(self).update(_reader=reader, _hop=hop)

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
        return type(self._reader).__aiter__(cast(aiohttp.StreamReader, self))

    async def _read(self, read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._hop.noting_failure():
            return await read(*arguments, **options)
