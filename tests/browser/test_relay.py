"""The relay and the forwarding behind it, with a plain socket in the browser's place."""

import logging
import socket
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import httpx
import httpx2
import pytest

from recovery_evidence._bounds import (
    MAX_BUFFERED_BODY_BYTES,
    MAX_RELAY_HEAD_BYTES,
)
from recovery_evidence.adapters._http import _forwarding
from recovery_evidence.adapters.playwright import _connection, _relay
from recovery_evidence.adapters.playwright._through import Through
from recovery_evidence.recording import AttemptSealedError, MemoryJournal
from tests.browser.shop import THANKS, Shop
from tests.support import BEFORE, CLEAN, python, wait_until
from tests.support.browsers import forwarding, loopback_client, loopback_options
from tests.support.fault_server import Http2Server, Proxy
from tests.support.journals import QUARANTINED, READY, recover

DROPPED = "dropped"


@pytest.fixture
def shop(operation):
    with Shop(is_marked=lambda: operation.snapshot().marked) as shop:
        yield shop


class Page:
    """Sends what a browser would send to its proxy."""

    def __init__(self, relay, shop):
        proxy = relay.context_options["proxy"]
        server = urlsplit(proxy["server"])
        self.close_relay = relay.close
        self.address, self.shop = (server.hostname, server.port), shop
        secret = b64encode(f"{proxy['username']}:{proxy['password']}".encode()).decode()
        self.password = {"Proxy-Authorization": f"Basic {secret}"}

    def start(self, method="POST", path="/order", body=b"17", headers=()):
        connection = HTTPConnection(*self.address, timeout=20)
        body = None if method in ("GET", "HEAD") else body
        connection.request(method, self.shop.url + path, body, self.password | dict(headers))
        return connection

    def fetch(self, *arguments, **options):
        with closing(self.start(*arguments, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def status(self, *arguments, **options):
        try:
            return self.fetch(*arguments, **options)[0]
        except (ConnectionError, HTTPException):
            return DROPPED


@contextmanager
def page_of(operation, client, shop, **hooks):
    """An attempt with a relay, which fails at its end."""
    through = forwarding(client, **hooks)
    with suppress(InterruptedError), operation.attempt(through) as attempt:
        relay = Through(through, False, {}).start_relay(attempt)
        try:
            yield Page(relay, shop)
        finally:
            relay.close()
            wait_until(relay.has_stopped)
        raise InterruptedError


@pytest.fixture
def page(operation, client, shop):
    with page_of(operation, client, shop) as page:
        yield page


def test_the_tests_forwarding_client_refuses_every_host_but_loopback():
    seen = []
    transport = httpx.MockTransport(lambda request: seen.append(request) or httpx.Response(200))
    with loopback_client(transport=transport) as client, pytest.raises(PermissionError):
        client.get("http://outside.invalid/")
    assert seen == []


def test_the_relay_forwards_nothing_without_its_own_password(operation, client, shop):
    with page_of(operation, client, shop) as earlier:
        pass
    with page_of(operation, client, shop) as page:
        assert page.address[0] == "127.0.0.1"
        for page.password in ({}, earlier.password):
            assert page.status() == page.status("GET") == 407
            with closing(HTTPConnection(*page.address)) as tunnel:
                tunnel.set_tunnel("127.0.0.1", shop.port, page.password)
                with pytest.raises(OSError, match="407"):
                    tunnel.connect()
    assert (shop.reads, shop.writes, operation.state) == ([], [], READY)
    with pytest.raises(ConnectionRefusedError):
        page.start()


def test_the_relay_refuses_an_oversized_or_garbled_head_and_serves_on(page, shop):
    assert page.status(headers={"Cookie": "x" * 2 * MAX_RELAY_HEAD_BYTES}) == DROPPED
    with socket.create_connection(page.address) as raw:
        raw.sendall(b"\x00 this is no HTTP\r\n\r\n")
        assert raw.recv(1) == b""
    assert shop.writes == []
    assert page.status(headers={"Cookie": "x" * 30_000}) == 200


def test_the_relay_closes_connections_past_its_bound_and_silent_ones(page, monkeypatch):
    monkeypatch.setattr(_relay, "MAX_RELAY_CONNECTIONS", 1)
    with socket.create_connection(page.address):
        assert page.status() == DROPPED
    wait_until(lambda: page.status("GET") == 200)
    monkeypatch.undo()
    monkeypatch.setattr(_connection, "MAX_PASSWORD_WAIT_SECONDS", 0.01)
    with socket.create_connection(page.address, timeout=20) as silent:
        assert silent.recv(1) == b""


def test_a_body_past_the_bound_streams_and_counts_as_equal_to_any_other(operation, client, shop):
    readable = []

    def harmless(request):
        with suppress(httpx.RequestNotRead):
            readable.append(len(request.content))
        return False

    shop.faults.extend(["200", "reset"])
    with page_of(operation, client, shop, harmless=harmless) as page:
        assert page.status(body=bytes(MAX_BUFFERED_BODY_BYTES)) == 200
        assert page.status(body=bytes(MAX_BUFFERED_BODY_BYTES + 1)) == DROPPED
        assert page.status(body=b"another") == DROPPED
    assert (readable, len(shop.writes)) == ([MAX_BUFFERED_BODY_BYTES, len(b"another")], 2)


def test_a_chunked_request_an_odd_url_and_bodiless_responses_pass_unchanged(page, shop):
    path = "/a%2Fb/c|d;e?f=[1]&g={2}^%zz+`&h"
    assert page.status(path=path, body=iter([b"one ", b"two"])) == 200
    assert [(write.path, write.body) for write in shop.writes] == [(path, b"one two")]
    assert page.fetch("HEAD") == (200, b"")
    assert page.fetch("GET", "/status/204") == (204, b"")


def test_of_equal_writes_that_a_page_sends_at_once_only_one_arrives(page, shop):
    shop.faults.append("silence")
    with ThreadPoolExecutor(8) as pool:
        connections = list(pool.map(lambda _: page.start(), range(8)))
    wait_until(lambda: sum(_connection.is_readable(each.sock) for each in connections) == 7)
    wait_until(lambda: shop.writes)
    assert page.status(body=b"another order") == 200
    for connection in connections:
        connection.close()
    wait_until(lambda: shop.hang_ups)  # the site hears that the page has given up
    assert page.status() == DROPPED
    assert [write.body for write in shop.writes] == [b"17", b"another order"]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_pages_write_is_in_doubt_until_its_redirect_has_been_followed(page, shop, status):
    shop.faults.append(f"{status} to /next")
    assert [page.status(), page.status()] == [status, DROPPED]
    assert page.status("GET" if status < 307 else "POST", "/next") == 200
    assert page.status() == 200


def test_a_page_may_drop_the_body_of_a_redirect_that_it_follows(page, shop):
    shop.faults.append("stalled redirect")
    with closing(page.start()) as connection, connection.getresponse() as response:
        assert response.status == 303
    wait_until(lambda: shop.hang_ups)
    assert [page.status(), page.status("GET", "/next"), page.status()] == [DROPPED, 200, 200]


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("option", ["http2", "transport", "mounts"])
def test_through_refuses_a_client_that_may_speak_http2(library, option):
    transport = library.HTTPTransport(http2=True)
    value = {"http2": True, "transport": transport, "mounts": {"https://": transport}}[option]
    with loopback_client(library, **{option: value}) as client:
        with pytest.raises(ValueError, match="^through: .* without `http2`"):
            Through(forwarding(client), False, {})


def test_http2_behind_a_custom_transport_forwards_and_refuses_repeats_too(operation):
    transport = httpx.MockTransport(httpx.HTTPTransport(http1=False, http2=True).handle_request)
    with Http2Server() as site, loopback_client(transport=transport) as client:
        with page_of(operation, client, site) as page:
            sent = [page.status(path=path) for path in ("/order", "/fail", "/fail")]
        transport.handler.__self__.close()
    assert (sent, site.committed) == ([200, DROPPED, DROPPED], ["/order", "/fail"])


def test_a_pages_write_is_in_doubt_after_a_421(page, shop):
    shop.faults.append("421")
    assert [page.status(), page.status()] == [421, DROPPED]


@pytest.mark.parametrize("status", [421, 429])
def test_a_write_that_was_not_processed_may_go_again_before_its_body_has_come(
    operation, client, shop, status
):
    shop.faults.append(f"stalled {status}")
    not_processed = lambda response: response.status_code == status  # noqa: E731
    with page_of(operation, client, shop, not_processed=not_processed) as page:
        with closing(page.start()) as first, first.getresponse() as response:
            assert [response.status, page.status()] == [status, 200]


def test_a_subclass_whose_send_rebuilds_requests_does_not_get_a_pages(operation, shop):
    class Signing(httpx.Client):
        def send(self, request, **options):
            signed = self.build_request(
                request.method, request.url, content=request.content, headers={"Signature": "1"}
            )
            return super().send(signed, **options)

    shop.faults.extend(["200", "reset"])
    with Signing(**loopback_options()) as client, page_of(operation, client, shop) as page:
        assert [page.status() for _ in range(3)] == [200, DROPPED, DROPPED]
    assert ["Signature" in write.headers for write in shop.writes] == [False, False]


def test_a_redirect_past_the_bound_stays_in_doubt_even_if_it_is_followed(page, shop, monkeypatch):
    monkeypatch.setattr(_forwarding, "MAX_PAGE_REDIRECTS", 1)
    shop.faults.extend(["303 to /first", "303 to /second"])
    assert [page.status(body=body) for body in (b"1", b"2")] == [303, 303]
    assert [page.status("GET", path) for path in ("/first", "/second")] == [200, 200]
    assert [page.status(body=body) for body in (b"1", b"2")] == [DROPPED, 200]


def test_a_key_or_repeatable_lets_a_page_repeat_a_write(operation, client, shop):
    shop.faults.extend(["reset", "200", "reset"])
    with page_of(operation, client, shop) as page:
        sent = [page.status(headers={"Idempotency-Key": key}) for key in "aab"]
    assert (sent, len(shop.writes)) == ([DROPPED, 200, DROPPED], 2)
    with loopback_client() as other:
        another = MemoryJournal().operation("other")
        with page_of(another, other, shop, repeatable=lambda request: True) as page:
            assert [page.status(), page.status()] == [DROPPED, 200]


def test_stop_on_doubt_bars_the_page_and_the_client_while_a_write_is_unanswered(
    operation, client, shop
):
    shop.faults.extend(["307 to /pay", "200", "silence"])
    with page_of(operation, client, shop, stop_on_doubt=True) as page:
        assert [page.status(), page.status(path="/pay")] == [307, 200]
        with closing(page.start()):
            wait_until(lambda: len(shop.writes) == 3)
            assert [page.status(path="/other"), page.status("GET")] == [DROPPED, 200]
            with pytest.raises(AttemptSealedError, match="no answer yet"):
                client.post(f"{shop.url}/api/order")
    assert len(shop.writes) == 3


def test_a_write_that_the_site_did_not_process_or_never_got_is_retried(operation, client, shop):
    shop.faults.append("429")
    not_processed = lambda response: response.read() == b"<p>Sorry</p>"  # noqa: E731
    with page_of(operation, client, shop, not_processed=not_processed) as page:
        assert page.fetch() == (429, b"<p>Sorry</p>")
        page.shop = shop.dead
        assert [page.status(), page.status()] == [DROPPED, DROPPED]
    assert (operation.evidence.effect, operation.evidence.cleanup) == (BEFORE, CLEAN)


def test_a_hook_that_reads_a_compressed_response_leaves_it_compressed(page, client):
    seen = []
    client.event_hooks["response"] = [lambda response: seen.append(response.read())]
    status, body = page.fetch("GET", "/gzip")
    assert (status, body[:2], seen) == (200, b"\x1f\x8b", [THANKS])


def test_no_url_header_or_body_of_a_page_reaches_a_log_or_the_evidence(
    operation, client, shop, caplog
):
    caplog.set_level(logging.INFO)
    shop.faults.extend(["200", "reset"])
    with page_of(operation, client, shop) as page:
        for _ in range(3):
            page.status(path="/secret?secret", body=b"secret", headers={"Cookie": "secret"})
    assert "repeats an earlier one that ended in ReadError" in caplog.text
    assert operation.evidence.causes[0].name == "ReadError"
    written = caplog.text + repr(operation.history)
    assert "secret" not in written
    assert page.password["Proxy-Authorization"][6:] not in written


def test_a_page_writes_nothing_once_the_clients_hook_is_gone(operation, client, shop):
    with page_of(operation, client, shop) as page:
        client.event_hooks["request"].pop()
        assert page.status() == DROPPED
    assert shop.writes == []


def test_a_fenced_owners_page_starts_no_write_not_even_on_an_open_websocket(page, shop, operation):
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Key": "a"}
    message = b"\x81\x83\0\0\0\0buy"
    with closing(page.start("GET", "/socket", headers=upgrade)) as connection:
        with connection.sock.makefile("rb") as stream:
            while stream.readline() != b"\r\n":
                pass
            connection.sock.sendall(message)
            assert stream.read(14) == b"\x81\x07welcome\x81\x03buy"
            recover(operation)
            connection.sock.sendall(message)
            assert stream.read() == b""
    assert page.status() == DROPPED
    assert (shop.committed, operation.state) == (["/socket"], QUARANTINED)


def test_a_write_that_has_not_left_when_the_relay_closes_is_dropped_unmarked(
    operation, client, shop
):
    arrived, ended = threading.Event(), threading.Event()
    client.event_hooks["request"].append(lambda request: (arrived.set(), ended.wait(20)))
    with page_of(operation, client, shop) as page, closing(page.start()):
        assert arrived.wait(20)
        page.close_relay()
        ended.set()
    assert (shop.writes, operation.state) == ([], READY)


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("way", ["direct", "by a proxy", "by a proxy's tunnel", "wrapped"])
def test_closing_the_relay_cuts_a_request_that_waits_on_a_reused_connection(
    operation, library, way
):
    with Shop(tls="tunnel" in way) as shop, Proxy().open() as proxy:
        options = {"proxy": proxy.url} if "proxy" in way else {}
        if way == "wrapped":
            options["transport"] = library.MockTransport(library.HTTPTransport().handle_request)
        with loopback_client(library, **options) as client:
            with page_of(operation, client, shop) as page:
                assert page.status("GET") == 200
                waiting = page.start("GET", "/hold")
                wait_until(lambda: len(shop.reads) == 2)
            waiting.close()
            wait_until(lambda: shop.hang_ups)
    assert (operation.state, operation.evidence.cleanup) == (READY, CLEAN)


def test_a_mock_transport_can_stand_in_for_the_site(operation, shop):
    transport = httpx.MockTransport(lambda request: httpx.Response(201, content=request.content))
    with loopback_client(transport=transport) as client, page_of(operation, client, shop) as page:
        assert page.fetch() == (201, b"17")
    assert operation.state is QUARANTINED


def test_the_playwright_adapter_imports_without_the_relays_libraries():
    program = """if True:
        import sys
        sys.modules.update(h11=None, httpx=None, httpx2=None, trustme=None)
        from recovery_evidence.adapters.playwright import watch
    """
    result = python("-c", program)
    assert result.returncode == 0, result.stderr
