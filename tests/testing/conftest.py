import warnings

import pytest

from recovery_evidence._util import bounds
from tests.support.checks import timeout_for_each_case


@pytest.fixture
def timeout():
    with timeout_for_each_case() as timeout:
        yield timeout


@pytest.fixture
def short_silence(monkeypatch):
    """For clients with a long timeout, which then outwait the silence at once."""
    monkeypatch.setattr(bounds, "MAX_SILENCE_SECONDS", 0.02)
    warnings.filterwarnings("ignore", "check_http: the client outwaited")
