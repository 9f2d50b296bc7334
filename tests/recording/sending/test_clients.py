"""Each client's own traps."""

import asyncio
import copy
import pickle
import socket
import ssl
import threading
from contextlib import closing, suppress

import aiohttp
import httpcore
import httpcore2
import httpx
import httpx2
import pytest
import requests
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3 import ProxyManager, Retry

from recovery_evidence.adapters import watched_clients
from recovery_evidence.adapters.httpx import watch as watch_httpx
from recovery_evidence.recording import AttemptSealedError
from tests.support.clients import Aiohttp, Httpx, Httpx2, Requests
from tests.support.deliveries import deliver
from tests.support.fault_server import HOST, Http2Server, Listener, Proxy, authority, client_tls
from tests.support.journals import COMPLETED, QUARANTINED, READY

NOWHERE = "http://127.0.0.1/"  # only ever given to transports that open no socket


def test_http2_keeps_concurrent_streams_whole(journal, stack, method, library):
    server = stack.enter_context(Http2Server())
    names = [f"{number}-{'fail' if number % 2 else 'fine'}" for number in range(40)]

    async def main():
        async with library.AsyncClient(http1=False, http2=True, trust_env=False) as client:
            watcher = watch_httpx(client)

            async def one(name):
                async with journal.operation(name).attempt(watcher):
                    await client.request(method, f"{server.url}/{name}", content=b"x")

            await asyncio.gather(*map(one, names), return_exceptions=True)

    asyncio.run(main())
    assert (sorted(server.committed), server.connections) == (sorted(f"/{n}" for n in names), 1)
    assert [journal.operation(name).state for name in names] == [COMPLETED, QUARANTINED] * 20


@pytest.mark.parametrize(("fault", "state"), [("refused", READY), ("commit, reset", QUARANTINED)])
def test_a_client_that_may_speak_http2_is_marked_only_once_it_has_connected(
    serve, fault, state, library
):
    server = serve(fault)
    with library.Client(http2=True, verify=client_tls()) as client:
        assert deliver(lambda: client.post(server.url), watched_clients).state is state


@pytest.mark.parametrize("transport", ["mock", "wsgi", "mounted", "asgi"])
def test_transports_that_never_trace_mark_at_once(operation, transport, method, library):
    commits = []

    def handler(*_):
        commits.append(operation.history[0].notes[-1].event)
        raise library.ConnectError("looks unsent")

    async def app(*_):
        handler()

    async def main():
        async with library.AsyncClient(transport=library.ASGITransport(app)) as client:
            async with operation.attempt(watch_httpx(client)):
                await client.request(method, NOWHERE)

    options = {
        "mock": {"transport": library.MockTransport(handler)},
        "wsgi": {"transport": library.WSGITransport(handler)},
        "mounted": {"mounts": {"http://": library.MockTransport(handler)}},
    }
    with pytest.raises(library.ConnectError):
        if transport == "asgi":
            asyncio.run(main())
        with library.Client(**options[transport]) as client, operation.attempt(watch_httpx(client)):
            client.request(method, NOWHERE)
    assert (commits, operation.state) == (["marked"], QUARANTINED)


@pytest.mark.parametrize(
    ("make", "cls", "method"),
    [
        (Httpx, httpx.HTTPTransport, "handle_request"),
        (Httpx, httpcore.ConnectionPool, "handle_request"),
        (Httpx2, httpx2.HTTPTransport, "handle_request"),
        (Httpx2, httpcore2.ConnectionPool, "handle_request"),
        (Requests, HTTPAdapter, "send"),
    ],
)
def test_a_mock_patched_onto_the_transport_marks_at_once(
    operation, stack, monkeypatch, make, cls, method
):
    monkeypatch.setattr(cls, method, lambda *_, **__: 1 / 0)
    client = stack.enter_context(make())
    with pytest.raises(ZeroDivisionError), operation.attempt(client.watch()):
        client.send("POST", NOWHERE)
    assert operation.state is QUARANTINED


@pytest.mark.parametrize("added", ["before entry", "in the block"])
def test_a_later_httpx_hook_cannot_push_our_trace_out(operation, serve, added, httpx_client):
    client, server, traced = httpx_client(), serve("commit, reset"), []
    watcher = client.watch()

    def add_hook():
        def hook(request):
            request.extensions["trace"] = lambda event, _: traced.append(event)

        client.raw.event_hooks["request"].append(hook)

    if added == "before entry":
        add_hook()
    with pytest.raises(client.errors), operation.attempt(watcher):
        if added == "in the block":
            add_hook()
        client.send("POST", server.url)
    assert (operation.state, server.commits) == (QUARANTINED, 1)
    assert "http11.send_request_headers.started" in traced


def test_a_callers_async_trace_keeps_working_across_a_redirect(
    operation, serve, async_httpx_client
):
    client, traced = async_httpx_client, []

    async def trace(event, _):
        traced.append(event)

    with operation.attempt(client.watch()):
        client.run(client.raw.post(serve("commit, 303 to a 429").url, extensions={"trace": trace}))
    assert traced.count("http11.send_request_headers.started") == 2


def test_one_httpx_request_can_serve_every_attempt(operation, serve, httpx_client, library):
    client, server = httpx_client(), serve("refused")
    watcher, request = client.watch(), client.raw.build_request("POST", server.url)
    for _ in range(2):
        with suppress(library.ConnectError), operation.attempt(watcher):
            client.raw.send(request)
        server.open()
    assert (operation.state, server.commits) == (COMPLETED, 1)


def test_a_thread_that_waited_for_the_pool_past_a_timeout_sends_nothing(
    operation, serve, httpx_client
):
    client, server = httpx_client(one_connection=True), serve()
    watcher = client.watch(harmless=lambda request: request.method == "GET")
    release, waiting = client.hold(f"{server.url}/hold"), threading.Event()
    client.raw.event_hooks["request"].insert(0, lambda _: waiting.set())

    async def main():
        with pytest.raises(TimeoutError):
            async with operation.attempt(watcher):
                sending = asyncio.create_task(asyncio.to_thread(client.send, "POST", server.url))
                await asyncio.to_thread(waiting.wait, 20)
                await asyncio.wait_for(asyncio.shield(sending), 0.05)
        release()
        with pytest.raises(AttemptSealedError):
            await sending

    asyncio.run(main())
    assert (operation.state, server.seen) == (READY, [("GET", "/hold")])


def test_an_httpx_transport_that_resends_is_stopped(operation, serve, method, library):
    class Resending(library.HTTPTransport):
        def handle_request(self, request):
            with suppress(library.TransportError):
                return super().handle_request(request)
            return super().handle_request(request)

    server = serve("commit, reset")
    with (
        library.Client(transport=Resending()) as client,
        pytest.raises(AttemptSealedError),
    ):
        with operation.attempt(watch_httpx(client)):
            client.request(method, server.url)
    assert (operation.state, server.commits) == (QUARANTINED, 1)


def test_httpx_connect_retries_are_safe_and_stay_on(operation, serve, method, library):
    server = serve("commit, reset")
    with library.Client(transport=library.HTTPTransport(retries=3)) as client:
        with pytest.raises(library.TransportError), operation.attempt(watch_httpx(client)):
            client.request(method, server.url)
    assert (operation.state, server.commits) == (QUARANTINED, 1)


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("fault", ["commit, reset", "commit, 502"])
def test_requests_max_retries_resend_nothing_that_may_have_acted(serve, stack, run, fault, proxied):
    proxy = stack.enter_context(Proxy()).open().url if proxied else None
    client, server = stack.enter_context(Requests(proxy=proxy)), serve(fault)
    retries = Retry(total=3, allowed_methods=None, status_forcelist=[502])
    client.raw.mount("http://", HTTPAdapter(max_retries=retries))
    assert (run(lambda: client.send("POST", server.url)).state, server.commits) == (QUARANTINED, 1)


def test_an_adapter_mounted_later_is_watched_and_other_sessions_may_share_it(
    operation, serve, stack
):
    client, other = stack.enter_context(Requests()), stack.enter_context(Requests())
    server, adapter = serve("commit, reset"), HTTPAdapter()
    with pytest.raises(requests.ConnectionError), operation.attempt(client.watch()):
        client.raw.mount("http://", adapter)
        client.send("POST", server.url)
    other.raw.mount("http://", adapter)
    other.send("POST", server.url)
    assert (operation.state, server.commits) == (QUARANTINED, 2)


@pytest.mark.parametrize("base", [BaseAdapter, HTTPAdapter])
def test_a_requests_adapter_with_its_own_send_marks_at_once(operation, stack, base):
    class Mock(base):
        def send(self, request, **options):
            raise requests.ConnectionError

        def close(self):
            pass

    client = stack.enter_context(Requests())
    client.raw.mount("http://", Mock())
    with pytest.raises(requests.ConnectionError), operation.attempt(client.watch()):
        client.send("POST", NOWHERE)
    assert operation.state is QUARANTINED


def test_outside_an_attempt_aiohttp_still_resends_a_put(serve, stack):
    deliver(int)
    client, server = stack.enter_context(Aiohttp()), serve("commit, reset")
    client.send("GET", server.url, b"")
    client.send("PUT", server.url)
    assert server.commits == 2


@pytest.mark.parametrize("fault", ["commit, reset", "commit, 502"])
@pytest.mark.parametrize("given_to", ["session", "call"])
def test_an_aiohttp_middleware_that_resends_is_stopped(
    operation, serve, stack, method, fault, given_to
):
    async def resend(request, handler):
        with suppress(aiohttp.ClientError):
            (await handler(request)).close()
        request.headers["Authorization"] = "Digest nc=2"  # it changes with every send
        return await handler(request)

    options = {given_to: {"middlewares": [resend]}}
    client, server = stack.enter_context(Aiohttp(**options.get("session", {}))), serve(fault)
    with pytest.raises(AttemptSealedError), operation.attempt(client.watch()):
        client.run(client.asend(method, server.url, **options.get("call", {})))
    assert (operation.state, server.commits) == (QUARANTINED, 1)


@pytest.mark.parametrize("status", ["401", "403"])
def test_an_aiohttp_calls_own_auth_flow_may_send_new_credentials(operation, serve, stack, status):
    async def sign_in(request, handler):
        (await handler(request)).close()
        request.headers["Authorization"] = "Bearer fresh"
        return await handler(request)

    client, server = stack.enter_context(Aiohttp()), serve(status)
    with operation.attempt(client.watch()):
        client.run(client.asend("POST", server.url, middlewares=[sign_in]))
    assert (operation.state, server.commits) == (COMPLETED, 1)


def test_a_response_that_was_closed_unread_can_be_pickled(httpx_client, operation, serve):
    client = httpx_client()
    with operation.attempt(client.watch()), client.raw.stream("POST", serve().url) as response:
        pass
    assert pickle.loads(pickle.dumps(response)).status_code == 200


def test_a_websocket_handshake_is_never_harmless(operation, serve, stack):
    async def connect():
        await client.raw.ws_connect(serve().url)

    client = stack.enter_context(Aiohttp())
    with pytest.raises(client.errors), operation.attempt(client.watch(harmless=lambda _: True)):
        client.run(connect())
    assert operation.state is QUARANTINED


def test_an_aiohttp_call_with_its_own_middlewares_still_marks(operation, serve, stack):
    client, server = stack.enter_context(Aiohttp()), serve("commit, reset")
    with pytest.raises(client.errors), operation.attempt(client.watch()):
        client.run(client.asend("PUT", server.url, middlewares=()))
    assert (operation.state, server.commits) == (QUARANTINED, 1)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_watched_session_is_seen_too(serve, stack, duplicate):
    client, server = stack.enter_context(Requests()), serve("commit, reset")
    watcher, twin = client.watch(), duplicate(client.raw)
    assert (deliver(lambda: twin.post(server.url), watcher).state, server.commits) == (
        QUARANTINED,
        1,
    )


def test_an_adapter_that_makes_its_own_proxy_pools_is_seen(operation, serve, stack):
    class Fresh(HTTPAdapter):
        def proxy_manager_for(self, proxy, **options):
            return stack.enter_context(ProxyManager(proxy))

    client = stack.enter_context(Requests(proxy=stack.enter_context(Proxy()).open().url))
    client.raw.mount("http://", Fresh())
    server = serve("commit, reset")
    with pytest.raises(client.errors), operation.attempt(client.watch()):
        client.send("POST", server.url)
    assert (operation.state, server.commits) == (QUARANTINED, 1)


def test_retries_inside_a_wrapping_adapter_are_refused(operation, serve, stack):
    inner = stack.enter_context(closing(HTTPAdapter(max_retries=3)))

    class Wrapping(BaseAdapter):
        send, close = staticmethod(inner.send), staticmethod(inner.close)

    client, adapter = stack.enter_context(Requests()), Wrapping()
    client.raw.mount("http://", adapter)
    watcher = client.watch(not_processed=lambda response: response.status_code == 429)
    server = serve("commit, reset", "429")
    with pytest.raises(AttemptSealedError), operation.attempt(watcher):
        client.send("PUT", server.url)
    assert (operation.state, len(server.seen)) == (QUARANTINED, 1)


@pytest.mark.parametrize(("version", "state"), [("TLSv1_2", READY), ("TLSv1_3", QUARANTINED)])
def test_tls_1_3_refuses_a_client_certificate_only_after_the_first_byte(
    client, operation, stack, version, state
):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert(HOST).configure_cert(context)
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, ssl.TLSVersion[version]

    class Strict(Listener):
        def serve(self, connection):
            tls = context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            with tls:
                with suppress(ssl.SSLError):
                    tls.do_handshake()
                while socket.socket.recv(tls, 65536):  # a reset could overtake the alert
                    pass

    url = stack.enter_context(Strict()).open().url.replace("http", "https")
    # Async httpx lets the alert through unwrapped.
    with suppress(client.errors, ssl.SSLError), operation.attempt(client.watch()):
        client.send("POST", url)
    assert operation.state is state


def test_reusing_an_http2_connection_that_was_closed_while_idle_quarantines(
    library, journal, stack
):
    class Closing(Http2Server):
        def serve(self, connection):
            sockets.append(connection)
            super().serve(connection)

    sockets, server = [], stack.enter_context(Closing())
    with library.Client(http1=False, http2=True, trust_env=False) as client:
        with journal.operation("first").attempt(watch_httpx(client)):
            client.post(f"{server.url}/first")
        sockets[0].shutdown(socket.SHUT_RDWR)
        with (
            suppress(library.TransportError),
            journal.operation("second").attempt(watch_httpx(client)),
        ):
            client.post(f"{server.url}/second")
    assert (journal.operation("second").state, server.committed) == (QUARANTINED, ["/first"])
