"""In real Chromium behind the relay, no write arrives unmarked, and none arrives twice."""

from contextlib import nullcontext, suppress
from itertools import cycle

import pytest
from playwright.sync_api import Error

from recovery_evidence.recording import NotDoneError
from tests.adapters.playwright.shop import SOCKET, both_schemes, over_tls
from tests.support import BEFORE, CLEAN, MAYBE, wait_until
from tests.support.browsers import forwarding, sync_only
from tests.support.journals import COMPLETED, QUARANTINED, READY

# The relay is the same under both of Playwright's APIs, and `test_pages.py` takes the other.
pytestmark = [pytest.mark.large, sync_only]

POST = "fetch('/order', {method: 'POST', body: 'item=17'})"
SCRIPTS = {
    "form": "document.forms[0].submit()",
    "fetch": POST,
    "upload": """const form = new FormData(); form.append('file', new Blob(['abc']));
        fetch('/order', {method: 'POST', body: form})""",
    "beacon": "navigator.sendBeacon('/order', 'x')",
    "keepalive at navigation": """
        onpagehide = () => fetch('/order', {method: 'POST', keepalive: true});
        location = '/next'""",
    "worker": "new Worker('/post.js')",
    "shared worker": "new SharedWorker('/post.js')",
    "popup": "document.forms[0].target = '_blank'; document.forms[0].submit()",
    "WebSocket": SOCKET,
    "WebSocket in a worker": "new Worker('/socket.js')",
}


def start(driver, page, script):
    driver.do(page.evaluate(f"setTimeout(() => {{ {script} }})"))


def keep_running(driver, context, condition):
    """Playwright lets a new worker or popup go on only while its own loop runs."""
    wait_until(lambda: driver.do(context.cookies()) is not None and condition())


@pytest.mark.parametrize(
    ("kind", "shop"),
    list(zip([*SCRIPTS, "context.request"], cycle(["https", "http"]))),
    indirect=["shop"],
)
def test_each_kind_of_write_is_marked_before_it_arrives(driver, watcher, shop, operation, kind):
    with suppress(OSError), driver.attempt(operation, watcher) as attempt:
        context = watcher.context(attempt)
        page = driver.visit(context, "/")
        assert not operation.snapshot().marked
        if kind == "context.request":
            driver.do(context.request.post("/order", max_retries=2))
        else:
            start(driver, page, SCRIPTS[kind])
        keep_running(driver, context, lambda: shop.writes)
        raise OSError
    assert [write.was_marked for write in shop.writes] == [True]
    assert (operation.state, operation.evidence.effect) == (QUARANTINED, MAYBE)


def test_a_write_at_the_end_of_a_redirect_is_marked(driver, client, shop, operation):
    through = forwarding(client, harmless=lambda request: request.url.path != "/pay")
    watcher = driver.watch(through=through)
    shop.faults.append("307 to /pay")
    with driver.attempt(operation, watcher) as attempt:
        driver.do(driver.visit(watcher.context(attempt), shop.url).evaluate(POST))
    arrived = [(write.path, write.body, write.was_marked) for write in shop.writes]
    assert arrived == [("/order", b"item=17", False), ("/pay", b"item=17", True)]


@pytest.mark.parametrize("closer", ["the block", "the watcher"])
def test_a_closing_pages_beacon_is_marked_or_dropped(driver, watcher, shop, operation, closer):
    with suppress(OSError), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        driver.do(page.evaluate("() => { onpagehide = () => navigator.sendBeacon('/order') }"))
        if closer == "the block":
            driver.do(page.close())
            driver.do(driver.visit(watcher.context(attempt), "/").wait_for_timeout(200))
        raise OSError
    assert all(write.was_marked for write in shop.writes)
    assert not (shop.writes and operation.state is READY)
    if closer == "the watcher":
        assert (shop.writes, operation.state) == ([], READY)


def test_a_failed_first_page_is_retried_and_then_bought_once(driver, watcher, shop, operation):
    with suppress(OSError), driver.attempt(operation, watcher) as attempt:
        page = driver.do(watcher.context(attempt).new_page())
        assert driver.do(page.goto("/status/503")).status == 503
        raise OSError
    assert (operation.evidence.effect, operation.evidence.cleanup) == (BEFORE, CLEAN)
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        driver.do(page.click("button"))
        driver.do(page.wait_for_selector("#thanks"))
    assert (operation.state, shop.committed) == (COMPLETED, ["/order"])


def shop_as_a_customer(driver, context):
    page = driver.visit(context, "/store")
    page.fill("input", "ann")
    page.click("button")
    page.wait_for_url("/account")
    page.goto("/checkout")
    page.evaluate("ready")
    for note in ("a gift", "no gift", "a gift"):
        page.fill("[name=note]", note)
        page.wait_for_function(f"document.title == '{note}'")
    return page


def test_a_shop_with_a_login_analytics_autosave_and_reads_by_post_works_on_the_defaults(
    driver, shop, operation
):
    watcher = driver.watch(base_url=shop.url)
    with driver.attempt(operation, watcher) as attempt:
        page = shop_as_a_customer(driver, watcher.context(attempt))
        page.click("button")
        page.wait_for_selector("#thanks")
    counts = [shop.committed.count(path) for path in ("/login", "/graphql", "/autosave", "/order")]
    assert (operation.state, counts) == (COMPLETED, [1, 2, 3, 1])


@pytest.mark.parametrize(
    ("fault", "shop"), [("reset", "http"), ("close", "https")], indirect=["shop"]
)
def test_on_the_defaults_a_form_whose_connection_drops_goes_once_and_is_not_done(
    driver, shop, operation, fault
):
    watcher = driver.watch(base_url=shop.url, ignore_https_errors=True)
    shop.faults.append(fault)
    with pytest.raises(NotDoneError), driver.attempt(operation, watcher) as attempt:
        page = shop_as_a_customer(driver, watcher.context(attempt))
        for _ in range(2):  # the second form has another token
            with pytest.raises(Error, match="ERR_"), page.expect_navigation():
                page.click("button")
            page = driver.visit(watcher.context(attempt), "/checkout")
    assert (shop.committed.count("/order"), operation.state) == (1, QUARANTINED)


@over_tls
def test_a_request_of_chromiums_own_is_not_forwarded(driver, client, watcher, operation):
    hosts = []
    client.event_hooks["request"].append(lambda request: hosts.append(request.url.host))
    with driver.attempt(operation, watcher) as attempt:
        driver.visit(watcher.context(attempt), "/store").wait_for_timeout(500)
    assert (set(hosts), operation.state) == ({"127.0.0.1"}, READY)


@pytest.mark.parametrize("is_refuted", [False, True])
def test_chromium_resends_a_write_after_a_421_only_if_it_was_not_processed(
    driver, client, shop, operation, is_refuted
):
    through = forwarding(client, not_processed=lambda each: is_refuted and each.status_code == 421)
    watcher = driver.watch(through=through)
    shop.faults.append("421")
    ending = nullcontext() if is_refuted else pytest.raises(NotDoneError)
    with ending, driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), shop.url)
        result = driver.do(page.evaluate(f"{POST}.then(each => each.status, each => each.name)"))
    assert (result, len(shop.writes)) == ((200, 2) if is_refuted else ("TypeError", 1))


FIRST_TRY = """body => {
    window.controller = new AbortController();
    window.send = signal => fetch(`/${body}`, {method: 'POST', body, signal}).then(r => r.text());
    window.first = send(controller.signal).catch(() => {});
}"""
GIVE_UP_AND_RETRY = """async () => {
    await Promise.race([first, new Promise(resolve => setTimeout(resolve, 150))]);
    controller.abort();
    return send().catch(error => error.name);
}"""
DOUBTS = [
    "reset",
    "503",
    "broken body",
    "silence",
    "stalled body",
    "303 to nowhere",
    "303 to /status/502",
    "303 to /hold",
]


@both_schemes
def test_a_pages_own_retry_of_a_write_in_doubt_is_refused(driver, watcher, shop, operation):
    endings = {}
    with suppress(OSError), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        for number, fault in enumerate(DOUBTS):
            shop.faults.append(fault)
            # The page gives up only once the site has its request, however slow the machine is.
            driver.do(page.evaluate(FIRST_TRY, number))
            wait_until(lambda number=number: len(shop.writes) > number)
            endings[fault] = driver.do(page.evaluate(GIVE_UP_AND_RETRY))
        raise OSError
    assert endings == dict.fromkeys(DOUBTS, "TypeError")
    assert [write.body for write in shop.writes] == [b"%d" % each for each in range(len(DOUBTS))]


@pytest.mark.parametrize("fault", ["silence", "303 to /hold", "502"])
def test_a_second_click_after_a_doubt_buys_nothing(driver, watcher, shop, operation, fault):
    shop.faults.append(fault)
    with pytest.raises(Error, match="ERR_"), driver.attempt(operation, watcher) as attempt:
        start(driver, driver.visit(watcher.context(attempt), "/"), SCRIPTS["form"])
        wait_until(lambda: shop.writes)
        page = driver.visit(watcher.context(attempt), "/")
        with driver.expecting(page.expect_navigation):
            driver.do(page.click("button"))
    assert (shop.committed, operation.state) == (["/order"], QUARANTINED)


def test_a_write_that_succeeded_may_be_made_again(driver, watcher, shop, operation):
    """Adding one item to a cart twice is no fault, also if the script never reads the response."""
    faults = ["200", "late body", "307 to /order", "200", "409", "303 to /cart?a=b%20c#top"]
    shop.faults.extend(faults)
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        script = f"""async () => {{
            const statuses = [];
            for (let i = 0; i < 5; i++) statuses.push((await {POST}).status);
            return statuses;
        }}"""
        assert driver.do(page.evaluate(script)) == [200, 200, 200, 409, 200]
    assert len(shop.writes) == len(faults)


def test_uploads_are_told_apart_by_their_content(driver, client, shop, operation):
    watcher = driver.watch(through=forwarding(client, stop_on_doubt=False), base_url=shop.url)
    shop.faults.append("reset")
    upload = """text => {
        const form = new FormData();
        form.append('file', new Blob([text]));
        return fetch('/order', {method: 'POST', body: form}).then(each => each.ok, () => false);
    }"""
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        sent = [driver.do(page.evaluate(upload, text)) for text in ("first", "first", "second")]
    assert (sent, len(shop.writes)) == ([False, False, True], 2)
