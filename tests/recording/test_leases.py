"""Leases: the clock chooses when to fence, and the journal's mark says what that means."""

import math
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import attrs
import pytest

from recovery_evidence import InterruptionKind, intent_digest
from recovery_evidence.recording import (
    AttemptInProgressError,
    AttemptSealedError,
    IntentMismatchError,
    JournalError,
    QuarantinedError,
    manual,
)
from tests.support import BEFORE, CLEAN, LEAKY, MAYBE, NO_FACTS
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    SHORT,
    Worker,
    events,
    expired,
    fail,
    leaking,
    outwait,
    resolve,
    succeed,
)

MONTH = 30 * 24 * 3600


@pytest.mark.parametrize("lease", [0, -1, math.nan, math.inf, MONTH + 1, 10**400, timedelta(0)])
def test_a_lease_out_of_range_is_refused(operation, lease):
    with pytest.raises(ValueError, match="^lease: expected more than 0 and at most 2592000"):
        operation.attempt(lease=lease)


@pytest.mark.parametrize("lease", [True, "60"])
def test_a_lease_is_seconds_or_a_timedelta(operation, lease):
    with pytest.raises(TypeError, match="^lease: expected"):
        operation.attempt(lease=lease)


@pytest.mark.parametrize("lease", [MONTH, timedelta(days=30)])
def test_until_its_end_a_lease_changes_nothing_and_says_how_long_is_left(operation, lease):
    Worker(operation, lease=lease)
    snapshot = operation.snapshot()
    with pytest.raises(AttemptInProgressError) as caught:
        Worker(operation, lease=SHORT)
    assert MONTH - 600 < caught.value.retry_after <= MONTH
    assert (operation.reconcile(), operation.snapshot()) == (RUNNING, snapshot)
    assert abs(snapshot.lease_ends_at - snapshot.changed_at - timedelta(days=30)).seconds == 0


def test_a_lease_belongs_to_one_attempt_and_without_one_nothing_expires(operation):
    expired(operation)
    Worker(operation)
    assert (operation.reconcile(), operation.snapshot().lease_ends_at) == (RUNNING, None)


def test_the_next_entry_fences_an_unmarked_owner_and_runs(operation, caplog):
    owner = Worker(operation, lease=SHORT)
    outwait(operation)
    assert operation.state is RUNNING  # a read fences nobody
    with operation.attempt() as attempt, pytest.raises(AttemptSealedError, match="was fenced"):
        owner.attempt.begin_effect()
    first = operation.history[0]
    assert (attempt.id.number, events(operation)[0], caplog.text) == (2, ["started", "expired"], "")
    assert (first.evidence.kind, first.evidence.effect) == (InterruptionKind.TIMEOUT, BEFORE)


def test_an_owner_that_nobody_has_fenced_goes_on_past_its_lease(operation):
    with operation.attempt(manual, lease=SHORT) as attempt:
        outwait(operation)
        attempt.begin_effect()
    assert events(operation) == [["started", "marked", "completed"]]


def test_an_entry_with_another_intent_fences_nobody(journal):
    operation = journal.operation("charge-17", intent=intent_digest(b"first"))
    Worker(operation, lease=SHORT)
    outwait(operation)
    with pytest.raises(IntentMismatchError):
        Worker(journal.operation(operation.name, intent=intent_digest(b"other")))
    assert operation.state is RUNNING


@pytest.mark.parametrize("how", ["own", "refuted", "inner"])
def test_any_stored_mark_quarantines_at_expiry_with_every_cleanup_fact_false(
    journal, operation, caplog, how
):
    owner = Worker(operation, lease=SHORT, marked=how == "own")
    if how == "refuted":
        owner.attempt.begin_effect().refute()
    if how == "inner":
        owner.context.run(succeed, journal.operation("inner"))
    outwait(operation)
    with pytest.raises(QuarantinedError) as caught:
        Worker(operation)
    assert (caught.value.evidence.effect, caught.value.evidence.cleanup) == (MAYBE, NO_FACTS)
    assert "is quarantined at attempt 1 (expired)" in caplog.text
    assert resolve(operation, committed=False) is QUARANTINED


@pytest.mark.parametrize("receipt_comes", ["before", "after", None])
def test_an_expired_owners_success_completes_with_its_receipt(operation, receipt_comes):
    owner = Worker(operation, lease=SHORT, marked=True)
    if receipt_comes == "before":
        owner.attempt.set_receipt("r")
    outwait(operation)
    with pytest.raises(QuarantinedError):
        Worker(operation)
    if receipt_comes == "after":
        owner.attempt.set_receipt("r")
    owner.end()
    assert (operation.state, operation.receipt) == (COMPLETED, receipt_comes and "r")


def test_an_expired_owners_failure_is_its_own_end_and_supplies_the_facts(journal, operation):
    expired(operation, marked=True).end(OSError())
    evidence = operation.evidence
    assert (evidence.effect, evidence.cleanup, evidence.causes[0].name) == (MAYBE, CLEAN, "OSError")
    assert (operation.state, events(operation)[0][-1]) == (QUARANTINED, "interrupted")


@pytest.mark.parametrize("error", [OSError(), None])
def test_an_expired_owner_that_refuted_its_mark_frees_the_operation(operation, error):
    owner = Worker(operation, lease=SHORT)
    mark = owner.attempt.begin_effect()
    outwait(operation)
    assert operation.reconcile() is QUARANTINED
    mark.refute()
    owner.end(error)
    assert (operation.state, operation.snapshot().marked) == (READY, True)


def test_an_expired_owner_can_still_finish_after_an_earlier_owners_harmless_end(operation):
    earlier, owner = expired(operation), expired(operation, marked=True)
    earlier.end(OSError())
    owner.end()
    assert operation.state is COMPLETED


def test_an_expired_owner_cannot_finish_after_another_owner_reported_a_leak(operation):
    earlier, owner = expired(operation), Worker(operation, lease=SHORT)
    mark = owner.attempt.begin_effect()
    outwait(operation)
    operation.reconcile()
    earlier.attempt.report(cleanup=LEAKY)
    mark.refute()
    owner.end(OSError())
    assert (operation.state, events(operation)[1][-1]) == (QUARANTINED, "late_end")


@pytest.mark.parametrize("by", ["report", "inner report", "inner watcher"])
def test_a_lowered_fact_is_stored_at_once_and_expiry_keeps_it(journal, operation, by):
    owner, inner, facts = Worker(operation, lease=SHORT), journal.operation("inner"), LEAKY
    if by == "report":
        owner.attempt.report(cleanup=LEAKY)
    elif by == "inner report":
        owner.context.run(inner.attempt(manual).__enter__).report(cleanup=LEAKY)
    else:
        owner.context.run(fail, inner, leaking(KeyError()), marked=False)
        facts = attrs.evolve(LEAKY, context_closed=False)
    for again in (LEAKY, CLEAN):
        owner.attempt.report(cleanup=again)
    assert events(operation) == [["started", "cleanup_failed"]]
    outwait(operation)
    assert operation.reconcile() is QUARANTINED
    assert (operation.evidence.effect, operation.evidence.cleanup) == (BEFORE, facts)


def test_a_fact_lowered_after_expiry_fences_the_successor(operation):
    earlier, successor = expired(operation), Worker(operation)
    earlier.attempt.report(cleanup=LEAKY)
    with pytest.raises(AttemptSealedError):
        successor.attempt.begin_effect()
    assert operation.state is QUARANTINED


def test_an_expired_outer_attempt_seals_the_work_inside_it(journal, operation):
    owner = expired(operation)
    with suppress(AttemptSealedError):
        owner.context.run(fail, journal.operation("inner"), marked=True)
    assert events(journal.operation("inner")) == [["started", "interrupted"]]


@pytest.mark.parametrize("then", ["report", "mark"])
def test_a_fact_that_could_not_be_stored_raises_and_is_stored_next_time(journal, operation, then):
    owner = Worker(operation, lease=SHORT, voidable=True)
    with mock.patch.object(journal._recorder._store, "swap", side_effect=JournalError("down")):
        with pytest.raises(JournalError):
            owner.attempt.report(cleanup=LEAKY)
    owner.attempt.report(cleanup=LEAKY) if then == "report" else owner.attempt.begin_effect()
    outwait(operation)
    assert operation.reconcile(lambda _: None, void=lambda _: True) is QUARANTINED
    assert operation.evidence.cleanup == LEAKY


def test_a_fact_that_a_watchers_exit_could_not_store_goes_with_the_end(journal, operation):
    store = journal._recorder._store
    swap = store.swap

    def fail_for_facts(name, before, record, event, synced):
        if event.name == "cleanup_failed":
            raise JournalError("down")
        return swap(name, before, record, event, synced)

    with mock.patch.object(store, "swap", fail_for_facts), pytest.raises(ConnectionError):
        with operation.attempt(manual, leaking(OSError()), lease=60):
            raise ConnectionError
    assert (operation.state, events(operation)) == (QUARANTINED, [["started", "interrupted"]])
    assert not operation.evidence.recovery_complete


def test_under_a_lease_the_latest_attempts_last_receipt_is_the_one_that_is_kept(operation):
    earlier, owner = expired(operation), expired(operation, marked=True)
    for each, text in ((earlier, "declined"), (owner, "pending"), (owner, "paid"), (earlier, "no")):
        each.attempt.set_receipt(text)
    assert (operation.reconcile(), operation.receipt) == (COMPLETED, "paid")


@pytest.mark.parametrize("error", [OSError(), None])
def test_a_harmless_late_end_does_not_bring_a_forgotten_name_back(journal, operation, error):
    owner = expired(operation)
    succeed(operation)
    assert journal.prune(timedelta(0), forget=True) == 1
    owner.end(error)
    assert (operation.state, list(journal.operations())) == (READY, [])
