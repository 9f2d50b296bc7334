"""Marks for aiohttp. Needs the `aiohttp` extra."""

from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace

from typing_extensions import override

from .._extras import needs_extra
from ._http import Hook, Hop, HttpWatcher, refuse_resend

with needs_extra("aiohttp"):
    import aiohttp

__all__ = ["watch"]

_Request = aiohttp.ClientRequest | aiohttp.TraceRequestHeadersSentParams
_CHALLENGES = (401, 407)

_hop: ContextVar[tuple[Hop, aiohttp.ClientRequest] | None] = ContextVar(
    "recovery_evidence.aiohttp", default=None
)


def watch(
    client: aiohttp.ClientSession,
    harmless: Callable[[_Request], bool] | None = None,
    not_processed: Callable[[aiohttp.ClientResponse], bool] | None = None,
) -> HttpWatcher:
    """Make a session mark the current attempt just before each request's first byte.

    `harmless` exempts a request, by its `method`, `url` and `headers`; any other outside an open
    attempt is refused, unsent. `not_processed` is your promise that a response means that nothing
    happened. The session stops resending PUT and DELETE after a reset.
    """
    if not isinstance(client, aiohttp.ClientSession):
        raise TypeError(f"client: expected an aiohttp.ClientSession, got {type(client).__name__}")
    for config in client.trace_configs:
        for hook in config.on_request_headers_sent:
            watcher = getattr(hook, "__self__", None)
            if isinstance(watcher, _Watcher) and watcher._session is client:
                return watcher._again(harmless, not_processed)
    return _Watcher(client, harmless, not_processed)


class _Watcher(HttpWatcher):
    """The trace marks, as no request can avoid it. The middleware sees each hop's response."""

    def __init__(
        self, session: aiohttp.ClientSession, harmless: Hook | None, not_processed: Hook | None
    ) -> None:
        super().__init__(harmless, not_processed)
        self._session = session
        self._config = aiohttp.TraceConfig()
        self._config.on_request_headers_sent.append(self._before_headers)  # despite its name
        self._config.on_request_redirect.append(_forget_last_hop)
        self._config.on_request_end.append(_forget_last_hop)
        self._config.on_request_exception.append(_forget_last_hop)
        self._config.freeze()
        self._prepare()
        # A new list: the caller's own may serve other sessions too.
        session._trace_configs = [*session.trace_configs, self._config]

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

    async def _middleware(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if not self._is_installed():
            return await handler(request)
        hop = Hop(self, request)
        token = _hop.set((hop, request))
        try:
            response = await handler(request)
        finally:
            _hop.reset(token)
            hop.landed()
        try:
            hop.answered(response)
        except BaseException:
            response.close()
            raise
        if response.status in _CHALLENGES:
            hop.may_have_acted = False  # an auth flow may go on, and the mark still stands
        return response

    async def _before_headers(
        self,
        session: aiohttp.ClientSession,
        call: SimpleNamespace,
        sent: aiohttp.TraceRequestHeadersSentParams,
    ) -> None:
        last: Hop | None = getattr(call, "hop", None)
        credentials = sent.headers.get("Authorization")
        hop, request = _hop.get() or (None, None)
        if hop is None or request is None or request.headers is not sent.headers:
            # This call brought middlewares of its own, so we see no response. New credentials
            # are then the only sign of an auth flow.
            hop = Hop(self, sent)
            if last is not None and credentials != call.credentials:
                last.may_have_acted = False
        if last is not None:
            last.landed()
            if last.may_have_acted:
                refuse_resend()
        call.hop, call.credentials = hop, credentials
        hop.before_first_byte()


async def _forget_last_hop(
    session: aiohttp.ClientSession, call: SimpleNamespace, _: object
) -> None:
    if last := vars(call).pop("hop", None):
        last.landed()
