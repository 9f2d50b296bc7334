import pytest

from recovery_evidence.recording import MemoryJournal
from tests.adapters.playwright.shop import Shop
from tests.support.browsers import Driver, forwarding, loopback_client


@pytest.fixture(scope="module", params=["sync", "async"])
def driver(request, chromium):
    """One browser for each of Playwright's APIs serves a whole file."""
    with Driver(request.param) as driver:
        yield driver


@pytest.fixture
def operation():
    return MemoryJournal().operation("order")


@pytest.fixture
def shop(request, driver, operation):
    """Unless a test chooses, the sync API meets plain HTTP, and the async API meets TLS."""
    tls = getattr(request, "param", "https" if driver.is_async else "http") == "https"
    with Shop(tls=tls, is_marked=lambda: operation.snapshot().marked) as shop:
        yield shop


@pytest.fixture
def client():
    with loopback_client() as client:
        yield client


@pytest.fixture
def watcher(driver, client, shop):
    return driver.watch(through=forwarding(client), base_url=shop.url)
