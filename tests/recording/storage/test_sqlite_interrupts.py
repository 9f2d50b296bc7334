"""An exception from a signal handler passes through the SQLite store unchanged."""

import dataclasses

import pytest

from recovery_evidence.recording import OperationState, SqliteJournal
from recovery_evidence.recording._storage.sqlite import store


@dataclasses.dataclass(frozen=True)
class TooSlow(Exception):
    pass


def too_slow(*_):
    raise TooSlow


@pytest.fixture
def journal(path):
    with SqliteJournal(path) as journal:
        with journal.operation("charge-17").attempt():
            pass
        yield journal


def test_a_frozen_exception_while_sqlite_decodes_a_row_reaches_the_caller(journal, monkeypatch):
    monkeypatch.setattr(store.rows, "to_stored", too_slow)
    with pytest.raises(TooSlow):
        journal.operation("charge-17").snapshot()


def test_a_frozen_exception_in_a_sqlite_transaction_reaches_the_caller(journal, path, monkeypatch):
    monkeypatch.setattr(store.SqliteStore, "_standing", too_slow)
    sqlite = store.SqliteStore(path, create=False)
    with pytest.raises(TooSlow):
        sqlite.fill("a copy", [])
    with journal.operation("charge-18").attempt():  # the write lock was given back
        pass
    assert journal.operation("charge-18").state is OperationState.COMPLETED
