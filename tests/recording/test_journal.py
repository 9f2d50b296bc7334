"""What every journal offers around its attempts: snapshots, `on_change`, counts and pruning."""

import logging
import os
import pickle
import platform
import re
import threading
import time
from datetime import UTC, datetime, timedelta

import attrs
import pytest

from recovery_evidence import InterruptionKind, intent_digest
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptSealedError,
    IntentMismatchError,
    Journal,
    MemoryJournal,
    QuarantinedError,
    SqliteJournal,
    StateConflictError,
    current_attempt,
    manual,
    require_attempt,
)
from tests.support import CLEAN
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    WITHDRAWN,
    Worker,
    events,
    fail,
    recover,
    resolve,
    succeed,
)


def test_a_journal_names_itself_and_works_after_it_was_closed(journal, operation):
    with journal as same:
        succeed(operation)
    assert (same, operation.state) == (journal, COMPLETED)
    assert isinstance(journal, Journal)
    assert repr(journal).startswith(f"<{type(journal).__name__} ")


def test_a_sqlite_journal_pickles_as_its_file_and_a_memory_journal_says_why_not(path):
    twin = pickle.loads(pickle.dumps(SqliteJournal(path, describe=str).operation("a")))
    fail(twin, marked=True)
    assert SqliteJournal(path).operation("a").evidence.causes[0].message == "secret"
    with pytest.raises(TypeError, match="MemoryJournal cannot be pickled"):
        pickle.dumps(MemoryJournal())


def test_require_attempt_gives_the_open_attempt_or_raises(operation):
    with operation.attempt() as attempt:
        assert require_attempt() is attempt
    with pytest.raises(AttemptSealedError) as caught:
        require_attempt()
    assert caught.value.operation is None


def test_a_snapshot_is_frozen_and_describes_the_latest_attempt(operation):
    unknown = attrs.asdict(operation.snapshot())
    assert {key for key, value in unknown.items() if value} == {"name", "state", "revision"}
    began, owner = datetime.now(UTC), Worker(operation)
    owner.attempt.set_receipt("s3cret")
    snapshot = operation.snapshot()
    owner.end(OSError())
    assert (snapshot.name, snapshot.state, snapshot.marked) == ("charge-17", RUNNING, True)
    assert (snapshot.attempt, snapshot.reference) == (owner.attempt.id, owner.attempt.reference)
    assert (snapshot.host, snapshot.pid) == (platform.node(), os.getpid())
    assert (snapshot.receipt, "s3cret" in repr(snapshot)) == ("s3cret", False)
    assert began <= snapshot.changed_at == operation.history[0].notes[1].at
    assert (snapshot.evidence, operation.snapshot().evidence) == (None, operation.evidence)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        snapshot.state = READY


def test_a_finding_made_before_late_news_is_refused_by_its_revision(operation):
    owner = Worker(operation)
    seen = operation.snapshot()
    owner.attempt.begin_effect()
    finding = {"attempt": 1, "kind": InterruptionKind.PROCESS_EXIT, "cleanup": CLEAN, "note": ""}
    with pytest.raises(StateConflictError, match="has changed since revision"):
        operation.recover(**finding, revision=seen.revision)
    operation.recover(**finding, revision=operation.snapshot().revision)
    seen = operation.snapshot()
    owner.end(OSError())
    with pytest.raises(StateConflictError, match="has changed since revision"):
        resolve(operation, committed=False, revision=seen.revision)
    with pytest.raises(TypeError, match="^revision: expected"):
        resolve(operation, committed=False, revision=4)
    assert resolve(operation, committed=False, revision=operation.snapshot().revision) is READY


def test_a_revision_does_not_repeat_once_its_name_was_forgotten(make_journal):
    revisions = []
    journal = make_journal(on_change=lambda _, snapshot: revisions.append(snapshot.revision))
    for _ in range(2):
        succeed(journal.operation("a"))
        assert journal.prune(timedelta(0), forget=True) == 1
    assert len(set(revisions)) == len(revisions) == 6


def test_on_change_hears_each_stored_step_outside_every_lock_and_attempt(make_journal):
    heard, attempts = [], []

    def on_change(event, snapshot):
        if event == "marked":  # another thread can mark, which takes every lock that we have
            thread = threading.Thread(target=attempts[0].begin_effect, daemon=True)
            thread.start()
            thread.join(60)
            assert not thread.is_alive()
        heard.append((event, snapshot == operation.snapshot(), current_attempt()))

    operation = make_journal(on_change=on_change).operation("a")
    with pytest.raises(KeyError), operation.attempt(manual) as attempt:
        attempts.append(attempt)
        attempt.begin_effect()
        raise KeyError
    operation.reconcile()
    resolve(operation, committed=True)
    with pytest.raises(AlreadyCompletedError):
        succeed(operation)
    assert heard == [(event, True, None) for event in events(operation)[0]]
    assert len(heard) == 4


def test_an_error_in_on_change_is_logged_and_changes_nothing(make_journal, caplog):
    operation = make_journal(on_change=lambda *_: 1 / 0).operation("a")
    succeed(operation)
    assert operation.state is COMPLETED
    assert [(each.levelno, each.args[2]) for each in caplog.records] == [
        (logging.ERROR, "ZeroDivisionError")
    ] * 3


async def awaited(event, snapshot):
    pass


@pytest.mark.parametrize("hook", ["log", awaited])
def test_on_change_must_be_a_plain_function(make_journal, hook):
    with pytest.raises(TypeError, match="^on_change: expected"):
        make_journal(on_change=hook)


def fill(journal):
    succeed(journal.operation("done", intent=intent_digest(b"order")))
    with journal.operation("plain").attempt():
        pass
    fail(journal.operation("held"), marked=True)
    fail(journal.operation("free"), marked=False)
    Worker(journal.operation("busy"))


def test_counts_has_every_state(journal):
    fill(journal)
    assert journal.counts() == {READY: 1, RUNNING: 1, COMPLETED: 2, QUARANTINED: 1, WITHDRAWN: 0}


def test_pruning_empties_old_completions_whose_names_stay_completed(journal):
    fill(journal)
    others = {name: journal.operation(name).history for name in ("held", "free", "busy")}
    assert journal.prune(timedelta(hours=1)) == journal.prune(timedelta.max) == 0
    time.sleep(0.002)
    assert [journal.prune(timedelta(0)) for _ in range(2)] == [2, 0]
    assert others == {name: journal.operation(name).history for name in others}
    done = journal.operation("done", intent=intent_digest(b"order"))
    assert (done.state, done.receipt, done.history) == (COMPLETED, None, ())
    with pytest.raises(AlreadyCompletedError):
        succeed(done)
    with pytest.raises(IntentMismatchError):
        succeed(journal.operation("done"))
    assert journal.prune(timedelta(0), forget=True) == 2
    assert [each.name for each in journal.operations()] == sorted(others)
    succeed(journal.operation("done"))


def test_late_news_of_a_pruned_operation_is_kept_and_frees_nothing(journal, operation):
    zombie = Worker(operation, marked=True)
    recover(operation)
    resolve(operation, committed=True)
    journal.prune(timedelta(0))
    zombie.end()
    assert (operation.state, events(operation)) == (COMPLETED, [["late_success"]])


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"older_than": 90}, TypeError),
        ({"older_than": timedelta(days=-1)}, ValueError),
        ({"older_than": timedelta(0), "forget": "no"}, TypeError),
    ],
)
def test_prune_with_a_bad_argument_drops_nothing(journal, operation, arguments, error):
    succeed(operation)
    with pytest.raises(error):
        journal.prune(**arguments)
    assert operation.receipt == "r-1"


@pytest.mark.parametrize("prefix", ["", "charge-", "charge-1", "c%", "é", "charge-10-and-more"])
@pytest.mark.parametrize("state", [None, QUARANTINED, COMPLETED])
def test_operations_lists_exactly_the_names_with_a_prefix(journal, state, prefix):
    done, held = (
        ["charge", "charge-1", "c%", "mail-1", "éa"],
        ["a", "charge-10", "charge-2", "charge."],
    )
    for name in done:
        succeed(journal.operation(name))
    for name in held:
        fail(journal.operation(name, intent=intent_digest(b"")), marked=True)
    names = {None: done + held, QUARANTINED: held, COMPLETED: done}[state]
    found = list(journal.operations(state, prefix=prefix))
    assert [each.name for each in found] == sorted(n for n in names if n.startswith(prefix))
    for each in found:  # a handle with another intent would be refused for that instead
        with pytest.raises((AlreadyCompletedError, QuarantinedError)):
            succeed(each)


def test_a_prefix_that_is_no_text_is_refused_at_once(journal):
    with pytest.raises(TypeError, match="prefix: expected str"):
        journal.operations(prefix=None)


def test_a_failing_on_change_logs_its_type_and_place_and_no_errors_text(make_journal, caplog):
    def on_change(event, snapshot):
        raise KeyError("hunter" + "2")

    fail(make_journal(on_change=on_change).operation("a"), marked=True, error=OSError("hunter2"))
    assert re.search(r"'a' \(interrupted\): KeyError at .*:\d+ in on_change", caplog.text)
    assert "hunter2" not in caplog.text
