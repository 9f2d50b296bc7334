"""What both adapters read from a task's error. These tests need no engine."""

import asyncio
import contextvars
from contextlib import contextmanager

import anyio
import pytest

from recovery_evidence import intent_digest
from recovery_evidence.adapters._engines import Judge, Move, concerns_a_journal
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptRefusedError,
    AttemptSealedError,
    IntentMismatchError,
    JournalError,
    MemoryJournal,
    QuarantinedError,
    WithdrawnError,
    manual,
    require_attempt,
)
from recovery_evidence.recording._core import machine
from tests.support import MAYBE
from tests.support.journals import READY, SHORT, Worker, fail, outwait, resolve, succeed

FAIL, WAIT, LEAVE, RETRY = Move


class SdkError(Exception):
    pass


def wrap(error):
    wrapper = SdkError("connection error")
    wrapper.__cause__ = error
    return wrapper


WRAPPERS = {
    "bare": lambda error: error,
    "wrapped": wrap,
    "wrapped twice": lambda error: wrap(wrap(error)),
    "in a group": lambda error: ExceptionGroup("tasks", [KeyError(), wrap(error)]),
}


def caught(work, *arguments):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        work(*arguments)
    return raised.value


def enter(operation, inside=lambda attempt: None, **options):
    with operation.attempt(manual, **options) as attempt:
        inside(attempt)


def answer(journal, error, on=Exception):
    found = Judge(journal, on).ruling(error)
    assert found.move is LEAVE or concerns_a_journal(error)
    return found


def outcome(journal, error, on=Exception):
    found = answer(journal, error, on)
    return found.move, type(found.error)


@contextmanager
def outage(journal, monkeypatch):
    def unreachable(*_):
        raise JournalError("unreachable")

    with monkeypatch.context() as patch:
        for method in ("read", "swap", "events"):
            patch.setattr(type(journal._recorder._store), method, unreachable)
        yield


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("place", ["at the entry", "in an inner operation", "in another journal"])
@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (Worker, (WAIT, AttemptInProgressError)),
        (lambda operation: fail(operation, marked=True), (FAIL, QuarantinedError)),
        (lambda operation: operation.withdraw(), (FAIL, WithdrawnError)),
        (succeed, (FAIL, AlreadyCompletedError)),
    ],
    ids=["running", "quarantined", "withdrawn", "completed"],
)
def test_a_refusal_decides_the_action_wherever_it_was_raised_and_however_wrapped(
    prepare, expected, place, wrapper
):
    journal = MemoryJournal()
    operation = (MemoryJournal() if place == "in another journal" else journal).operation("inner")
    prepare(operation)
    error = wrapper(caught(enter, operation))
    if place == "in an inner operation":
        fail(journal.operation("outer"), marked=False, error=error)
    assert outcome(journal, error) == expected


def test_the_wait_is_what_is_left_of_the_longest_lease(journal):
    errors = []
    for seconds in (100, 900, None):
        Worker(operation := journal.operation(f"held-{seconds}"), lease=seconds)
        errors.append(caught(enter, operation))
    assert 800 < answer(journal, ExceptionGroup("tasks", errors)).lease_left_seconds <= 900
    assert answer(journal, errors[-1]).lease_left_seconds == 0


def test_a_task_with_another_intent_fails_for_good(journal):
    succeed(journal.operation("charge", intent=intent_digest(b"a")))
    error = caught(enter, journal.operation("charge", intent=intent_digest(b"b")))
    assert outcome(journal, error) == (FAIL, IntentMismatchError)


def test_an_unreleased_journal_is_waited_for(durable):
    durable.restored()
    error = caught(enter, durable.operation("new"))
    assert outcome(durable, error) == (WAIT, AttemptRefusedError)
    durable.release()
    assert outcome(durable, error) == (WAIT, AttemptRefusedError)


def test_a_name_that_has_used_all_its_attempts_is_final():
    journal = MemoryJournal()
    operation = journal.operation("charge")
    for _ in range(machine.MAX_ATTEMPTS):
        enter(operation)
    assert outcome(journal, caught(enter, operation)) == (FAIL, AttemptRefusedError)


@pytest.mark.parametrize("wrapper", list(WRAPPERS.values())[:3], ids=list(WRAPPERS)[:3])
def test_a_failure_before_the_mark_is_retried_if_on_agrees(journal, operation, wrapper):
    error = wrapper(fail(operation, marked=False))
    assert answer(journal, error) == (RETRY, error, None)
    assert answer(journal, error, lambda _: True).move is RETRY
    assert answer(journal, error, KeyError) == (FAIL, error, None)
    assert answer(journal, error, lambda _: False).move is FAIL


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_a_failure_after_the_mark_is_reported_as_its_quarantine(journal, operation, wrapper):
    action, error, evidence = answer(journal, wrapper(fail(operation, marked=True)))
    assert (action, type(error), error.operation) == (FAIL, QuarantinedError, operation.name)
    assert evidence == operation.evidence
    assert isinstance(error.__cause__, (OSError, SdkError))


def test_a_withdrawal_comes_with_its_evidence(journal, operation):
    fail(operation, marked=True)
    operation.withdraw()
    assert answer(journal, caught(enter, operation)).evidence.effect is MAYBE


def test_the_outer_quarantine_outweighs_an_inner_wait(journal, operation):
    Worker(inner := journal.operation("inner"))
    error = fail(operation, marked=True, error=caught(enter, inner))
    assert answer(journal, error).error.operation == operation.name
    assert outcome(journal, error) == (FAIL, QuarantinedError)


def test_an_inner_quarantine_is_final_though_the_outer_operation_was_freed(journal, operation):
    error = fail(operation, marked=True, error=fail(journal.operation("inner"), marked=True))
    assert resolve(operation, committed=False) is READY
    assert answer(journal, error).error.operation == "inner"
    assert outcome(journal, error) == (FAIL, QuarantinedError)


def test_the_steps_of_a_task_group_are_retried_if_each_may_be(journal):
    errors = [fail(journal.operation(name), marked=False) for name in "ab"]
    assert answer(journal, ExceptionGroup("tasks", errors)).move is RETRY
    assert answer(journal, ExceptionGroup("tasks", [*errors, KeyError()])).move is LEAVE


def test_on_is_asked_about_the_only_error_of_a_group_inside_the_attempt(journal, operation):
    error = fail(operation, marked=False, error=ExceptionGroup("tasks", [ConnectionError()]))
    assert [answer(journal, error, on).move for on in (OSError, KeyError)] == [RETRY, FAIL]


@pytest.mark.parametrize("wrapper", list(WRAPPERS.values())[:3], ids=list(WRAPPERS)[:3])
@pytest.mark.parametrize("library", ["asyncio", "anyio on asyncio", "anyio on trio"])
def test_on_is_asked_about_a_timeout_around_the_attempt(library, wrapper):
    async def wait():
        async with journal.operation("charge").attempt(manual):
            await anyio.sleep(60)

    async def main():
        if library == "asyncio":
            return await asyncio.wait_for(wait(), 0.01)
        with anyio.fail_after(0.01):
            await wait()

    journal = MemoryJournal()
    error = wrapper(caught(lambda: anyio.run(main, backend=library.split()[-1])))
    assert [answer(journal, error, on).move for on in (TimeoutError, KeyError)] == [RETRY, FAIL]


def test_an_error_that_stands_for_a_cancellation_is_left_alone(journal, operation):
    error = wrap(fail(operation, marked=False, error=asyncio.CancelledError()))
    assert answer(journal, error) == (LEAVE, error, None)


SUCCESSORS = {
    "none": (lambda operation: None, RETRY),
    "failed before its mark": (lambda operation: fail(operation, marked=False), RETRY),
    "running": (lambda operation: Worker(operation, lease=60), WAIT),
    "completed": (succeed, WAIT),
    "quarantined": (lambda operation: fail(operation, marked=True), WAIT),
    "withdrawn": (lambda operation: operation.withdraw(), FAIL),
}


@pytest.mark.parametrize(
    "then", ["marks", "marks through an SDK", "in a group", "returns", "fails"]
)
@pytest.mark.parametrize(("successor", "expected"), SUCCESSORS.values(), ids=SUCCESSORS)
def test_a_fenced_task_waits_retries_or_fails_as_its_successor_left_the_operation(
    successor, expected, then
):
    """Being fenced is no fault of the task's, so `on` is not asked."""
    journal = MemoryJournal()
    operation = journal.operation("charge")

    @journal.once(lambda: operation.name, manual, lease=SHORT)
    def work() -> None:
        outwait(operation)
        assert operation.reconcile() is READY
        contextvars.Context().run(successor, operation)
        if then == "marks":
            require_attempt().begin_effect()
        elif then == "marks through an SDK":
            raise wrap(caught(require_attempt().begin_effect))
        elif then == "in a group":
            raise ExceptionGroup("tasks", [caught(require_attempt().begin_effect)])
        elif then == "fails":
            raise SdkError

    assert answer(journal, caught(work), on=()).move is expected


@pytest.mark.parametrize(("is_void", "expected"), [(False, WAIT), (True, RETRY)])
def test_a_task_whose_success_is_overruled_by_a_void_runs_again(is_void, expected):
    journal = MemoryJournal()
    owner = Worker(operation := journal.operation("a"), lease=SHORT, marked=True, voidable=True)
    outwait(operation)
    operation.reconcile(lambda held: None, void=lambda held: is_void)
    error = caught(owner.end)
    assert type(error) is AttemptSealedError
    assert answer(journal, error, on=()).move is expected


def test_an_effect_outside_any_attempt_is_final(journal):
    assert outcome(journal, caught(require_attempt)) == (FAIL, AttemptSealedError)


@pytest.mark.parametrize("marked", [False, True])
def test_a_failure_whose_end_was_not_stored_waits(journal, operation, marked, monkeypatch):
    worker, error = Worker(operation, marked=marked, lease=60), OSError()
    with outage(journal, monkeypatch):
        worker.end(error)
        assert outcome(journal, error, on=()) == (WAIT, JournalError)
    assert outcome(journal, error, on=()) == (WAIT, AttemptInProgressError)
    assert 0 < answer(journal, error).lease_left_seconds <= 60


@pytest.mark.parametrize("link", ["__cause__", "__context__"])
def test_an_outage_that_an_sdk_wrapped_waits(journal, operation, link):
    setattr(error := SdkError(), link, JournalError("unreachable"))
    fail(operation, marked=False, error=error)
    assert outcome(journal, error, on=()) == (WAIT, JournalError)


def test_an_operation_that_moves_on_while_it_is_judged_is_not_given_up(monkeypatch):
    journal = MemoryJournal()
    error = fail(operation := journal.operation("charge"), marked=False)
    judge, retry_if = Judge(journal, Exception), journal.retry_if
    monkeypatch.setattr(journal, "retry_if", lambda on: Worker(operation) and retry_if(on))
    assert judge.ruling(error).move is WAIT


def test_an_error_unrelated_to_any_journal_is_left_alone_without_a_read(
    journal, operation, monkeypatch
):
    succeed(operation)
    after_a_handled_refusal, cycle = KeyError(), KeyError()
    after_a_handled_refusal.__context__ = caught(enter, operation)
    cycle.__cause__ = ExceptionGroup("tasks", [cycle])
    with outage(journal, monkeypatch):
        for error in (KeyError(), after_a_handled_refusal, cycle, wrap(cycle)):
            assert not concerns_a_journal(error)
            assert answer(journal, error) == (LEAVE, error, None)


@pytest.mark.parametrize("marked", [False, True])
def test_a_failure_in_another_journal_is_left_alone(journal, operation, marked):
    fail(operation, marked=True)  # the same name
    error = fail(MemoryJournal().operation(operation.name), marked=marked)
    assert answer(journal, error) == (LEAVE, error, None)


@pytest.mark.parametrize(
    ("arguments", "named"), [(("payments.db", Exception), "journal"), ((MemoryJournal(), 3), "on")]
)
def test_an_adapter_names_a_bad_argument_when_it_is_made(arguments, named):
    with pytest.raises(TypeError, match=f"^{named}: expected"):
        Judge(*arguments)
