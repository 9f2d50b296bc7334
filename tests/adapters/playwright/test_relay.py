"""The relay and the forwarding behind it, with a plain socket in the browser's place."""

import logging
import socket
import threading
from base64 import b64encode
from contextlib import closing, contextmanager, nullcontext, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import httpx
import httpx2
import pytest

from recovery_evidence._util.bounds import MAX_BUFFERED_BODY_BYTES, MAX_RELAY_HEAD_BYTES
from recovery_evidence.adapters import http_rules
from recovery_evidence.adapters.playwright._relay import Clients, Relay, connection, listener
from recovery_evidence.adapters.playwright._relay.sockets import is_readable
from recovery_evidence.recording import AttemptSealedError, MemoryJournal, NotDoneError
from recovery_evidence.recording._context import call_outside_attempts
from tests.adapters.playwright.shop import THANKS, Shop
from tests.support import BEFORE, CLEAN, wait_until
from tests.support.browsers import forwarding, loopback_client
from tests.support.fault_server import Http2Server, Proxy
from tests.support.journals import COMPLETED, QUARANTINED, READY, recover

DROPPED = "dropped"
AS_FORM = {"Upgrade-Insecure-Requests": "1"}


@pytest.fixture
def shop(operation):
    with Shop(is_marked=lambda: operation.snapshot().marked) as shop:
        yield shop


class Unseen(HTTPConnection):
    """The attempt must not see these requests twice, and a browser is another process."""

    def request(self, *arguments):
        call_outside_attempts(super().request, *arguments)

    def getresponse(self):
        return call_outside_attempts(super().getresponse)


class Page:
    """Sends what a browser would send to its proxy."""

    def __init__(self, relay, shop):
        proxy = relay.context_options["proxy"]
        server = urlsplit(proxy["server"])
        self.close_relay, self.client = relay.close, relay.forwarder._client
        self.address, self.shop = (server.hostname, server.port), shop
        secret = b64encode(f"{proxy['username']}:{proxy['password']}".encode()).decode()
        self.password = {"Proxy-Authorization": f"Basic {secret}"}

    def start(self, method="POST", path="/order", body=b"17", headers=()):
        sent = Unseen(*self.address, timeout=20)
        body = None if method in ("GET", "HEAD") else body
        sent.request(method, self.shop.url + path, body, self.password | dict(headers))
        return sent

    def fetch(self, *arguments, **options):
        with closing(self.start(*arguments, **options)) as sent:
            response = sent.getresponse()
            return response.status, response.read()

    def status(self, *arguments, **options):
        try:
            return self.fetch(*arguments, **options)[0]
        except (ConnectionError, HTTPException):
            return DROPPED


@contextmanager
def relayed(operation, shop, *watchers, through=None):
    clients = Clients(through, {})
    with operation.attempt(clients.watcher, *watchers) as attempt:
        relay = Relay(attempt, clients)
        try:
            yield Page(relay, shop)
        finally:
            relay.close()
            wait_until(relay.has_stopped)


@contextmanager
def page_of(operation, client, shop, **hooks):
    """An attempt with a relay, which fails at its end."""
    through = forwarding(client, **hooks)
    with suppress(InterruptedError), relayed(operation, shop, through=through) as page:
        yield page
        raise InterruptedError


@pytest.fixture
def page(operation, client, shop):
    with page_of(operation, client, shop) as page:
        yield page


def test_the_relay_forwards_nothing_without_its_own_password(operation, client, shop):
    with page_of(operation, client, shop) as earlier:
        pass
    with page_of(operation, client, shop) as page:
        assert page.address[0] == "127.0.0.1"
        for page.password in ({}, earlier.password):
            assert page.status() == page.status("GET") == 407
            with closing(Unseen(*page.address)) as tunnel:
                tunnel.set_tunnel("127.0.0.1", shop.port, page.password)
                with pytest.raises(OSError, match="407"):
                    tunnel.request("GET", "/")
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
    monkeypatch.setattr(listener, "MAX_RELAY_CONNECTIONS", 1)
    with socket.create_connection(page.address):
        assert page.status() == DROPPED
    wait_until(lambda: page.status("GET") == 200)
    monkeypatch.undo()
    monkeypatch.setattr(connection, "MAX_PASSWORD_WAIT_SECONDS", 0.01)
    with socket.create_connection(page.address, timeout=20) as silent:
        assert silent.recv(1) == b""


def test_a_body_past_the_bound_streams_and_counts_as_equal_to_any_other(operation, client, shop):
    readable = []

    def harmless(request):
        with suppress(httpx.RequestNotRead):
            readable.append(len(request.content))
        return False

    shop.faults.extend(["200", "reset"])
    with page_of(operation, client, shop, harmless=harmless, stop_on_doubt=False) as page:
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
    connections = [page.start() for _ in range(8)]
    wait_until(lambda: sum(is_readable(each.sock) for each in connections) == 7)
    wait_until(lambda: shop.writes)
    assert page.status(body=b"another order") == 200
    for each in connections:
        each.close()
    wait_until(lambda: shop.hang_ups)  # the site hears that the page has given up
    assert page.status() == DROPPED
    assert [write.body for write in shop.writes] == [b"17", b"another order"]


@pytest.mark.parametrize("status", [301, 302, 303])
def test_a_write_that_was_redirected_to_a_read_never_goes_again(page, shop, status):
    """The page's own read of the same place must not pass for the redirect's success."""
    shop.faults.append(f"{status} to /next")
    assert [page.status(), page.status("GET", "/next"), page.status()] == [status, 200, DROPPED]
    assert page.status(body=b"another order") == 200


def test_a_write_whose_redirect_fails_stops_its_path(page, shop):
    shop.faults.append("303 to /status/502")
    assert [page.status(), page.status("GET", "/status/502")] == [303, 502]
    assert [page.status(body=b"with a fresh token"), page.status(path="/other")] == [DROPPED, 200]


@pytest.mark.parametrize("status", [307, 308])
def test_a_write_that_was_moved_is_judged_at_its_new_place(page, shop, status):
    shop.faults.extend([f"{status} to /pay", "reset", f"{status} to /pay"])
    sent = [page.status(path=path) for path in ("/order", "/pay") * 2]
    assert (sent, shop.committed.count("/pay")) == ([status, DROPPED] * 2, 1)


def test_a_page_may_drop_the_body_of_a_redirect_that_it_follows(operation, shop):
    shop.faults.append("stalled redirect")
    with relayed(operation, shop) as page:
        with closing(page.start(headers=AS_FORM)) as sent, sent.getresponse() as response:
            assert response.status == 303
        wait_until(lambda: shop.hang_ups)
    assert operation.state is COMPLETED


def test_a_redirect_to_an_apps_own_scheme_reaches_the_page(page, shop):
    for target in ("shop://done", "shop:done", "intent://pay#Intent;scheme=bank;end", "//[oops"):
        shop.faults.append(f"303 to {target}")
        with closing(page.start(body=target.encode())) as sent, sent.getresponse() as response:
            assert (response.status, response.headers["Location"]) == (303, target)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("X-A : secret", "illegal header line"),
        ("X A: secret", "illegal header line"),
        ("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", "multiple Transfer-Encoding"),
    ],
)
def test_an_answer_that_cannot_be_read_is_logged_with_its_cause(page, shop, caplog, header, cause):
    shop.faults.append(f"HTTP/1.1 200 OK\r\n{header}\r\n\r\n".encode())
    assert [page.status(), page.status(), len(shop.writes)] == [DROPPED, DROPPED, 1]
    assert f"not valid HTTP/1.1: {cause}" in caplog.text
    assert "secret" not in caplog.text


def test_equal_reads_by_post_are_refused_with_a_hint_and_go_once_they_are_harmless(
    operation, shop, caplog
):
    rules = http_rules(harmless=lambda request: b"query" in request.body)
    shop.faults.extend(["silence", "200", "silence"])
    with pytest.raises(NotDoneError), relayed(operation, shop, rules) as page:
        for count, body, expected in ((1, b"query", 200), (3, b"not declared", DROPPED)):
            with closing(page.start(body=body)):
                wait_until(lambda count=count: len(shop.writes) == count)
                assert page.status(body=body) == expected
    assert "only reads, say so with `harmless`" in caplog.text


@pytest.mark.parametrize(
    ("sent", "is_done"),
    [
        ("form 200, fetch 503", True),
        ("fetch 200, fetch reset", True),
        ("fetch 200, form 409", True),
        ("fetch 200, form 503", False),
        ("fetch 200, form 429", False),
        ("fetch 200, form reset", False),
        ("fetch 200, form broken body", False),
        ("fetch 503, fetch reset", False),
    ],
)
def test_a_return_is_refused_if_a_form_failed_or_no_write_succeeded(operation, shop, sent, is_done):
    with (
        nullcontext() if is_done else pytest.raises(NotDoneError),
        relayed(operation, shop) as page,
    ):
        for number, (kind, fault) in enumerate(each.split(" ", 1) for each in sent.split(", ")):
            shop.faults.append(fault)
            page.status(path=f"/{number}", headers=AS_FORM if kind == "form" else {})
    assert operation.state is (COMPLETED if is_done else QUARANTINED)


@pytest.mark.parametrize("fault", ["silence", "stalled body"])
def test_a_form_that_is_cut_at_the_end_is_done_only_if_a_success_has_begun(operation, shop, fault):
    shop.faults.append(fault)
    with suppress(NotDoneError), relayed(operation, shop) as page:
        sent = page.start(headers=AS_FORM)
        wait_until(lambda: shop.writes and (fault == "silence" or is_readable(sent.sock)))
    sent.close()
    assert operation.state is (QUARANTINED if fault == "silence" else COMPLETED)


def test_a_write_that_the_page_has_just_given_up_stops_its_rewording(page, shop):
    shop.faults.append("silence")
    with closing(page.start()):
        wait_until(lambda: shop.writes)
    assert page.status(body=b"with a fresh token") == DROPPED


def test_the_relays_own_client_is_closed_with_its_attempt(operation, shop):
    with relayed(operation, shop) as page:
        assert page.status() == 200
        assert not page.client.is_closed
    assert page.client.is_closed


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("option", ["http2", "transport", "mounts"])
def test_through_refuses_a_client_that_may_speak_http2(library, option):
    transport = library.HTTPTransport(http2=True)
    value = {"http2": True, "transport": transport, "mounts": {"https://": transport}}[option]
    with loopback_client(library, **{option: value}) as client:
        with pytest.raises(ValueError, match="^through: .* without `http2`"):
            Clients(forwarding(client), {})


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
    with Signing() as client, page_of(operation, client, shop) as page:
        assert [page.status() for _ in range(3)] == [200, DROPPED, DROPPED]
    assert ["Signature" in write.headers for write in shop.writes] == [False, False]


def test_a_key_or_repeatable_lets_a_page_repeat_a_write(operation, client, shop):
    shop.faults.extend(["reset", "200", "reset"])
    with page_of(operation, client, shop) as page:
        sent = [page.status(headers={"Idempotency-Key": key}) for key in "aba"]
    assert (sent, len(shop.writes)) == ([DROPPED, DROPPED, 200], 2)
    with loopback_client() as other:
        another = MemoryJournal().operation("other")
        with page_of(another, other, shop, repeatable=lambda request: True) as page:
            assert [page.status(), page.status()] == [DROPPED, 200]


@pytest.mark.parametrize("stops", [True, False])
def test_a_pages_doubt_stops_only_its_own_path_for_the_page_and_the_client(
    operation, client, shop, stops
):
    shop.faults.append("reset")
    with page_of(operation, client, shop, stop_on_doubt=stops) as page:
        assert [page.status(), page.status(path="/other"), page.status("GET")] == [
            DROPPED,
            200,
            200,
        ]
        assert page.status(path="/order?again", body=b"18") == (DROPPED if stops else 200)
        with pytest.raises(AttemptSealedError, match="no answer"):
            client.post(f"{shop.url}/order", content=b"17")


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
    assert "may have acted (POST 127.0.0.1: no answer)" in caplog.text
    assert operation.evidence.causes[0].name == "ReadError"
    written = caplog.text + repr(operation.history)
    assert "secret" not in written
    assert page.password["Proxy-Authorization"][6:] not in written


def test_a_write_that_a_hook_sends_elsewhere_is_marked_all_the_same(page, client, shop):
    def rewrite(request):
        request.method, request.url = "POST", request.url.copy_with(path="/pay")

    client.event_hooks["request"].append(rewrite)
    assert page.status("GET") == 200
    assert [(write.path, write.was_marked) for write in shop.writes] == [("/pay", True)]


def test_a_fenced_owners_page_starts_no_write_not_even_on_an_open_websocket(page, shop, operation):
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Key": "a"}
    message = b"\x81\x83\0\0\0\0buy"
    with closing(page.start("GET", "/socket", headers=upgrade)) as sent:
        with sent.sock.makefile("rb") as stream:
            while stream.readline() != b"\r\n":
                pass
            sent.sock.sendall(message)
            assert stream.read(14) == b"\x81\x07welcome\x81\x03buy"
            recover(operation)
            sent.sock.sendall(message)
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
