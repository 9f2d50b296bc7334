"""Code between our hook and the wire may cost a retry, and must never make a wrong "safe"."""

import importlib
import pickle
from contextlib import suppress

import aiohttp
import httpx
import pytest
import responses
import respx
import urllib3
import wrapt
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor, HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from requests.adapters import HTTPAdapter

from recovery_evidence.adapters import watched_clients
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import AttemptSealedError, NotDoneError
from tests.support import python
from tests.support.clients import (
    CLIENTS,
    Aiohttp,
    Httpx,
    Requests,
    is_429,
    status_of,
    through_http_client,
)
from tests.support.deliveries import DONE, REFUSED, in_a_block
from tests.support.journals import COMPLETED, QUARANTINED, READY

# A fault, the state that it must leave, and the commits.
AS_WITHOUT_INSTRUMENTS = [
    ("refused", READY, 0),
    ("429", READY, 0),
    ("commit, reset", QUARANTINED, 1),
]


def state_after(operation, client, url, method="POST", error=None):
    with (
        pytest.raises(error or client.errors),
        operation.attempt(client.watch(not_processed=is_429)),
    ):
        client.send(method, url)
    return operation.state


@pytest.mark.parametrize("harmless", [False, True])
@pytest.mark.parametrize("interim", [101, 102, 103])
def test_no_request_reads_the_response_that_followed_anothers_interim_one(
    client, serve, journal, interim, harmless
):
    server = serve(f"{interim}, then 429")
    watcher = client.watch(
        harmless=lambda request: harmless and request.method == "PUT", not_processed=is_429
    )
    first, second = journal.operation("first"), journal.operation("second")
    with pytest.raises(client.errors), first.attempt(watcher):
        client.send("PUT", f"{server.url}/first")
    with second.attempt(watcher):
        client.send("POST", f"{server.url}/second")
    assert first.state is (QUARANTINED if interim == 101 and not harmless else READY)
    assert (second.state, server.committed) == (COMPLETED, ["/second"])


def test_the_final_response_after_early_hints_reaches_the_caller(client, serve, operation):
    seen, server = [], serve("commit, 103, then 200")
    with operation.attempt(client.watch(not_processed=lambda r: bool(seen.append(status_of(r))))):
        client.send("POST", server.url)
    assert (seen, operation.state) == ([200], COMPLETED)


@pytest.fixture
def instrument(stack):
    def instrument(instrumentor, **hooks):
        instrumentor().instrument(**hooks)
        stack.callback(instrumentor().uninstrument)

    return instrument


@pytest.mark.parametrize(("fault", "state", "commits"), AS_WITHOUT_INSTRUMENTS)
def test_a_watched_client_under_opentelemetry_retries_and_quarantines_as_without_it(
    instrument, make_client, serve, operation, fault, state, commits
):
    for each in (HTTPXClientInstrumentor, HTTPX2ClientInstrumentor, AioHttpClientInstrumentor):
        instrument(each)
    instrument(RequestsInstrumentor)
    instrument(URLLib3Instrumentor)
    server = serve(fault)
    assert (state_after(operation, make_client(), server.url), server.commits) == (state, commits)


@pytest.mark.large
def test_a_watched_client_under_sentry_retries_and_quarantines_as_without_it(serve):
    """In a process of its own, as Sentry's patches cannot be undone."""
    cases = [(name, serve(case[0]), case) for name in CLIENTS for case in AS_WITHOUT_INSTRUMENTS]
    code = f"""
import contextlib, httpx, sentry_sdk
from recovery_evidence.recording import MemoryJournal
from tests.support.clients import CLIENTS, is_429

class Nowhere(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        pass

sentry_sdk.init("http://key@127.0.0.1/1", transport=Nowhere, traces_sample_rate=1)
assert httpx.Client.send.__globals__["__name__"].startswith("sentry_sdk")
for name, url in {[(name, server.url) for name, server, _ in cases]}:
    operation = MemoryJournal().operation("a")
    with CLIENTS[name]() as client, contextlib.suppress(client.errors):
        with operation.attempt(client.watch(not_processed=is_429)):
            client.send("POST", url)
    print(operation.state.name)"""
    result = python("-c", code)
    assert result.stdout.split() == [case[1].name for *_, case in cases], result.stderr
    assert [server.commits for _, server, _ in cases] == [case[2] for *_, case in cases]


@pytest.mark.parametrize(("fault", "state", "commits"), AS_WITHOUT_INSTRUMENTS)
def test_a_trace_that_an_opentelemetry_hook_sets_hides_nothing(
    instrument, library, httpx_client, serve, operation, fault, state, commits
):
    def hook(span, request):
        request.extensions["trace"] = lambda event, _: events.append(event)

    instrumentor = HTTPXClientInstrumentor if library is httpx else HTTPX2ClientInstrumentor
    instrument(instrumentor, request_hook=hook)
    server, events = serve(fault), []
    assert (state_after(operation, httpx_client(), server.url), server.commits) == (state, commits)
    assert "connection.connect_tcp.started" in events


PLACES = [
    ("httpx", "httpx", "Client._send_single_request"),
    ("httpx", "httpx", "HTTPTransport.handle_request"),
    ("httpx", "httpcore", "ConnectionPool.handle_request"),
    ("httpx", "httpcore", "ConnectionPool.create_connection"),
    ("httpx2", "httpx2", "HTTPTransport.handle_request"),
    ("httpx2", "httpcore2", "ConnectionPool.handle_request"),
    ("async httpx", "httpx", "AsyncHTTPTransport.handle_async_request"),
    ("requests", "requests.adapters", "HTTPAdapter.send"),
    ("requests", "urllib3", "PoolManager.connection_from_host"),
    ("requests", "urllib3", "HTTPConnectionPool._new_conn"),
    ("requests", "urllib3", "HTTPConnectionPool._make_request"),
    ("aiohttp", "aiohttp", "ClientRequest.send"),
]


@pytest.mark.parametrize("then", ["raises", "gets a 429"])
@pytest.mark.parametrize(("name", "module", "place"), PLACES)
def test_a_wrapper_that_sends_in_the_clients_place_is_never_safe_to_retry(
    serve, operation, stack, monkeypatch, name, module, place, then
):
    client, server = stack.enter_context(CLIENTS[name]()), serve("commit, 200", "429")

    def wrapper(wrapped, instance, arguments, options):
        through_http_client(server.url)
        if then == "raises":
            raise ZeroDivisionError
        return wrapped(*arguments, **options)

    class_name, method = place.split(".")
    owner = getattr(importlib.import_module(module), class_name)
    monkeypatch.setattr(owner, method, wrapt.FunctionWrapper(getattr(owner, method), wrapper))
    with pytest.raises(ZeroDivisionError if then == "raises" else client.errors):
        with operation.attempt(client.watch(not_processed=is_429)):
            client.send("POST", f"{server.url}/charge")
    assert (operation.state, server.commits) == (QUARANTINED, 1)


@pytest.mark.parametrize("middlewares", [None, ()])
def test_an_aiohttp_request_class_that_skips_the_trace_is_seen(
    serve, operation, stack, middlewares
):
    class Untraced(aiohttp.ClientRequest):
        async def send(self, connection):
            self._traces = []
            return await super().send(connection)

    client, server = stack.enter_context(Aiohttp()), serve("commit, reset")
    client.raw._request_class = Untraced
    with pytest.raises(client.errors), operation.attempt(client.watch()):
        client.run(client.asend("POST", server.url, middlewares=middlewares))
    assert (operation.state, server.commits) == (QUARANTINED, 1)


def test_the_resend_of_a_transport_that_is_built_on_aiohttp_is_stopped(
    async_httpx_client, library, serve, operation
):
    client, server = async_httpx_client, serve("commit, reset", "429")
    package = "httpx_aiohttp" if library is httpx else "httpx_aiohttp.httpx2"
    client.raw._transport = importlib.import_module(package).AiohttpTransport()
    client.send("GET", server.url, b"")
    assert state_after(operation, client, server.url, "PUT", Exception) is QUARANTINED
    assert (server.commits, len(server.seen)) == (1, 2)


def test_a_repeat_is_refused_over_a_transport_that_never_traces(
    async_httpx_client, library, serve, operation
):
    client, server = async_httpx_client, serve("commit, reset")
    package = "httpx_aiohttp" if library is httpx else "httpx_aiohttp.httpx2"
    client.raw._transport = importlib.import_module(package).AiohttpTransport()
    with (
        pytest.raises(AttemptSealedError),
        operation.attempt(client.watch(repeatable=lambda _: False)),
    ):
        for _ in range(2):
            with suppress(client.errors):
                client.send("POST", server.url)
    assert server.commits == 1


def test_a_connection_class_that_resends_refutes_nothing(serve, operation, stack):
    class Resending(urllib3.connection.HTTPConnection):
        def request(self, *arguments, **options):
            super().request(*arguments, **options)
            super().getresponse().read()
            super().request(*arguments, **options)

    class Pool(urllib3.HTTPConnectionPool):
        ConnectionCls = Resending

    client, server, adapter = (
        stack.enter_context(Requests()),
        serve("commit, 502", "429"),
        HTTPAdapter(),
    )
    adapter.poolmanager.pool_classes_by_scheme = {"http": Pool}
    client.raw.mount("http://", adapter)
    assert state_after(operation, client, server.url, error=Exception) is QUARANTINED
    assert server.commits == 1


@pytest.mark.parametrize("mock", ["MockTransport", "respx", "responses"])
def test_a_mock_that_sends_nothing_may_refute(serve, operation, stack, mock):
    client, server = stack.enter_context(Requests() if mock == "responses" else Httpx()), serve()
    if mock == "MockTransport":
        client.raw._transport = httpx.MockTransport(lambda _: httpx.Response(429))
    elif mock == "respx":
        stack.enter_context(respx.mock()).post(server.url).respond(429)
    else:
        stack.enter_context(responses.RequestsMock()).post(server.url, status=429)
    assert (state_after(operation, client, server.url), server.seen) == (READY, [])


def test_a_watched_clients_response_keeps_its_type_and_behaviour(library, serve, operation):
    with library.Client(trust_env=False) as client, operation.attempt(watch(client)):
        response = client.post(serve().url)
    assert response.elapsed.total_seconds() > 0
    assert pickle.loads(pickle.dumps(response)).content == b"ok"


@pytest.mark.parametrize("way", ["lines", "iter_any", "iter_chunked", "upload"])
def test_a_broken_aiohttp_body_is_seen_however_it_is_read(serve, operation, stack, way):
    client, server = stack.enter_context(Aiohttp()), serve("commit, truncated body")

    async def read():
        async with client.raw.post(server.url) as response:
            content = response.content
            assert isinstance(content, aiohttp.StreamReader)
            if way == "upload":
                await client.raw.put(serve().url, data=content)
            ways = {"iter_any": content.iter_any(), "iter_chunked": content.iter_chunked(1)}
            async for _ in ways.get(way, content):
                pass

    with pytest.raises(NotDoneError), operation.attempt(client.watch()):
        with pytest.raises(aiohttp.ClientError):
            client.run(read())
        with pytest.raises(AttemptSealedError):
            client.run(read())
    assert server.commits == 1


@pytest.mark.parametrize(("status", "ending"), [(200, DONE), (502, REFUSED)])
@pytest.mark.parametrize("mock", ["respx", "responses"])
def test_a_mocked_write_counts_as_sent(stack, mock, status, ending):
    client, url = (
        stack.enter_context(Requests() if mock == "responses" else Httpx()),
        "http://127.0.0.1/",
    )
    if mock == "respx":
        stack.enter_context(respx.mock()).post(url).respond(status)
    else:
        stack.enter_context(responses.RequestsMock()).post(url, status=status)

    def work():
        if client.swallow("POST", url):
            client.send("POST", url)

    assert in_a_block(work, watched_clients) == ending


def test_a_harmless_request_stays_so_in_a_transport_that_is_built_on_another_library(
    serve, operation
):
    def forward(request):
        urllib3.request(request.method, str(request.url), retries=False)

    client = httpx.Client(transport=httpx.MockTransport(forward))
    with (
        pytest.raises(urllib3.exceptions.HTTPError),
        operation.attempt(watch(client, harmless=lambda _: True)),
    ):
        client.post(serve("reset").url)
    assert operation.state is READY
