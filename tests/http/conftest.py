from contextlib import ExitStack

import httpx
import httpx2
import pytest

from tests.support.clients import CLIENTS
from tests.support.fault_server import FaultServer


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=CLIENTS)
def make_client(request, stack):
    return lambda **options: stack.enter_context(CLIENTS[request.param](**options))


@pytest.fixture
def client(make_client):
    return make_client()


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
def serve(stack):
    return lambda *faults, **options: stack.enter_context(FaultServer(*faults, **options))
