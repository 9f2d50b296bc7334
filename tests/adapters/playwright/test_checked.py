"""A whole browser task under `check_http`, and the example."""

from contextlib import suppress

import pytest
from playwright.async_api import Error

from recovery_evidence import testing
from recovery_evidence.recording import MemoryJournal
from tests.adapters.playwright.shop import Shop
from tests.support import python
from tests.support.browsers import async_only
from tests.support.checks import timeout_for_each_case

pytestmark = pytest.mark.large

BUY = """seconds => fetch('/order', {
    method: 'POST', body: new FormData(document.forms[0]),
    signal: AbortSignal.timeout(seconds * 1000)})
    .then(response => response.text()).then(text => text.includes('Thanks'))"""


# A check refuses to start while a loop runs, and Playwright's sync API keeps one running.
@async_only
def test_a_task_that_orders_again_after_any_failure_passes_check_http(driver):
    journal = MemoryJournal()

    async def order_until_thanked(service, watcher):
        async with journal.operation(service.name).attempt(watcher) as attempt:
            page = await watcher.context(attempt).new_page()
            for _ in range(2):
                with suppress(Error):
                    await page.goto(service.url)
                    if await page.evaluate(BUY, timeout()):
                        return
            raise RuntimeError("no thanks")

    def task_with(**options):
        watcher = driver.watch(ignore_https_errors=True, **options)
        return lambda service: driver.do(order_until_thanked(service, watcher))

    with Shop() as shop, timeout_for_each_case(1) as timeout:
        assert testing.check_http(task_with(), shop.url).cases >= 12
        with pytest.raises(AssertionError, match="POST /order was committed twice"):
            only = "POST /order: reset after the commit"
            testing.check_http(task_with(manual_marks=True), shop.url, only=only)


def test_the_example_buys_once_through_a_failed_page_load_and_a_crashed_renderer(chromium):
    result = python("docs/examples/browser_checkout.py", chromium)
    assert result.stdout.splitlines() == [
        "attempt 1: error, ready",
        "attempt 2: renderer_crash, ready",
        "attempt 3: Thanks for order 1",
        "asked again: Thanks for order 1",
        "orders counted by the shop: 1",
    ], result.stderr
