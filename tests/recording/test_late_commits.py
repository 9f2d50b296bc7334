"""A provider accepts a request and commits it later, so `void` can cancel it in between.

The owner of that request has seen a success. Once a void may have happened, that proves nothing.
"""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest

from recovery_evidence.recording import (
    AttemptSealedError,
    Found,
    JournalError,
    QuarantinedError,
    StateConflictError,
    current_attempt,
    manual,
    require_attempt,
)
from recovery_evidence.recording._context import in_lookup
from tests.support import CLEAN, LEAKY
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    SHORT,
    Worker,
    events,
    expired,
    fail,
    outwait,
    resolve,
)
from tests.support.queueing_provider import QueueingProvider


def elsewhere(work):
    """Run it as another worker would, outside the attempt that the test is in."""
    return contextvars.Context().run(work)


@pytest.fixture
def provider():
    return QueueingProvider()


@pytest.fixture
def stalls():
    """What happens while each call, in turn, stalls between its request and its return."""
    return []


@pytest.fixture
def charge(journal, provider, stalls):
    @journal.once(lambda: "charge-17", manual, lease=SHORT, find=provider.find, void=provider.void)
    def charge() -> str:
        attempt = require_attempt()
        reference = attempt.reference
        attempt.begin_effect()
        provider.accept(reference)
        if stalls:
            outwait(journal.operation("charge-17"))
            elsewhere(stalls.pop(0))
        return reference

    return charge


def test_a_return_after_a_true_void_leaves_the_work_to_be_done_once(
    journal, operation, provider, charge, stalls
):
    stalls.append(lambda: operation.reconcile(provider.find, void=provider.void))
    with pytest.raises(AttemptSealedError) as caught:
        charge()
    assert (operation.state, journal.retry_if()(caught.value)) == (READY, True)
    assert [charge()] == provider.drain()


def test_a_return_between_the_void_and_its_answer_completes_nothing(
    operation, provider, charge, stalls
):
    is_voided, has_returned = threading.Event(), threading.Event()

    def slow_find(held):
        is_voided.set()
        assert has_returned.wait(20)
        return provider.find(held)

    with ThreadPoolExecutor() as pool:
        stalls.append(
            lambda: (
                pool.submit(operation.reconcile, slow_find, void=provider.void),
                is_voided.wait(20),
            )
        )
        try:
            with pytest.raises(AttemptSealedError):
                charge()
        finally:
            has_returned.set()
    assert operation.state is READY
    assert [charge()] == provider.drain()


def test_a_voided_owner_gives_its_caller_the_successors_result(operation, provider, charge, stalls):
    stalls.append(charge)
    assert [charge()] == provider.drain() == [operation.receipt]
    assert [attempt.id.number for attempt in operation.history] == [1, 2]


def test_a_voided_owners_return_does_not_fence_a_running_successor(operation, provider):
    first = expired(operation, marked=True, voidable=True)
    assert operation.reconcile(provider.find, void=provider.void) is READY
    second = Worker(operation)
    with pytest.raises(AttemptSealedError):
        first.end()
    second.attempt.begin_effect()
    second.end()
    assert operation.state is COMPLETED


@pytest.mark.parametrize("is_found_at_once", [True, False])
def test_an_owner_whose_request_committed_before_the_void_gets_the_found_result(
    operation, provider, charge, stalls, is_found_at_once
):
    def commit_and_ask():
        provider.drain()
        find = provider.find if is_found_at_once else lambda _: None
        operation.reconcile(find, void=lambda _: False)

    stalls.append(commit_and_ask)
    assert [charge()] == provider.drain()
    assert operation.state is COMPLETED


def test_an_expired_owner_still_completes_if_only_find_was_asked(
    operation, provider, charge, stalls
):
    stalls.append(lambda: operation.reconcile(provider.find))
    assert [charge()] == provider.drain()
    assert events(operation) == [["started", "marked", "expired", "completed"]]


def test_a_void_that_may_have_worked_lets_a_person_say_not_committed(operation, provider):
    def lose_the_answer(held):
        provider.void(held)
        raise TimeoutError

    owner = expired(operation, marked=True, voidable=True)
    with pytest.raises(TimeoutError):
        operation.reconcile(provider.find, void=lose_the_answer)
    with pytest.raises(AttemptSealedError):
        owner.end()
    assert operation.reconcile() is QUARANTINED
    assert resolve(operation, committed=False) is READY


def test_an_unvoided_request_holds_again_if_a_person_freed_it_too_early(operation, provider):
    owner = expired(operation, marked=True, voidable=True)
    operation.reconcile(provider.find, void=lambda _: False)
    assert resolve(operation, committed=False, cleanup=CLEAN) is READY
    with pytest.raises(AttemptSealedError):
        owner.end()
    assert operation.state is QUARANTINED


@pytest.mark.parametrize("voided", [True, False])
def test_a_receipt_after_a_void_holds_the_operation_but_completes_nothing(operation, voided):
    owner = expired(operation, marked=True, voidable=True)
    operation.reconcile(lambda _: None, void=lambda _: voided)
    owner.attempt.set_receipt("accepted")
    with pytest.raises(AttemptSealedError):
        owner.end()
    assert operation.reconcile(lambda _: None, void=lambda _: True) is QUARANTINED
    assert operation.receipt is None
    assert resolve(operation, committed=False, cleanup=CLEAN) is READY


def test_a_doubted_receipt_is_not_undone_by_an_end_without_a_mark(operation):
    owner = Worker(operation, lease=SHORT, voidable=True)
    mark = owner.attempt.begin_effect()
    outwait(operation)
    operation.reconcile(lambda _: None, void=lambda _: False)
    mark.refute()
    with mock.patch.object(owner.attempt._owner.findings, "marks", set()):  # as from a forked child
        owner.attempt.set_receipt("accepted")
    owner.end(OSError())
    assert operation.state is QUARANTINED


def test_an_earlier_attempts_receipt_binds_a_person_although_the_latest_may_be_void(operation):
    first = expired(operation, marked=True)
    resolve(operation, committed=False, cleanup=CLEAN)
    expired(operation, marked=True, voidable=True)
    operation.reconcile(lambda _: None, void=lambda _: False)
    first.attempt.set_receipt("ch_1")
    with pytest.raises(StateConflictError, match="it committed"):
        resolve(operation, committed=False, attempt=2, cleanup=CLEAN)


@pytest.mark.parametrize(
    ("lease", "voidable", "is_synced"), [(60, True, True), (60, False, False), (None, True, False)]
)
def test_a_completion_is_synced_if_its_loss_would_lead_to_a_void(
    journal, operation, lease, voidable, is_synced
):
    owner, store = (
        Worker(operation, marked=True, lease=lease, voidable=voidable),
        journal._recorder._store,
    )
    with mock.patch.object(store, "swap", wraps=store.swap) as swap:
        owner.end()
    assert [call.args[-1] for call in swap.call_args_list] == [is_synced]


def test_a_leak_after_the_void_was_announced_outlasts_the_void(operation):
    owner = expired(operation, marked=True, voidable=True)
    operation.reconcile(lambda _: None, void=lambda _: False)
    owner.attempt.report(cleanup=LEAKY)
    assert operation.reconcile(lambda _: None, void=lambda _: True) is QUARANTINED


def test_a_successors_own_receipt_still_binds_a_person_after_a_void(operation):
    expired(operation, marked=True, voidable=True)
    operation.reconcile(lambda _: None, void=lambda _: True)
    successor = Worker(operation)
    successor.attempt.set_receipt("ch_2")
    successor.end(OSError())
    with pytest.raises(StateConflictError, match="it committed"):
        resolve(operation, committed=False, attempt=2)
    assert (operation.reconcile(), operation.receipt) == (COMPLETED, "ch_2")


def test_void_is_not_asked_unless_its_announcement_was_stored(journal, operation, monkeypatch):
    def refuse(*_):
        raise JournalError("down")

    expired(operation, marked=True, voidable=True)
    monkeypatch.setattr(journal._recorder._store, "swap", refuse)
    with pytest.raises(JournalError):
        operation.reconcile(lambda _: None, void=lambda _: pytest.fail("it was asked"))


# A provider refuses to void what it has already committed.


class Conflict(Exception):
    pass


def conflict(*_):
    raise Conflict


def held(operation):
    Worker(operation, marked=True, voidable=True).end(OSError())


def test_find_completes_an_operation_whose_void_raises(operation):
    held(operation)
    assert operation.reconcile(lambda _: Found("ch_1"), void=conflict) is COMPLETED
    assert operation.receipt == "ch_1"


def test_once_returns_what_find_finds_after_void_raises(journal, operation):
    held(operation)
    gate = journal.once(lambda: "charge-17", find=lambda _: Found("ch_1"), void=conflict)
    assert gate(lambda: pytest.fail("it ran"))() == "ch_1"


def test_once_stays_held_if_void_raises_and_nothing_is_found(journal, operation):
    held(operation)
    gate = journal.once(lambda: "charge-17", find=lambda _: None, void=conflict)
    with pytest.raises(QuarantinedError) as caught:
        gate(lambda: pytest.fail("it ran"))()
    assert "Conflict" in caught.value.__notes__[0]


def test_a_cancellation_inside_void_is_not_followed_by_find(operation):
    class CancelledError(Exception):
        """Temporal's is an `Exception`."""

    def void(_):
        raise CancelledError

    held(operation)
    with pytest.raises(CancelledError):
        operation.reconcile(lambda _: Found("ch_1"), void=void)
    assert operation.state is QUARANTINED


# Where a watched client may send without a mark.


def test_a_lookup_covers_its_hook_alone(make_journal):
    seen, contexts = {}, {}

    def find(_):
        seen["hook"], contexts["hook"] = in_lookup(), contextvars.copy_context()
        assert current_attempt() is None
        with suppress(OSError), journal.operation("inner").attempt():
            seen["inner attempt"], leftover = in_lookup(), contextvars.copy_context()
            raise OSError
        seen["leftover of that attempt"] = leftover.run(in_lookup)
        seen["hook again"] = in_lookup()

    with make_journal(
        on_change=lambda *_: seen.setdefault("on_change", set()).add(in_lookup())
    ) as journal:
        fail(journal.operation("a"), marked=True)
        journal.operation("a").reconcile(find)
    assert seen == {
        "hook": True,
        "inner attempt": False,
        "leftover of that attempt": False,
        "hook again": True,
        "on_change": {False},
    }
    assert not contexts["hook"].run(in_lookup)
