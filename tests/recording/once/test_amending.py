"""A ready operation can take other content. No call ever speaks for another call's content."""

import contextvars

import pytest

from recovery_evidence import intent_digest
from recovery_evidence.recording import (
    AttemptSealedError,
    Found,
    IntentMismatchError,
    QuarantinedError,
    manual,
    require_attempt,
)
from recovery_evidence.recording._storage.recorder import Recorder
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
    outwait,
    resolve,
    succeed,
)

A, B = intent_digest(b"card A"), intent_digest(b"card B")


@pytest.fixture
def card(journal):
    return lambda intent, amendable=True: journal.operation(
        "charge", intent=intent, amendable=amendable
    )


def never(*_):
    pytest.fail("this must not be called")


def give_to_b(card, finish):
    """Another worker frees card A's quarantine, and tries card B."""

    def work():
        assert card(A).reconcile(lambda _: None, void=lambda _: True) is READY
        finish(card(B))

    contextvars.Context().run(work)


def hold(operation):
    Worker(operation, marked=True, voidable=True).end(OSError())


@pytest.mark.parametrize(("first", "second"), [(A, B), (None, B)])
def test_a_ready_operation_takes_a_new_intent_if_amendable(card, first, second):
    fail(card(first, amendable=False), marked=False)
    succeed(card(second))
    assert [attempt.id.intent for attempt in card(None).history] == [first, second]
    with pytest.raises(IntentMismatchError):
        succeed(card(first))


@pytest.mark.parametrize(
    "prepare",
    [Worker, succeed, hold, lambda first: (fail(first, marked=False), first.withdraw())],
    ids=["running", "completed", "quarantined", "withdrawn"],
)
def test_every_state_but_ready_refuses_a_new_intent_even_if_amendable(card, prepare):
    prepare(card(A))
    before = card(A).snapshot()
    with pytest.raises(IntentMismatchError, match="another intent$"):
        succeed(card(B))
    assert card(A).snapshot() == before


def test_an_amendable_call_ends_an_expired_lease_before_it_compares_intents(card):
    first = Worker(card(A), lease=SHORT)
    outwait(card(A))
    with pytest.raises(IntentMismatchError):
        succeed(card(B, amendable=False))
    assert card(A).state is RUNNING
    succeed(card(B))
    with pytest.raises(AttemptSealedError):
        first.attempt.begin_effect()


def test_an_expired_lease_with_a_mark_refuses_a_new_intent(card):
    Worker(card(A), lease=SHORT, marked=True)
    outwait(card(A))
    with pytest.raises(IntentMismatchError):
        succeed(card(B))
    assert card(A).state is QUARANTINED


def test_a_handle_with_an_intent_asks_no_hook_about_another_intent(card):
    fail(card(A), marked=False)
    expired(card(B), marked=True, voidable=True)
    before = card(B).snapshot()
    for handle in (card(A), card(A, amendable=False), card(None)):
        assert handle.reconcile(never, void=never) is QUARANTINED
    assert card(B).snapshot() == before
    assert card(None, amendable=False).reconcile(lambda _: Found("ch_b")) is COMPLETED


def test_a_slow_lookup_for_one_card_never_voids_the_next_cards_attempt(journal, card):
    asked_about = []

    def find(held):
        if len(asked_about) == 1:
            give_to_b(card, hold)

    def void(held):
        asked_about.append(held.attempt.intent)
        return True

    @journal.once(lambda: "charge", manual, intent=lambda: A, amendable=True, find=find, void=void)
    def charge_a():
        require_attempt().reference  # noqa: B018
        require_attempt().begin_effect()
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        charge_a()
    assert (asked_about, card(B).state) == ([A], QUARANTINED)


@pytest.mark.parametrize("finish", [hold, succeed])
def test_a_call_that_met_a_quarantine_is_refused_once_another_card_took_over(journal, card, finish):
    hold(card(A))
    gate = journal.once(
        lambda: "charge", intent=lambda: A, amendable=True, find=lambda _: give_to_b(card, finish)
    )
    with pytest.raises(IntentMismatchError):
        gate(never)()


def test_a_failed_call_does_not_take_the_result_of_the_next_card(journal, card):
    def find(_):
        give_to_b(card, lambda second: succeed(second, "ch_b"))

    @journal.once(lambda: "charge", manual, intent=lambda: A, amendable=True, find=find)
    def charge_a() -> str:
        require_attempt().reference  # noqa: B018
        require_attempt().begin_effect()
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        charge_a()


def test_a_voided_call_does_not_take_the_result_of_the_next_card(journal, card):
    @journal.once(lambda: "charge", manual, intent=lambda: A, amendable=True, lease=SHORT)
    def charge_a() -> str:
        require_attempt().reference  # noqa: B018
        require_attempt().begin_effect()
        outwait(card(A))
        give_to_b(card, lambda second: succeed(second, "ch_b"))
        return "ch_a"

    with pytest.raises(AttemptSealedError):
        charge_a()


def test_a_lost_result_is_not_looked_up_once_the_name_has_another_intent(
    journal, card, monkeypatch
):
    with card(A).attempt():
        pass
    with journal.operation("other", intent=B).attempt():
        pass
    # As if the name had been forgotten and used for card B, just after this call was refused.
    read, reads = Recorder.read, []
    monkeypatch.setattr(
        Recorder, "read", lambda self, name: reads.append(name) or read(self, "other")
    )

    @journal.once(lambda: "charge", intent=lambda: A, find=never)
    def charge_a() -> str:
        never()

    with pytest.raises(Exception, match="already completed"):
        charge_a()
    assert reads == ["charge"]


def test_a_late_receipt_for_an_earlier_card_holds_but_is_not_the_new_cards_receipt(card):
    first = expired(card(A))
    fail(card(B), marked=False)
    first.attempt.set_receipt("ch_a")
    assert (card(B).state, card(B).receipt) == (QUARANTINED, None)
    assert card(B).history[0].notes[-1].text == "ch_a"
    assert resolve(card(B), committed=True, attempt=2) is COMPLETED


def test_a_ready_operation_can_be_amended_to_no_intent(card):
    fail(card(A), marked=False)
    succeed(card(None))
    assert [attempt.id.intent for attempt in card(None).history] == [A, None]


@pytest.fixture
def charge(journal):
    """A function that has gained an intent, though its operation was stored without one."""

    def make(**hooks):
        @journal.once(lambda _: "charge", intent=lambda intent: intent, **hooks)
        def charge(intent) -> str:
            return "new"

        return charge

    return make


def test_a_result_that_was_stored_without_an_intent_is_replayed_to_a_call_with_one(card, charge):
    succeed(card(None), "old")
    before = card(None).snapshot()
    assert (charge()(A), card(None).snapshot()) == ("old", before)


def test_a_ready_operation_without_an_intent_keeps_the_first_that_it_runs_with(card, charge):
    fail(card(None), marked=False)
    call = charge()
    assert call(A) == "new"
    with pytest.raises(IntentMismatchError):
        call(B)


def test_a_lookup_with_an_intent_completes_an_attempt_that_had_none(card, charge):
    hold(card(None))
    assert charge(find=lambda *_: Found("found"), void=never)(A) == "found"


def test_hooks_with_an_intent_never_void_an_attempt_that_had_none(card, charge, caplog):
    """It may have charged another card, for which these hooks would find nothing."""
    expired(card(None), marked=True, voidable=True)
    with pytest.raises(QuarantinedError):
        charge(find=lambda *_: None, void=never)(B)
    assert "its attempt was stored without an intent" in caplog.text
    assert "void_announced" not in events(card(None))[0]
    assert card(None).reconcile(lambda _: None, void=lambda _: True) is READY


def test_amendable_must_be_a_bool(journal):
    with pytest.raises(TypeError, match="amendable: expected bool"):
        journal.operation("a", amendable="yes")
    with pytest.raises(TypeError, match="amendable: expected bool"):
        journal.once(lambda: "a", amendable=1)
