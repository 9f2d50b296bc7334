from contextlib import ExitStack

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


@pytest.fixture
def serve(stack):
    return lambda *faults, **options: stack.enter_context(FaultServer(*faults, **options))
