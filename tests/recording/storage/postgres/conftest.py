from functools import partial

import pytest

from recovery_evidence.recording import PostgresJournal
from recovery_evidence.recording._storage.postgres import pool
from tests.support.postgres import new_schema
from tests.support.postgres_proxy import PostgresProxy


class Effects:
    """The truth, in a file that every process appends to."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def do(self, name):
        with open(self.path, "a") as file:
            file.write(f"{name}\n")

    def done(self):
        return sorted(self.path.read_text().split())

    def gated(self, journal, *watchers, **options):
        @journal.once(lambda name: name, *watchers, **options)
        def charge(name: str) -> str:
            self.do(name)
            return f"receipt-{name}"

        return charge


@pytest.fixture
def effects(tmp_path):
    return Effects(tmp_path / "effects")


@pytest.fixture
def schema():
    return new_schema()


@pytest.fixture
def connect(schema):
    """Opens the test's journal at a URL."""
    return partial(PostgresJournal, schema=schema)


@pytest.fixture
def proxy(postgres):
    with PostgresProxy(postgres) as proxy:
        yield proxy


@pytest.fixture
def bound(monkeypatch):
    """Sets how long a call waits for its server. Shorten it only around a call that must fail."""
    return partial(monkeypatch.setattr, pool, "MAX_SERVER_WAIT_SECONDS")


def waiting_for_a_connection(journal):
    return len(journal._recorder._store._pool._own_slots()._line)
