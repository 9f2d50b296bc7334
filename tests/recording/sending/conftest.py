from contextlib import ExitStack

import httpx
import httpx2
import pytest

from recovery_evidence.recording import MemoryJournal
from tests.support.clients import ALL_CLIENTS, CLIENTS
from tests.support.deliveries import any_way, leave_one_quick, rotate
from tests.support.fault_server import FaultServer


def pytest_itemcollected(item):
    leave_one_quick(item, {"make_client": CLIENTS, "any_client": ALL_CLIENTS})


@pytest.fixture
def journal():
    """The stores have a suite of their own."""
    return MemoryJournal()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=CLIENTS)
def make_client(request, stack):
    return lambda **options: stack.enter_context(CLIENTS[request.param](**options))


@pytest.fixture
def client(make_client):
    """A client that has an adapter's `watch`."""
    return make_client()


@pytest.fixture(params=ALL_CLIENTS)
def any_client(request, stack):
    return stack.enter_context(ALL_CLIENTS[request.param]())


@pytest.fixture(params=[httpx, httpx2], ids=lambda library: library.__name__)
def library(request):
    return request.param


@pytest.fixture
def httpx_client(library, stack):
    return lambda **options: stack.enter_context(CLIENTS[library.__name__](**options))


@pytest.fixture
def async_httpx_client(library, stack):
    return stack.enter_context(CLIENTS[f"async {library.__name__}"]())


@pytest.fixture
def method(request):
    return rotate(["POST", "PUT"], request.node.name)


@pytest.fixture
def post(stack):
    """For what does not depend on the library."""
    client = stack.enter_context(CLIENTS["httpx"]())
    return lambda url, body=b"s3cret": client.send("POST", url, body)


@pytest.fixture
def serve(stack):
    return lambda *faults, **options: stack.enter_context(FaultServer(*faults, **options))


@pytest.fixture
def run(request):
    return any_way(request.node.name)
