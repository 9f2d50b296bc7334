"""recover, resolve, withdraw and late results, on both journals."""

import sys
import threading
import time
from contextlib import suppress

import attrs
import pytest

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import (
    AttemptRefusedError,
    AttemptSealedError,
    JournalError,
    MemoryJournal,
    SqliteJournal,
    StateConflictError,
    manual,
)
from recovery_evidence.recording._core import machine
from tests.support import BEFORE, CLEAN, LEAKY, MAYBE, NO_FACTS
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    WITHDRAWN,
    Worker,
    events,
    fail,
    leaking,
    recover,
    resolve,
    succeed,
)

EXIT, UNKNOWN = InterruptionKind.PROCESS_EXIT, InterruptionKind.UNKNOWN


@pytest.mark.parametrize(
    ("marked", "kind", "cleanup", "state", "recorded"),
    [
        (False, EXIT, CLEAN, READY, CLEAN),
        (True, EXIT, CLEAN, QUARANTINED, CLEAN),
        (False, EXIT, LEAKY, QUARANTINED, LEAKY),
        (False, UNKNOWN, CLEAN, QUARANTINED, attrs.evolve(CLEAN, evidence_finalized=False)),
    ],
)
def test_recover_fences_the_owner_and_takes_the_effect_from_its_mark(
    operation, marked, kind, cleanup, state, recorded
):
    worker = Worker(operation, marked=marked)
    assert recover(operation, kind=kind, cleanup=cleanup) is operation.state is state
    evidence = operation.evidence
    assert (evidence.kind, evidence.cleanup, evidence.causes) == (kind, recorded, ())
    assert evidence.effect is (MAYBE if marked else BEFORE)
    note = operation.history[0].notes[-1]
    assert (note.event, note.text, note.evidence) == ("recovered", "it was killed", evidence)
    with pytest.raises(AttemptSealedError, match="^attempt 1 of 'charge-17' was fenced$"):
        worker.attempt.begin_effect()


def test_resolving_as_not_committed_still_goes_through_the_rule(operation):
    fail(operation, leaking(KeyError()), marked=True)
    first = operation.evidence
    assert resolve(operation, committed=False) is QUARANTINED
    assert operation.evidence == attrs.evolve(first, effect=BEFORE)
    assert resolve(operation, committed=False, cleanup=CLEAN) is READY
    assert events(operation)[0][-2:] == ["resolved_not_committed"] * 2


@pytest.mark.parametrize(("given", "kept"), [(None, "own"), ("found", "found")])
def test_resolving_as_committed_completes_with_the_given_receipt(operation, given, kept):
    worker = Worker(operation)
    worker.attempt.set_receipt("own")
    with suppress(TypeError):
        worker.attempt.set_receipt(None)
    worker.end(OSError())
    note = operation.history[0].notes[1]
    assert (note.event, note.text) == ("receipt", "own")
    assert resolve(operation, committed=True, receipt=given) is COMPLETED
    assert (operation.receipt, operation.evidence.effect) == (kept, MAYBE)
    note = operation.history[0].notes[-1]
    assert (note.event, note.text, note.evidence) == (
        "resolved_committed",
        "checked",
        operation.evidence,
    )


def test_a_stale_resolve_or_recover_cannot_release_a_later_attempt(operation):
    with pytest.raises(StateConflictError, match="^operation 'charge-17' has no recorded attempt$"):
        recover(operation)
    fail(operation, marked=True)
    resolve(operation, committed=False)
    worker = Worker(operation, marked=True)
    message = "^operation 'charge-17' is running at attempt 2, not running at attempt 1$"
    with pytest.raises(StateConflictError, match=message):
        recover(operation, attempt=1)
    with pytest.raises(StateConflictError):
        resolve(operation, committed=False, attempt=2)
    assert operation.state is RUNNING
    worker.end(OSError())
    with pytest.raises(StateConflictError, match="'charge-17' is quarantined at attempt 2"):
        resolve(operation, committed=False, attempt=1)
    with pytest.raises(StateConflictError):
        recover(operation, attempt=2)
    assert operation.state is QUARANTINED


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"committed": "no"}, TypeError),
        ({"attempt": True}, TypeError),
        ({"note": "n" * 1025}, ValueError),
        ({"cleanup": True}, TypeError),
        ({"receipt": "r"}, ValueError),
        ({"receipt": "r" * 262_145, "committed": True}, ValueError),
    ],
)
def test_resolve_and_recover_with_bad_arguments_change_nothing(operation, changes, error):
    fail(operation, marked=True)
    finding = {"attempt": 1, "committed": False, "note": "n" * 1024}
    with pytest.raises(error, match=f"^{next(iter(changes))}: expected"):
        operation.resolve(**finding | changes)
    assert operation.resolve(**finding) is READY


def released_zombie(operation):
    """An owner that marked, was given up for dead, and was found not to have committed."""
    zombie = Worker(operation, marked=True)
    recover(operation)
    assert resolve(operation, committed=False) is READY
    return zombie


LATE_PROOFS = {
    "late_success": lambda zombie: zombie.end(),
    "late_receipt": lambda zombie: zombie.attempt.set_receipt("late"),
}


@pytest.mark.parametrize("event", LATE_PROOFS)
def test_a_late_success_quarantines_and_forbids_not_committed(operation, event, caplog):
    zombie = released_zombie(operation)
    caplog.clear()
    LATE_PROOFS[event](zombie)
    assert (operation.state, events(operation)[0][-1]) == (QUARANTINED, event)
    assert operation.receipt == ("late" if event == "late_receipt" else None)
    assert [event in message for message in caplog.messages] == [True]
    with pytest.raises(StateConflictError, match="it committed"):
        resolve(operation, committed=False, cleanup=CLEAN)
    assert resolve(operation, committed=True) is COMPLETED


@pytest.mark.parametrize("event", LATE_PROOFS)
def test_a_late_success_fences_the_attempt_that_replaced_it(operation, event):
    zombie = released_zombie(operation)
    successor = Worker(operation)
    LATE_PROOFS[event](zombie)
    with pytest.raises(AttemptSealedError):
        successor.attempt.begin_effect()
    successor.end(OSError())
    assert (operation.state, operation.evidence.attempt.number) == (QUARANTINED, 2)
    assert [attempt[-1] for attempt in events(operation)] == [event, "late_end"]


@pytest.mark.parametrize("event", LATE_PROOFS)
def test_a_late_result_is_logged_and_never_overwrites_a_completion(operation, event, caplog):
    zombie = released_zombie(operation)
    succeed(operation)
    caplog.clear()
    LATE_PROOFS[event](zombie)
    assert (operation.state, operation.receipt) == (COMPLETED, "r-1")
    assert events(operation)[0][-1] == event
    assert [event in message for message in caplog.messages] == [True]


def test_a_late_failure_after_a_mark_holds_the_operation_again(operation):
    released_zombie(operation).end(OSError())
    assert (operation.state, operation.evidence.causes[0].name) == (QUARANTINED, "OSError")
    assert resolve(operation, committed=False) is READY


def test_a_late_failure_before_any_mark_changes_nothing(operation):
    zombie = Worker(operation)
    recover(operation)
    Worker(operation)
    zombie.end(OSError())
    assert (operation.state, events(operation)[0][-1]) == (RUNNING, "late_end")


def test_a_late_failure_that_fences_a_successor_claims_nothing_about_it(operation):
    zombie = released_zombie(operation)
    Worker(operation)
    zombie.end(OSError())
    assert (operation.evidence.effect, operation.evidence.cleanup) == (MAYBE, NO_FACTS)


def test_a_fenced_owner_stays_fenced_when_its_number_comes_again():
    journal = MemoryJournal(keep=1)
    operation = journal.operation("a")
    zombie = released_zombie(operation)
    succeed(journal.operation("pushes a out"))
    assert Worker(operation).attempt.id == zombie.attempt.id
    with pytest.raises(AttemptSealedError):
        zombie.attempt.begin_effect()


def test_a_late_success_brings_back_a_forgotten_name():
    journal = MemoryJournal(keep=1)
    zombie = released_zombie(journal.operation("a"))
    succeed(journal.operation("pushes a out"))
    zombie.end()
    assert resolve(journal.operation("a"), committed=True) is COMPLETED


def test_a_completed_operation_cannot_be_withdrawn(operation):
    succeed(operation)
    with pytest.raises(
        StateConflictError, match="^operation 'charge-17' is completed, and cannot be withdrawn$"
    ):
        operation.withdraw()


@pytest.mark.parametrize("error", [None, OSError()])
@pytest.mark.parametrize("moment", ["before the mark", "after the mark", "after the receipt"])
def test_a_withdrawal_lets_the_caller_settle_and_never_comes_back(
    journal, operation, moment, error
):
    def at(now):
        if now == moment:
            assert operation.withdraw() is WITHDRAWN
            Worker(journal.operation("other"), marked=True).end()

    outcome = None
    try:
        with operation.attempt(manual) as attempt:
            at("before the mark")
            attempt.begin_effect()
            at("after the mark")
            attempt.set_receipt("r")
            at("after the receipt")
            if error:
                raise error
    except Exception as caught:
        outcome = caught
    if moment == "before the mark":
        assert (type(outcome), operation.evidence.effect) == (AttemptSealedError, BEFORE)
    else:
        assert (outcome, operation.receipt) == (error, "r")
        assert (operation.evidence is None) is (error is None)
    assert (operation.state, journal.operation("other").state) == (WITHDRAWN, COMPLETED)
    assert "withdrawn" in events(operation)[0]
    assert operation.history[0].ended_at is not None
    assert not journal.retry_if()(outcome or OSError())


@pytest.mark.parametrize("marked", [False, True])
def test_a_withdrawal_between_the_read_and_the_write_of_the_end_wins(path, monkeypatch, marked):
    mine, theirs = (SqliteJournal(path).operation("a") for _ in range(2))
    real = machine.end

    def withdrawn_meanwhile(record, *arguments):
        if record.state is RUNNING:
            theirs.withdraw()
        return real(record, *arguments)

    monkeypatch.setattr(machine, "end", withdrawn_meanwhile)
    Worker(mine, marked=marked).end()
    assert mine.state is WITHDRAWN
    assert events(mine)[0][-2:] == ["withdrawn", "late_success" if marked else "late_end"]


def test_a_withdrawal_racing_an_attempt_either_wins_for_good_or_is_refused(journal):
    operations = [journal.operation(str(number)) for number in range(300)]
    barrier, withdrawn = threading.Barrier(2, timeout=20), set()

    def withdraw_each():
        for operation in operations:
            barrier.wait()
            with suppress(StateConflictError):
                operation.withdraw()
                withdrawn.add(operation.name)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    thread = threading.Thread(target=withdraw_each)
    thread.start()
    try:
        for operation in operations:
            barrier.wait()
            with suppress(AttemptRefusedError), operation.attempt():
                pass
    finally:
        thread.join()
        sys.setswitchinterval(interval)
    for operation in operations:
        assert operation.state is (WITHDRAWN if operation.name in withdrawn else COMPLETED)


def test_a_withdrawal_from_a_signal_handler_mid_write_is_refused_and_not_lost(monkeypatch, path):
    real, answers = time.time, []

    def handler_runs_here():
        monkeypatch.setattr(time, "time", real)
        try:
            answers.append(operation.withdraw())
        except JournalError as error:
            answers.append("signal handler" in str(error))
        return real()

    for operation in (MemoryJournal().operation("a"), SqliteJournal(path).operation("a")):
        monkeypatch.setattr(time, "time", handler_runs_here)  # a write reads the clock
        Worker(operation)
        assert (answers.pop(), operation.state) == (True, RUNNING)


def test_resolving_as_committed_after_a_failed_cleanup_leaves_no_safe_evidence(operation):
    fail(operation, leaking(KeyError()), marked=False)
    resolve(operation, committed=True, cleanup=CLEAN)
    assert (operation.evidence.effect, operation.evidence.cleanup) == (MAYBE, CLEAN)


def test_a_withdrawn_operations_evidence_is_no_safer_than_a_late_result(operation):
    zombie = released_zombie(operation)
    operation.withdraw()
    zombie.end()
    evidence = operation.evidence
    assert (operation.state, evidence.effect, evidence.kind) == (WITHDRAWN, MAYBE, EXIT)


def test_an_earlier_attempts_late_evidence_is_not_shown_as_a_withdrawn_ones(operation):
    zombie = Worker(operation)
    recover(operation)
    latest = Worker(operation)
    operation.withdraw()
    zombie.end(OSError())
    latest.end()  # it was not interrupted, and did nothing
    assert (operation.evidence, operation.history[1].evidence) == (None, None)
