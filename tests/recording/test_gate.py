"""The contract at an attempt's entry and end, on both journals."""

import gc
import json
import logging
import os
import pickle
import platform
import re
import tracemalloc
import weakref
from datetime import UTC, datetime

import pytest

from recovery_evidence import AttemptId, InterruptionKind, QuarantineReason, intent_digest
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptRefusedError,
    IntentMismatchError,
    MemoryJournal,
    QuarantinedError,
    StateConflictError,
    WithdrawnError,
    manual,
)
from tests.support import BEFORE, CLEAN, MAYBE
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    WITHDRAWN,
    Worker,
    events,
    fail,
    resolve,
    succeed,
)


def refusal(operation, expected, match):
    history = operation.history
    with pytest.raises(expected, match=match) as caught, operation.attempt(manual):
        pytest.fail("the block ran")
    assert operation.history == history
    error = caught.value
    assert isinstance(error, AttemptRefusedError)
    assert error.operation == operation.name
    # A queue's JSON result store keeps the class and the args.
    for twin in (pickle.loads(pickle.dumps(error)), expected(*json.loads(json.dumps(error.args)))):
        assert (type(twin), str(twin), vars(twin)) == (expected, str(error), vars(error))
    return twin


def test_a_new_name_is_ready_and_reading_it_stores_nothing(journal, operation):
    assert (operation.state, operation.receipt, operation.evidence) == (READY, None, None)
    assert (operation.history, list(journal.operations())) == ((), [])


def test_a_running_operation_refuses_another_attempt(operation):
    Worker(operation)
    assert operation.state is RUNNING
    owner = re.escape(f"pid {os.getpid()} on {platform.node()!r}")
    message = rf"^operation 'charge-17' has a running attempt, which {owner} started \d+ s ago$"
    assert refusal(operation, AttemptInProgressError, message).retry_after is None


def test_a_completed_operation_refuses_with_its_receipt(operation):
    succeed(operation)
    assert (operation.state, operation.receipt, operation.evidence) == (COMPLETED, "r-1", None)
    message = "^operation 'charge-17' is already completed$"
    assert refusal(operation, AlreadyCompletedError, message).receipt == "r-1"


def test_a_failure_after_the_mark_quarantines_and_refuses_with_its_evidence(operation):
    fail(operation, marked=True)
    error = refusal(operation, QuarantinedError, "'charge-17' is quarantined: effect_may_have")
    assert error.reasons == (QuarantineReason.EFFECT_MAY_HAVE_COMMITTED,)
    assert error.evidence == operation.evidence
    assert (error.evidence.effect, error.evidence.cleanup) == (MAYBE, CLEAN)


def test_a_withdrawn_operation_refuses_an_attempt(operation):
    assert operation.withdraw() is operation.withdraw() is WITHDRAWN
    refusal(operation, WithdrawnError, "^operation 'charge-17' was withdrawn$")


@pytest.mark.parametrize(("first", "second"), [(b"a", b"b"), (b"a", None)])
@pytest.mark.parametrize("finish", [succeed, lambda operation: fail(operation, marked=False)])
def test_another_intent_is_refused_and_gets_no_receipt(journal, first, second, finish):
    finish(journal.operation("a", intent=first and intent_digest(first)))
    other = journal.operation("a", intent=second and intent_digest(second))
    hint = (
        "" if finish is succeed else "; it is ready, so `amendable=True` would accept the new one"
    )
    refusal(other, IntentMismatchError, f"^operation 'a' is known with another intent{hint}$")


def test_a_failure_before_the_mark_leaves_the_operation_ready_with_its_evidence(journal):
    intent = intent_digest(b"order")
    operation = journal.operation("a", intent=intent)
    fail(operation, marked=False)
    with pytest.raises(TimeoutError), operation.attempt(manual, scope="s") as attempt:
        assert operation.evidence is None
        raise TimeoutError
    evidence = operation.evidence
    assert (operation.state, evidence.effect, evidence.cleanup) == (READY, BEFORE, CLEAN)
    assert (
        evidence.attempt
        == attempt.id
        == AttemptId(operation="a", number=2, scope="s", intent=intent)
    )
    assert (evidence.kind, evidence.causes[0].name) == (InterruptionKind.TIMEOUT, "TimeoutError")
    succeed(next(journal.operations()))  # a listed operation carries its intent
    assert operation.state is COMPLETED


def test_without_a_promise_the_attempt_is_marked_before_its_block(operation):
    with pytest.raises(OSError), operation.attempt():  # noqa: PT011
        assert events(operation) == [["started", "marked"]]
        raise OSError
    assert operation.state is QUARANTINED


def test_a_clean_block_completes_only_if_a_mark_stands(operation):
    with operation.attempt(manual):
        pass
    with operation.attempt(manual) as attempt:
        attempt.begin_effect().refute()
    assert (operation.state, operation.evidence) == (READY, None)
    with operation.attempt(manual) as attempt:
        attempt.begin_effect()
        attempt.begin_effect().refute()
    assert operation.state is COMPLETED
    assert events(operation) == [
        ["started", "ended_without_effect"],
        ["started", "marked", "ended_without_effect"],
        ["started", "marked", "completed"],
    ]


def test_a_replayed_completion_is_refused_and_changes_nothing(operation):
    worker = Worker(operation, marked=True)
    with pytest.raises(AttemptInProgressError):
        worker.gate.__enter__()
    worker.end()
    history = operation.history
    with pytest.raises(StateConflictError):
        worker.end()
    with pytest.raises(StateConflictError):
        resolve(operation, committed=True, receipt="other")
    with pytest.raises(AlreadyCompletedError):
        worker.gate.__enter__()
    assert (operation.history, operation.receipt) == (history, None)
    assert events(operation) == [["started", "marked", "completed"]]


def test_the_history_only_grows_and_says_who_when_and_why(operation):
    began = datetime.now(UTC)
    fail(operation, marked=True)
    (before,) = operation.history
    resolve(operation, committed=False)
    Worker(operation)
    first, second = operation.history
    assert first.notes[:-1] == before.notes
    assert (first.evidence.effect, first.notes[-1].evidence.effect) == (MAYBE, BEFORE)
    assert (first.host, first.pid, first.notes[-1].text) == (
        platform.node(),
        os.getpid(),
        "checked",
    )
    assert began <= first.started_at <= first.ended_at <= second.started_at <= datetime.now(UTC)
    assert (second.id.number, second.ended_at, second.evidence) == (2, None, None)


def test_messages_are_stored_only_through_describe(make_journal):
    for name, options, message in (("a", {}, None), ("b", {"describe": str}, "secret")):
        operation = make_journal(**options).operation(name)
        fail(operation, marked=True)
        assert operation.evidence.causes[0].message == message


def test_each_quarantine_logs_one_warning_without_exception_text(make_journal, caplog):
    operation = make_journal(describe=str).operation("a\nb")
    fail(operation, marked=False)
    fail(operation, marked=True)
    refusal(operation, QuarantinedError, "quarantined")
    text = r"operation 'a\nb' is quarantined at attempt 2 (interrupted): effect_may_have_committed"
    assert caplog.record_tuples == [("recovery_evidence", logging.WARNING, text)]


@pytest.mark.large
def test_operations_are_listed_by_name_and_state(journal):
    names = [f"done-{number:04}" for number in range(1001)]
    for name in reversed(names):
        succeed(journal.operation(name))
    fail(journal.operation("held"), marked=True)
    fail(journal.operation("free"), marked=False)
    Worker(journal.operation("busy"))
    journal.operation("gone").withdraw()
    expected = {COMPLETED: names, QUARANTINED: ["held"], READY: ["free"], RUNNING: ["busy"]}
    expected |= {WITHDRAWN: ["gone"], None: ["busy", *names, "free", "gone", "held"]}
    for state, wanted in expected.items():
        assert [operation.name for operation in journal.operations(state)] == wanted


def test_names_and_receipts_with_sql_or_control_characters_stay_text(journal):
    names = ["a", "a\0b", "a\0c", "A", "'; DROP TABLE operations; --", "007", "7", "é" * 256]
    for name in names:
        succeed(journal.operation(name), receipt=name)
    assert [(each.name, each.receipt) for each in journal.operations()] == [
        (name, name) for name in sorted(names)
    ]


@pytest.mark.parametrize(
    ("call", "error", "field"),
    [
        (lambda journal: journal.operation(""), ValueError, "name"),
        (lambda journal: journal.operation("x" * 257), ValueError, "name"),
        (lambda journal: journal.operation(17), TypeError, "name"),
        (lambda journal: journal.operation("a", intent="abc"), ValueError, "intent"),
        (lambda journal: journal.operation("a").attempt(scope="x" * 257), ValueError, "scope"),
        (lambda journal: journal.operation("a").attempt("manual"), TypeError, "watchers"),
        (lambda journal: journal.operations("ready"), TypeError, "state"),
        (lambda _: MemoryJournal(keep=0), ValueError, "keep"),
        (lambda _: MemoryJournal(describe=True), TypeError, "describe"),
    ],
)
def test_bad_arguments_of_a_journal_or_an_attempt_are_refused_at_once(journal, call, error, field):
    with pytest.raises(error, match=f"^{field}: expected"):
        call(journal)
    assert list(journal.operations()) == []


@pytest.mark.large
def test_an_operation_has_10000_attempts_and_no_more():
    operation = MemoryJournal().operation("charge-17")
    for _ in range(10_000):
        with operation.attempt(manual) as attempt:
            pass
    assert attempt.id.number == 10_000
    refusal(operation, AttemptRefusedError, "^operation 'charge-17' has used all 10000 attempts$")


def test_a_journal_holds_on_to_no_exception_or_frame(journal):
    class Failure(Exception):
        pass

    def work():
        local = Failure()
        error = fail(journal.operation("a"), marked=False, error=Failure(local))
        assert journal.retry_if()(error)
        return weakref.ref(error), weakref.ref(local)

    references = work()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_memory_journal_forgets_only_its_oldest_completed_or_ready_operations():
    journal = MemoryJournal(keep=2)
    fail(journal.operation("held"), marked=True)
    Worker(journal.operation("busy"))
    journal.operation("gone").withdraw()
    fail(journal.operation("1"), marked=False)
    succeed(journal.operation("2"))
    assert len(list(journal.operations())) == 5
    for name in "34":
        succeed(journal.operation(name))
    assert [each.name for each in journal.operations()] == ["3", "4", "busy", "gone", "held"]


@pytest.mark.large
def test_a_memory_journal_stays_flat_in_size_past_keep():
    journal = MemoryJournal(keep=500)

    def size_after(numbers):
        for number in numbers:
            succeed(journal.operation(str(number)))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        full = size_after(range(10_000, 12_000))
        assert size_after(range(12_000, 22_000)) < 1.1 * full
    finally:
        tracemalloc.stop()
