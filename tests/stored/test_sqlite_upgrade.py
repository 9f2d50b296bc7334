"""A file of format 1 is upgraded by the first write, atomically, and never by a read."""

import os
import signal
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from recovery_evidence.recording import AttemptRefusedError, SqliteJournal
from tests.support import STORED
from tests.support.forks import start
from tests.support.journals import COMPLETED, QUARANTINED, fail, recover, succeed

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def contents(path):
    with SqliteJournal(path, create=False) as journal:
        return {each.name: (each.snapshot(), each.history) for each in journal.operations()}


def format_of(path):
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_reads_and_refusals_never_alter_a_file_of_format_1(golden):
    snapshot, _ = contents(golden)["late"]
    assert (snapshot.attempt.number, snapshot.host, snapshot.pid) == (2, "worker-1", 4242)
    with SqliteJournal(golden) as journal:
        assert journal.counts()[QUARANTINED] == 2
        assert journal.operation("held").reconcile(lambda _: None) is QUARANTINED
        assert journal.prune(timedelta.max) == 0
        for name in ("receipt", "held", "running", "withdrawn"):
            with pytest.raises(AttemptRefusedError):
                succeed(journal.operation(name))
    assert golden.read_bytes() == (STORED / "journal-v1.db").read_bytes()


def test_the_first_write_upgrades_and_changes_nothing_else(golden):
    before, other = contents(golden), SqliteJournal(golden)
    succeed(SqliteJournal(golden).operation("new"))
    assert other.operation("new").receipt == "r-1"
    fail(other.operation("newer"), marked=True)
    after = contents(golden)
    assert (format_of(golden), {name: after[name] for name in before}) == (3, before)


def test_a_receipt_that_format_1_stored_completes_its_own_attempt_alone(golden):
    with closing(sqlite3.connect(golden, isolation_level=None)) as db:
        db.execute("DELETE FROM events WHERE name = 'receipt' AND event = 'completed'")
        db.execute("UPDATE operations SET state = 'running' WHERE name = 'receipt'")
    journal = SqliteJournal(golden)
    recover(journal.operation("receipt"), attempt=2)
    states = [journal.operation(name).reconcile() for name in ("receipt", "late")]
    assert states == [COMPLETED, QUARANTINED]


def test_a_kill_at_any_statement_of_the_upgrade_leaves_one_format_or_the_other(golden):
    before, formats = contents(golden), []

    def die_at_statement():
        journal, left = SqliteJournal(golden), iter(range(len(formats)))

        def trace(statement):
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        journal._recorder._store._file.use(lambda db: db.set_trace_callback(trace))
        succeed(journal.operation("new"))

    while 3 not in formats:
        process = start(die_at_statement)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        formats.append(format_of(golden))
        after = contents(golden)
        assert {name: after[name] for name in before} == before
        assert ("new" in after) is (formats[-1] == 3)
    assert len(formats) > 10
    assert set(formats) == {1, 3}
