from contextlib import ExitStack

import pytest

from recovery_evidence.recording import MemoryJournal
from tests.support.deliveries import any_way
from tests.support.sdks import back_off, offline


@pytest.fixture(autouse=True)
def _offline_and_quick():
    with offline(), back_off(0):
        yield


@pytest.fixture
def journal():
    return MemoryJournal()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def run(request):
    return any_way(request.node.name)
