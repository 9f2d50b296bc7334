import pytest

from recovery_evidence.recording import MemoryJournal
from tests.browser.shop import Shop
from tests.support.browsers import Driver, forwarding, loopback_client


@pytest.fixture(scope="module", params=["sync", "async"])
def driver(request, chromium):
    """One browser for each of Playwright's APIs serves a whole file."""
    with Driver(request.param) as driver:
        yield driver


@pytest.fixture
def operation():
    return MemoryJournal().operation("order")


@pytest.fixture(params=["http", "https"])
def shop(request, operation):
    tls = request.param == "https"
    if request.param == "crossed":
        tls = request.getfixturevalue("driver").is_async
    with Shop(tls=tls, is_marked=lambda: operation.snapshot().marked) as shop:
        yield shop


@pytest.fixture
def client():
    with loopback_client() as client:
        yield client


@pytest.fixture
def watcher(driver, client, shop):
    return driver.watch(through=forwarding(client), base_url=shop.url)
