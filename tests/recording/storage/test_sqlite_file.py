"""The journal's file under bad conditions, and as format 1 wrote it."""

import hashlib
import os
import shutil
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from recovery_evidence import AttemptId, Cause, intent_digest
from recovery_evidence.recording import (
    AlreadyCompletedError,
    JournalError,
    SqliteJournal,
    StateConflictError,
    manual,
)
from recovery_evidence.recording._storage.sqlite import file as sqlite_file
from tests.support import CLEAN, MAYBE, STORED, command, make_evidence, python
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    Worker,
    events,
    fail,
    recover,
    resolve,
    succeed,
)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def sql(path, script):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(script)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sqlite_file, "MAX_LOCK_WAIT_SECONDS", 0.1)


@pytest.fixture
def rival(path):
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as db:
        yield db


def test_the_golden_journal_of_format_1_opens_whole_and_goes_on(golden):
    journal = SqliteJournal(golden, create=False)
    found = {op.name: (op.state.value, op.receipt, events(op)) for op in journal.operations()}
    late = ["started", "marked", "recovered", "resolved_not_committed", "late_receipt"]
    retried = [["started", "interrupted"], ["started", "receipt", "completed"]]
    assert found == {
        "plain": ("completed", None, [["started", "marked", "completed"]]),
        "receipt": ("completed", "ch_123", retried),
        "ready": ("ready", None, [["started", "interrupted"]]),
        "held": ("quarantined", None, [["started", "marked", "interrupted"]]),
        "running": ("running", None, [["started"]]),
        "marked": ("running", None, [["started", "marked"]]),
        "withdrawn": ("withdrawn", None, []),
        "late": ("quarantined", "ch_456", [late, ["started"]]),
    }
    (plain,) = journal.operation("plain").history
    assert (plain.host, plain.pid, plain.started_at.year) == ("worker-1", 4242, 2026)
    assert (plain.id.scope, plain.id.intent) == ("session-4", intent_digest(b"order"))
    assert journal.operation("held").evidence == make_evidence(
        effect=MAYBE,
        attempt=AttemptId(operation="held", number=1),
        causes=(Cause(name="OSError", message="réinitialisé"),),
    )
    assert [recover(journal.operation(name)) for name in ("running", "marked")] == [
        READY,
        QUARANTINED,
    ]
    with pytest.raises(StateConflictError):
        resolve(journal.operation("late"), committed=False, attempt=2, cleanup=CLEAN)
    succeed(journal.operation("ready"))
    assert journal.operation("ready").state is COMPLETED


def foreign_with_a_log(path):
    code = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (id)")
os._exit(0)"""
    path.unlink()
    python("-c", code, path, check=True)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: path.write_bytes(b"x"), "not a database"),
        (lambda path: path.write_bytes(b"not SQLite " * 999), "not a database"),
        (lambda path: os.truncate(path, 3072), "malformed"),
        (
            lambda path: path.write_bytes(path.read_bytes()[:1024].ljust(99999, b"\xff")),
            "malformed",
        ),
        (lambda path: (path.unlink(), sql(path, "CREATE TABLE t (x)")), "not a recovery-evidence"),
        (foreign_with_a_log, "not a recovery-evidence journal"),
        (lambda path: sql(path, "PRAGMA user_version = 4"), "has format 4, and this release reads"),
        (lambda path: sql(path, "UPDATE operations SET state = 'ready'"), "'held' is corrupt"),
        (lambda path: sql(path, "UPDATE operations SET state = '?'"), "'held' is corrupt"),
        (lambda path: sql(path, "UPDATE operations SET evidence = '{}'"), "'held' is corrupt"),
        *[
            (lambda path, change=change: sql(path, change), "'held' is corrupt")
            for change in (
                "UPDATE operations SET attempt = -1",
                "UPDATE operations SET receipt = x'00'",
                "UPDATE operations SET started_at = 1e300",
            )
        ],
        (lambda path: sql(path, "ALTER TABLE operations RENAME marked TO market"), "marked"),
        (lambda path: sql(path, "DELETE FROM journal"), "corrupt"),
    ],
)
def test_a_spoilt_file_is_a_clear_error_and_is_left_as_it_was(golden, spoil, problem):
    spoil(golden)
    before = digest(golden)
    with pytest.raises(JournalError, match=f"journal.db': .*{problem}"):
        with closing(SqliteJournal(golden)) as journal, journal.operation("held").attempt():
            pytest.fail("the block ran")
    assert digest(golden) == before


def test_a_missing_journal_file_is_created_only_if_allowed(tmp_path):
    with pytest.raises(JournalError, match="No such file"):
        SqliteJournal(tmp_path / "a.db", create=False)
    for place in (tmp_path / "no" / "a.db", tmp_path):
        with pytest.raises(JournalError):
            SqliteJournal(place)
    with pytest.raises(ValueError, match="MemoryJournal"):
        SqliteJournal(":memory:")
    assert list(tmp_path.iterdir()) == []
    SqliteJournal(tmp_path / "odd ?mode=memory#%41.db").close()
    assert [each.name for each in tmp_path.iterdir()] == ["odd ?mode=memory#%41.db"]


@pytest.mark.parametrize("replaced", [False, True])
def test_no_effect_starts_on_a_file_that_was_deleted_or_replaced(path, replaced):
    worker = Worker(SqliteJournal(path).operation("a"))
    path.unlink()
    if replaced:
        shutil.copyfile(STORED / "journal-v1.db", path)
    for _ in range(2):
        with pytest.raises(JournalError, match="deleted or replaced"):
            worker.attempt.begin_effect()


def test_after_a_loss_of_locks_a_mark_is_granted_only_if_others_can_see_it(path):
    worker = Worker(SqliteJournal(path).operation("a"))
    path.read_bytes()  # closing any descriptor of a file drops this process's locks on it
    assert command("list", "--journal", path).returncode == 0
    if path.with_name(f"{path.name}-wal").exists():  # SQLite 3.54 keeps the log, and 3.40 does not
        worker.attempt.begin_effect()
        assert "marked" in command("show", "--journal", path, "a").stdout
    else:
        with pytest.raises(JournalError, match="its log was deleted"):
            worker.attempt.begin_effect()


def test_no_effect_starts_once_the_log_is_deleted(path):
    worker = Worker(SqliteJournal(path).operation("a"))
    path.with_name(f"{path.name}-wal").unlink()
    with pytest.raises(JournalError, match="its log was deleted"):
        worker.attempt.begin_effect()


def test_a_step_waits_for_another_connections_write_lock(path, rival):
    operation = SqliteJournal(path).operation("a")
    rival.execute("BEGIN IMMEDIATE")
    timer = threading.Timer(0.3, rival.rollback)
    timer.start()
    succeed(operation)
    timer.join()
    assert operation.state is COMPLETED


def test_a_write_lock_held_past_the_bound_fails_the_claim_the_mark_and_the_end(
    path, rival, impatient, caplog
):
    journal = SqliteJournal(path)
    failing, succeeding = (
        Worker(journal.operation("a")),
        Worker(journal.operation("b"), marked=True),
    )
    error = OSError()
    rival.execute("BEGIN IMMEDIATE")
    for step in (
        lambda: Worker(journal.operation("c")),
        failing.attempt.begin_effect,
        succeeding.end,
    ):
        with pytest.raises(JournalError, match="locked"):
            step()
    failing.end(error)  # raises nothing of its own, so the caller gets the block's error
    rival.rollback()
    assert "stays running" in caplog.text
    assert journal.retry_if()(error) is False
    assert [(op.name, op.state) for op in journal.operations()] == [("a", RUNNING), ("b", RUNNING)]
    assert [recover(op) for op in journal.operations()] == [READY, QUARANTINED]


def test_a_read_only_file_starts_no_effect():
    code = """
import os, pathlib, sys
from recovery_evidence.recording import SqliteJournal
if os.geteuid() == 0:
    pathlib.Path("/").as_uri()  # imports lazily, from a library that the next user may not read
    os.setuid(65534)  # root may write to anything
with SqliteJournal(sys.argv[1]).operation("new").attempt():
    print("effect")"""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = shutil.copyfile(STORED / "journal-v1.db", Path(folder, "journal.db"))
        path.chmod(0o444)
        result = python("-c", code, path)
        assert result.stdout == ""
        assert "JournalError" in result.stderr
        assert "readonly" in result.stderr
        assert digest(path) == digest(STORED / "journal-v1.db")


def test_a_disk_that_takes_no_more_starts_no_effect(golden):
    code = """
import os, resource, sys
from recovery_evidence.recording import JournalError, SqliteJournal, manual
with SqliteJournal(sys.argv[1]).operation("new").attempt(manual) as attempt:
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1] + "-wal"), -1))
    attempt.begin_effect()
    print("effect")"""
    result = python("-c", code, golden)
    assert result.stdout == ""
    assert "JournalError: journal" in result.stderr.splitlines()[-1]
    journal = SqliteJournal(golden)
    assert (events(journal.operation("new")), recover(journal.operation("new"))) == (
        [["started"]],
        READY,
    )
    with pytest.raises(AlreadyCompletedError):
        succeed(journal.operation("receipt"))


def test_marks_receipts_and_a_persons_findings_are_synced(path):
    journal = SqliteJournal(path)

    def synced(step):
        Worker(journal.operation(os.urandom(8).hex()))  # a claim turns syncing off
        assert level() == 1
        step()
        return level() == 2

    def level():
        return journal._recorder._store._file.use(
            lambda db: db.execute("PRAGMA synchronous").fetchone()[0]
        )

    first, second = journal.operation("first"), journal.operation("second")
    fail(second, marked=False)
    plain, later = Worker(first), Worker(second)
    assert synced(plain.attempt.begin_effect)
    assert synced(later.attempt.begin_effect)
    assert synced(lambda: later.attempt.set_receipt("r"))
    assert synced(lambda: recover(first))
    assert synced(lambda: resolve(first, committed=False))
    assert synced(plain.end)  # a late success
    for step in (first.withdraw, journal.release, journal.restored):
        assert synced(step)


def test_a_closed_journal_opens_again_but_never_recreates_its_file(path):
    journal = SqliteJournal(path)
    with journal.operation("a").attempt(manual) as attempt:
        journal.close()
        attempt.begin_effect()
    assert journal.operation("a").state is COMPLETED
    journal.close()
    path.unlink()
    with pytest.raises(JournalError, match="No such file"):
        succeed(journal.operation("a"))


def test_the_predicate_says_no_when_it_cannot_read_and_keeps_a_hooks_error(path, rival, impatient):
    journal = SqliteJournal(path)
    error = fail(journal.operation("a"), marked=False)
    rival.execute("BEGIN IMMEDIATE")
    with pytest.raises(ZeroDivisionError):
        journal.retry_if(lambda _: 1 / 0)(error)
    rival.execute("UPDATE operations SET state = '?'")
    rival.commit()
    assert journal.retry_if()(error) is False


@pytest.mark.parametrize(
    "change",
    [
        "lease = -1.0",
        "changed_at = 1e300",
        "attempt = NULL",
        "details = '[]'",
        """details = '{"held_by": "expiry"}'""",
        """details = '{"promised_facts": {"context_closed": true}}'""",
    ],
)
def test_a_damaged_row_of_format_2_is_refused(path, change):
    operation = SqliteJournal(path).operation("a")
    Worker(operation, lease=60).attempt.set_receipt("r")
    sql(path, f"UPDATE operations SET {change}")
    with pytest.raises(JournalError, match="'a' is corrupt"):
        operation.reconcile()


def test_a_file_that_was_replaced_while_the_journal_was_closed_is_refused(path):
    journal, other = SqliteJournal(path), path.with_name("other.db")
    journal.close()
    os.replace(shutil.copyfile(STORED / "journal-v1.db", other), path)
    with pytest.raises(JournalError, match="was replaced since"):
        succeed(journal.operation("a"))


def test_another_thread_that_holds_the_connection_is_waited_for_within_the_bound(path, impatient):
    journal = SqliteJournal(path)
    with ThreadPoolExecutor(1) as pool:
        error = journal._recorder._store._file.use(
            lambda _: pool.submit(succeed, journal.operation("a")).exception()
        )
    assert "locked for more than 0.1 seconds" in str(error)


@pytest.mark.parametrize("mode", [None, 0o660])
def test_a_new_file_and_its_logs_are_private_and_an_existing_one_keeps_its_mode(path, mode):
    if mode:
        path.touch()
        path.chmod(mode)
    umask = os.umask(0o022)
    try:
        with SqliteJournal(path) as journal:
            journal.operation("a").withdraw()
            modes = {each.name: each.stat().st_mode & 0o777 for each in path.parent.iterdir()}
    finally:
        os.umask(umask)
    assert modes == {path.name + end: mode or 0o600 for end in ("", "-wal", "-shm")}
