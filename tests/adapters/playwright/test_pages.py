"""Behind the relay, pages work as they do without it."""

import tracemalloc
from base64 import b64encode
from contextlib import suppress
from hashlib import file_digest, sha256

import pytest
from playwright.sync_api import Error

from tests.adapters.playwright.shop import MIB, both_schemes
from tests.support import BEFORE, CLEAN, wait_until
from tests.support.browsers import async_only, forwarding, loopback_client
from tests.support.journals import COMPLETED, READY

pytestmark = [pytest.mark.large, async_only]


@both_schemes
def test_a_login_keeps_its_cookies_in_the_browser_and_out_of_the_client(driver, shop, operation):
    options = {"auth": ("api", "key"), "headers": {"X-Api": "1"}, "cookies": {"api": "1"}}
    with loopback_client(follow_redirects=True, **options) as client:
        watcher = driver.watch(through=forwarding(client), base_url=shop.url)
        with driver.attempt(operation, watcher) as attempt:
            page = driver.visit(watcher.context(attempt), "/")
            driver.do(page.evaluate("document.forms[0].action = '/login'"))
            driver.do(page.click("button"))
            driver.do(page.wait_for_url("/account"))
            assert driver.do(page.inner_text("body")) == "user=ann; cart=17"
        assert dict(client.cookies) == {"api": "1"}
    sent = {name.lower() for _, headers in shop.reads for name in headers}
    assert not sent & {"authorization", "x-api", "proxy-authorization", "proxy-connection"}
    assert "Chrome" in shop.writes[0].headers["User-Agent"]


def test_a_site_gets_the_contexts_password_and_never_the_relays(driver, client, shop, operation):
    credentials = {"username": "ann", "password": "secret"}
    watcher = driver.watch(through=forwarding(client), http_credentials=credentials)
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), f"{shop.url}/private")
        assert driver.do(page.inner_text("#thanks")) == "Thanks"
    given = {headers.get("Authorization") for _, headers in shop.reads}
    assert given == {None, "Basic " + b64encode(b"ann:secret").decode()}


def test_a_page_that_demands_client_hints_loads_with_no_restart(driver, watcher, shop, operation):
    """Chromium rejected the relay's certificate in about a fifth of those restarts."""
    with driver.attempt(operation, watcher) as attempt:
        driver.visit(watcher.context(attempt), "/hints")
    assert [path for path, _ in shop.reads].count("/hints") == 1


def test_a_checkout_may_outlast_the_clients_read_timeout(driver, client, watcher, shop, operation):
    client.timeout = (5, 0.05, 5, 0.05)  # to connect, read, write, and wait for the pool
    shop.faults.append("slow 0.4")
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        driver.do(page.click("button"))
        driver.do(page.wait_for_selector("#thanks"))
    assert (operation.state, shop.committed) == (COMPLETED, ["/order"])


def test_events_and_compressed_pages_arrive_and_open_streams_end_with_the_attempt(
    driver, watcher, shop, operation
):
    listen = """new Promise(resolve => {
        fetch('/hold');
        new EventSource('/events').onmessage = event => resolve(event.data);
    })"""
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/gzip")
        assert driver.do(page.inner_text("#thanks")) == "Thanks"
        assert driver.do(page.evaluate(listen)) == "first"
        wait_until(lambda: "/hold" in dict(shop.reads))
    wait_until(lambda: sorted(shop.hang_ups) == ["/events", "/hold"])
    assert operation.state is READY


@both_schemes
def test_a_websocket_carries_large_messages_in_both_directions(driver, watcher, shop, operation):
    talk = """new Promise(resolve => {
        const socket = new WebSocket(location.origin.replace('http', 'ws') + '/socket'), got = [];
        socket.onopen = () => { for (let i = 0; i < 3; i++) socket.send('x'.repeat(4e6)) };
        socket.onmessage = event => got.push(event.data.length) == 4 && resolve(got);
    })"""
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        assert driver.do(page.evaluate(talk)) == [len("welcome"), 4e6, 4e6, 4e6]
    wait_until(lambda: shop.hang_ups == ["/socket"])
    assert operation.state is COMPLETED


def test_a_forms_file_arrives_whole(driver, watcher, shop, operation, tmp_path):
    (file := tmp_path / "photo").write_bytes(bytes(range(256)) * 100)
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/upload")
        driver.do(page.set_input_files("input", file))
        driver.do(page.click("button"))
        driver.do(page.wait_for_selector("#thanks"))
    [write] = shop.writes
    assert file.read_bytes() in write.body


def test_a_large_download_and_upload_pass_whole_in_flat_memory(driver, watcher, operation):
    size = 40
    expected = sha256()
    for number in range(size):
        expected.update(bytes([number]) * MIB)
    upload = "fetch('/digest', {method: 'POST', body: document.forms[0].file.files[0]})"
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/upload")
        tracemalloc.start()
        try:
            with driver.expecting(page.expect_download) as event:
                driver.do(page.evaluate(f"location = '/download/{size}'"))
            path = driver.do(driver.do(event.value).path())
            driver.do(page.set_input_files("input", path))
            uploaded = driver.do(page.evaluate(f"{upload}.then(each => each.text())"))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        with open(path, "rb") as file:
            assert file_digest(file, "sha256").hexdigest() == uploaded == expected.hexdigest()
    assert peak < size * MIB / 2


@pytest.mark.parametrize("whose", ["its own", "the caller's"])
def test_the_relays_client_refuses_a_bad_certificate(driver, shop, operation, caplog, whose):
    with loopback_client(verify=True) as client:
        options = {"through": forwarding(client), "ignore_https_errors": True}
        watcher = driver.watch(**{} if whose == "its own" else options)
        with pytest.raises(Error, match="ERR_"), driver.attempt(operation, watcher) as attempt:
            driver.visit(watcher.context(attempt), f"{shop.url}/secret-path")
    assert shop.reads == []
    assert (operation.evidence.effect, operation.evidence.cleanup) == (BEFORE, CLEAN)
    assert "SSLCertVerificationError" in caplog.text
    assert "secret-path" not in caplog.text + repr(operation.evidence)


def test_playwrights_own_client_keeps_its_tls_tunnels(driver, watcher, shop, operation):
    """Without the relay's pause, Node dropped about a quarter of them. One may meet a busy CPU."""
    with driver.attempt(operation, watcher) as attempt:
        for number in range(25):
            with suppress(Error):
                driver.do(watcher.context(attempt).request.post(f"/order/{number}"))
    assert len(shop.writes) >= 24
