"""Marks for httpx, sync and async. Needs the `httpx` extra."""

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from .._extras import needs_extra
from ._http import Hook, Hop, HttpWatcher, is_unpatched

with needs_extra("httpx"):
    import httpx

__all__ = ["watch"]

_FIRST_BYTE = ("http11.send_request_headers.started", "http2.send_request_headers.started")


def watch(
    client: httpx.Client | httpx.AsyncClient,
    harmless: Callable[[httpx.Request], bool] | None = None,
    not_processed: Callable[[httpx.Response], bool] | None = None,
) -> HttpWatcher:
    """Make `client` mark the current attempt just before each request's first byte.

    `harmless` exempts a request; any other outside an open attempt is refused, unsent.
    `not_processed` is your promise that a response means that nothing happened.
    """
    if not isinstance(client, (httpx.Client, httpx.AsyncClient)):
        raise TypeError(f"client: expected an httpx client, got {type(client).__name__}")
    for hook in client.event_hooks["request"]:
        watcher = getattr(hook, "__self__", None)
        if isinstance(watcher, _Watcher) and watcher._client is client:
            return watcher._again(harmless, not_processed)
    return _Watcher(client, harmless, not_processed)


class _Trace:
    """httpcore's `trace` extension for one hop, in front of the caller's own."""

    def __init__(self, hop: Hop, request: httpx.Request) -> None:
        self.hop = hop
        self._method = request.method
        earlier = request.extensions.get("trace")  # a redirect inherits the last hop's
        self._theirs: Any = earlier._theirs if isinstance(earlier, _Trace) else earlier

    def __call__(self, event: str, info: dict[str, Any]) -> Any:
        self._see(event, info)
        return self._theirs(event, info) if self._theirs else None

    def _see(self, event: str, info: dict[str, Any]) -> None:
        if event in _FIRST_BYTE:
            opens_tunnel = info["request"].method == b"CONNECT" and self._method != "CONNECT"
            if not opens_tunnel:
                self.hop.before_first_byte()
        elif event.endswith(".failed"):
            self.hop.landed()


class _AsyncTrace(_Trace):
    @override
    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        self._see(event, info)
        if self._theirs:
            await self._theirs(event, info)


class _Watcher(HttpWatcher):
    def __init__(
        self,
        client: httpx.Client | httpx.AsyncClient,
        harmless: Hook | None,
        not_processed: Hook | None,
    ) -> None:
        super().__init__(harmless, not_processed)
        self._client = client
        is_async = isinstance(client, httpx.AsyncClient)
        self._trace = _AsyncTrace if is_async else _Trace
        self._request_hook = self._on_request_async if is_async else self._on_request
        self._response_hook = self._on_response_async if is_async else self._on_response
        self._prepare()

    @override
    def _is_installed(self) -> bool:
        return self._request_hook in self._client.event_hooks["request"]

    @override
    def _prepare(self) -> None:
        # Ours see the request last and the response first. New lists: others may be mid-loop.
        hooks = self._client.event_hooks
        theirs = [hook for hook in hooks["request"] if hook != self._request_hook]
        hooks["request"] = [*theirs, self._request_hook]
        theirs = [hook for hook in hooks["response"] if hook != self._response_hook]
        hooks["response"] = [self._response_hook, *theirs]

    @override
    def _is_timeout(self, error: BaseException) -> bool:
        return isinstance(error, httpx.TimeoutException)

    def _on_request(self, request: httpx.Request) -> None:
        hop = Hop(self, request)
        request.extensions = {**request.extensions, "trace": self._trace(hop, request)}
        has_last_word = self._client.event_hooks["request"][-1:] == [self._request_hook]
        if not (has_last_word and _shows_first_byte(self._client, request.url)):
            hop.mark()

    def _on_response(self, response: httpx.Response) -> None:
        trace = response.request.extensions.get("trace")
        if isinstance(trace, _Trace):
            trace.hop.answered(response)

    async def _on_request_async(self, request: httpx.Request) -> None:
        self._on_request(request)

    async def _on_response_async(self, response: httpx.Response) -> None:
        self._on_response(response)


def _shows_first_byte(client: Any, url: httpx.URL) -> bool:
    """Only httpx's own transport traces. Under HTTP/2, a slow trace corrupts other streams."""
    method = "handle_async_request" if isinstance(client, httpx.AsyncClient) else "handle_request"
    try:
        transport = client._transport_for_url(url)
        return (
            type(transport) in (httpx.HTTPTransport, httpx.AsyncHTTPTransport)
            and is_unpatched(transport, method, "httpx")
            and is_unpatched(transport._pool, method, "httpcore")
            and transport._pool._http2 is False
        )
    except AttributeError:  # these are private, and may move
        return False
