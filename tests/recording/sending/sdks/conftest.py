import pytest

from tests.support.sdks import back_off, offline


@pytest.fixture(autouse=True)
def _offline_and_quick():
    with offline(), back_off(0):
        yield
