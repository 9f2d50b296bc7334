"""A fleet upgrades one worker at a time, so a worker of 0.2.0 shares the journal with today's."""

import pickle
from ast import literal_eval

import pytest

from recovery_evidence import intent_digest
from recovery_evidence.recording import AttemptSealedError, Found
from tests.support import CLEAN
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    SHORT,
    Worker,
    expired,
    fail,
    outwait,
    resolve,
    succeed,
)
from tests.support.released import extract_source, released_worker

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return extract_source(tmp_path_factory.mktemp("released"))


@pytest.fixture
def old(source, make_durable, durable):
    """Evaluates an expression in the old worker, whose `operation` is the test's own."""
    location, options = str(*make_durable.args), make_durable.keywords
    with released_worker(source) as ask:
        ask(f"(journal := open_journal({location!r}, **{options!r}))")
        assert ask("(operation := journal.operation('charge-17')).state") == "READY"
        yield ask


@pytest.fixture
def operation(durable):
    return durable.operation("charge-17")


def nothing(_):
    return None


def stall_after_a_request(old, operation):
    old(f"(gate := operation.attempt(manual, lease={SHORT}))")
    old("(attempt := gate.__enter__()).reference, attempt.begin_effect()")
    outwait(operation)


def test_an_old_owner_cannot_complete_while_its_request_is_being_voided(old, operation):
    def void(_):
        assert old("gate.__exit__(None, None, None)") == "None"
        return True

    stall_after_a_request(old, operation)
    assert operation.reconcile(nothing, void=void) is QUARANTINED
    assert resolve(operation, committed=False, cleanup=CLEAN) is READY
    succeed(operation)


@pytest.mark.parametrize("voided", [True, False])
def test_an_old_owners_receipt_after_a_void_is_left_to_find(old, operation, voided):
    stall_after_a_request(old, operation)
    operation.reconcile(nothing, void=lambda _: voided)
    old("attempt.set_receipt('accepted'), gate.__exit__(None, None, None)")
    assert operation.reconcile(nothing, void=lambda _: True) is QUARANTINED
    assert operation.reconcile(lambda _: Found("ch_1")) is COMPLETED


def test_an_old_owners_failure_after_a_true_void_leaves_the_operation_ready(old, operation):
    stall_after_a_request(old, operation)
    assert operation.reconcile(nothing, void=lambda _: True) is READY
    assert old("gate.__exit__(OSError, OSError(), None), operation.state.name") == "(None, 'READY')"


def test_an_old_reconciler_leaves_an_announced_void_to_a_new_one(old, operation):
    expired(operation, marked=True, voidable=True)
    operation.reconcile(nothing, void=lambda _: False)
    assert old("operation.reconcile(lambda _: None, void=lambda _: 1 / 0)") == "QUARANTINED"
    assert old("operation.history[0].notes[-1].event") == "void_announced"
    assert operation.reconcile(nothing, void=lambda _: True) is READY


def test_a_new_owners_return_proves_nothing_after_an_old_workers_void(old, operation):
    owner = expired(operation, marked=True, voidable=True)
    assert old("operation.reconcile(lambda _: None, void=lambda _: True)") == "READY"
    with pytest.raises(AttemptSealedError):
        owner.end()
    assert operation.state is READY


def test_an_old_worker_keeps_the_doubt_about_an_owner_when_it_writes(old, operation):
    owner = expired(operation, marked=True, voidable=True)
    operation.reconcile(nothing, void=lambda _: False)
    assert old("operation.resolve(attempt=1, committed=False, note='')") == "QUARANTINED"
    with pytest.raises(AttemptSealedError):
        owner.end()
    assert operation.reconcile() is QUARANTINED


def test_an_old_worker_fails_closed_on_an_amended_operation_until_it_is_final(old, durable):
    first, second = intent_digest(b"card A"), intent_digest(b"card B")
    fail(durable.operation("charge-17", intent=first), marked=False)
    amended = durable.operation("charge-17", intent=second, amendable=True)
    Worker(amended, marked=True, voidable=True).end(OSError())
    assert old("operation.reconcile(lambda _: None, void=lambda _: True)") == "JournalError"
    assert amended.reconcile(nothing, void=lambda _: True) is READY
    entry = f"journal.operation('charge-17', intent={second!r}).attempt().__enter__()"
    assert (old(entry), old("journal.operation('other').state")) == ("JournalError", "READY")
    succeed(amended)
    assert old(entry) == "AlreadyCompletedError"


def test_an_old_worker_sees_an_amended_intent_and_a_corrected_receipt(old, durable):
    first, second = intent_digest(b"card A"), intent_digest(b"card B")
    fail(durable.operation("a", intent=first), marked=False)
    succeed(amended := durable.operation("a", intent=second, amendable=True))
    amended.correct_receipt("[7]", note="from the dashboard")
    call = "journal.once(lambda: 'a', intent=lambda: {!r})(lambda: 1 / 0)()".format
    assert (old(call(first)), old(call(second))) == ("IntentMismatchError", "[7]")


@pytest.mark.parametrize("make_durable", ["sqlite"], indirect=True)  # the others cannot be pickled
def test_a_journal_and_an_operation_that_an_old_worker_pickled_still_work(old):
    journal, operation = pickle.loads(literal_eval(old("pickle.dumps((journal, operation))")))
    with journal:
        succeed(operation)
        assert journal.operation("charge-17").state is COMPLETED
