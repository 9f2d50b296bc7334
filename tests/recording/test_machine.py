"""Details of the pure machine that are hard to reach, or to see, through a journal."""

import pytest

from recovery_evidence import Cause, InterruptionKind, TerminalCategory
from recovery_evidence._bounds import MAX_ATTEMPTS
from recovery_evidence.recording import AttemptRefusedError, StateConflictError
from recovery_evidence.recording._core import machine
from recovery_evidence.recording._core.model import Claim, Ending, Event, Record, Stored
from recovery_evidence.recording._core.syncing import must_sync
from tests.support import BEFORE, CLEAN, LEAKY, MAYBE, NO_FACTS, make_evidence
from tests.support.journals import COMPLETED, QUARANTINED, READY, RUNNING, WITHDRAWN

UNKNOWN, ERROR = InterruptionKind.UNKNOWN, InterruptionKind.ERROR
CATEGORY = TerminalCategory.COMPLETED
CAUSES = (Cause(name="OSError"),)
FIRST = Claim(
    "op", 1, "scope", "sha256:" + "0" * 64, token=11, host="here", pid=7, lease_seconds=60
)
SECOND = FIRST._replace(number=2, token=22)
CLAIMED = Record(RUNNING, FIRST)
MARKED = CLAIMED._replace(marked=True, voidable=True)


def evidence(claim=FIRST, **changes):
    return make_evidence(attempt=claim.attempt_id(), **changes)


DOUBT = evidence(effect=MAYBE, causes=CAUSES)
FAILED = MARKED._replace(state=QUARANTINED, evidence=DOUBT, held_by="end")


def test_the_last_attempt_starts_and_the_next_is_refused():
    before = Record(READY, FIRST._replace(number=MAX_ATTEMPTS - 1))
    assert machine.start(before, FIRST, 0)[0].claim.number == MAX_ATTEMPTS
    with pytest.raises(AttemptRefusedError, match=f"all {MAX_ATTEMPTS} attempts") as refusal:
        machine.start(Record(READY, FIRST._replace(number=MAX_ATTEMPTS)), FIRST, 0)
    assert refusal.value.operation == "op"


@pytest.mark.parametrize("name", Event.__annotations__["name"].__args__)
def test_only_a_write_whose_loss_is_harmless_goes_unsynced(name):
    harmless = name in ("started", "ended_without_effect", "restored")
    assert must_sync(CLAIMED, Event(name)) is (not harmless)
    assert must_sync(MARKED, Event(name)) is (not harmless and name != "completed")


def test_the_recipe_of_a_reference_never_changes():
    # The start of what `printf 22:2:op | sha256sum` prints.
    assert SECOND.reference() == "1a4711faa1b980d92a9459ca6cc2abfc"


def test_a_revision_differs_between_two_histories_of_one_length():
    assert Stored(CLAIMED, 1, step_id=5).revision != Stored(CLAIMED, 1, step_id=6).revision


def test_an_attempts_age_counts_from_its_claim():
    assert Stored(CLAIMED, claimed_at=100.0, changed_at=101.0, read_at=103.0).age_seconds == 3


def test_a_lease_is_over_at_its_very_end():
    assert machine.expire(CLAIMED, 59.9) == (CLAIMED, None)
    assert machine.expire(CLAIMED, 60)[0].state is READY


def test_a_name_that_a_restore_may_have_lost_is_held_with_nothing_known():
    nothing = make_evidence(kind=UNKNOWN, effect=MAYBE, cleanup=NO_FACTS)
    assert Record(QUARANTINED, evidence=nothing) == machine.MAYBE_LOST


@pytest.mark.parametrize(
    ("record", "claim", "message"),
    [
        (CLAIMED, FIRST._replace(intent=None), "'op' is known with another intent"),
        (CLAIMED, FIRST, "'op' has a running attempt, which pid 7 on 'here' started 5 s ago"),
        (Record(WITHDRAWN), FIRST, "'op' was withdrawn"),
        (machine.MAYBE_LOST, FIRST, "'op' is unknown, and the restored journal"),
    ],
)
def test_a_refused_entry_names_the_operation_and_the_cause(record, claim, message):
    with pytest.raises(AttemptRefusedError, match=message) as refusal:
        machine.start(record, claim, 5)
    assert refusal.value.operation == "op"


def test_a_refused_mark_names_the_operation():
    with pytest.raises(AttemptRefusedError, match="attempt 1 of 'op' was fenced") as refusal:
        machine.mark(FAILED, FIRST, voidable=True)
    assert refusal.value.operation == "op"


@pytest.mark.parametrize("before", [CLAIMED, MARKED])
def test_a_mark_that_was_never_granted_cannot_be_voided(before):
    after = MARKED._replace(voidable=False)
    assert machine.count_mark(before, FIRST) == (after, Event("marked"))


@pytest.mark.parametrize("before", [CLAIMED, MARKED])
def test_a_receipt_is_a_mark_that_cannot_be_voided(before):
    after = Record(RUNNING, FIRST, True, True, "r", has_own_receipt=True, voidable=False)
    assert machine.set_receipt(before, FIRST, "r") == (after, Event("receipt", "r"))


def test_a_fenced_owners_lowered_fact_holds_the_operation_but_claims_no_effect():
    after, event = machine.lower_facts(Record(READY, SECOND), FIRST, LEAKY)
    news = evidence(SECOND, kind=UNKNOWN, effect=BEFORE, cleanup=LEAKY)
    assert after == Record(QUARANTINED, SECOND, evidence=news)
    assert event == Event("cleanup_failed", late=FIRST)


@pytest.mark.parametrize(
    "record",
    [
        MARKED._replace(has_own_receipt=True),
        MARKED._replace(has_own_receipt=True, state=WITHDRAWN),
        FAILED,
    ],
)
def test_a_receipt_completes_only_its_own_attempts_quarantine(record):
    assert machine.complete_by_receipt(record) == (record, None)


def test_each_way_out_without_a_person_leaves_its_reason_in_the_history():
    done = Record(COMPLETED, FIRST, True, True, "r", DOUBT)
    with_receipt = FAILED._replace(receipt="r", has_own_receipt=True)
    by_receipt = Event("resolved_committed", "the attempt stored its receipt", DOUBT)
    assert machine.complete_by_receipt(with_receipt) == (done, by_receipt)
    by_lookup = Event("resolved_committed", "a lookup found it", DOUBT)
    assert machine.take_answer(FAILED, True, "r", False) == (done, by_lookup)
    safe = evidence(causes=CAUSES)
    assert machine.take_answer(FAILED, False, None, True) == (
        Record(READY, FIRST, marked=True, evidence=safe),
        Event("resolved_not_committed", "its reference is void, and a lookup found nothing", safe),
    )


@pytest.mark.parametrize(
    ("before", "ending", "after", "event"),
    [
        (
            MARKED,
            Ending(False, True, result="r"),
            Record(COMPLETED, FIRST, True, True, "r"),
            Event("completed"),
        ),
        (
            CLAIMED._replace(voided_tokens=(5,)),
            Ending(False, False),
            Record(READY, FIRST, voided_tokens=(5,)),
            Event("ended_without_effect"),
        ),
        (
            MARKED,
            Ending(True, True, CLEAN, ERROR, CAUSES, voidable=True),
            FAILED,
            Event("interrupted", evidence=DOUBT),
        ),
        (
            Record(COMPLETED, SECOND),
            Ending(False, True, result="r"),
            Record(COMPLETED, SECOND),
            Event("late_success", "r", late=FIRST),
        ),
        (
            Record(COMPLETED, SECOND),
            Ending(True, True, CLEAN, ERROR, CAUSES),
            Record(COMPLETED, SECOND),
            Event("late_end", evidence=DOUBT, late=FIRST),
        ),
    ],
    ids=lambda value: value.name if isinstance(value, Event) else "",
)
def test_each_end_stores_all_that_its_owner_knew(before, ending, after, event):
    step = machine.end(before, FIRST, ending._replace(category=CATEGORY))
    assert step == (after, event._replace(category=CATEGORY))


def test_only_the_holder_succeeds_by_returning_with_no_mark():
    returned = Ending(False, False, returned=True)
    assert machine.end(CLAIMED, FIRST, returned)[0].state is COMPLETED
    expired, _ = machine.expire(MARKED, 60)
    assert machine.end(expired, FIRST, returned)[0].state is READY


def test_a_receipt_that_only_the_record_knows_of_counts_as_an_effect():
    from_a_child = MARKED._replace(known_committed=True)
    assert machine.end(from_a_child, FIRST, Ending(False, False))[0].state is COMPLETED
    for ending in (Ending(True, False), Ending(False, False, doubted=True)):
        assert machine.end(from_a_child, FIRST, ending)[0].state is QUARANTINED


@pytest.mark.parametrize(
    ("before", "known"),
    [(MARKED, {"kind": UNKNOWN}), (FAILED, {"kind": ERROR, "causes": CAUSES})],
)
def test_a_restore_keeps_the_kind_and_causes_but_no_fact_and_no_way_to_void(before, known):
    weakest = evidence(effect=MAYBE, cleanup=NO_FACTS, **known)
    after = Record(QUARANTINED, FIRST, marked=True, evidence=weakest)
    assert machine.restore(before) == (after, Event("restored", evidence=weakest))


@pytest.mark.parametrize(
    "record", [machine.NEW, Record(COMPLETED, FIRST), Record(WITHDRAWN, FIRST)]
)
def test_a_restore_leaves_what_is_final_or_unknown(record):
    assert machine.restore(record) == (record, None)


def test_a_refused_finding_says_what_the_operation_is():
    with pytest.raises(StateConflictError, match="'op' is running at attempt 1, not quarantined"):
        machine.resolve(CLAIMED, "op", 1, True, "note", None, None)
    with pytest.raises(StateConflictError, match="'op' has no recorded attempt"):
        machine.recover(machine.NEW, "op", 1, ERROR, CLEAN, "note")


def test_an_owner_without_a_receipt_of_its_own_leaves_the_one_that_is_stored():
    before = MARKED._replace(receipt="r", has_own_receipt=True, known_committed=True)
    assert machine.set_receipt(before, FIRST, None)[0] == before._replace(voidable=False)


def test_a_withdrawal_ends_every_other_way_out():
    expired, _ = machine.expire(MARKED, 60)
    after, event = machine.withdraw(expired, "op")
    assert (after, event) == (expired._replace(state=WITHDRAWN, held_by=None), Event("withdrawn"))


def test_expiry_keeps_the_attempt_voidable_and_its_evidence_in_the_history():
    news = evidence(kind=InterruptionKind.TIMEOUT, effect=MAYBE, cleanup=NO_FACTS)
    after = MARKED._replace(state=QUARANTINED, evidence=news, held_by="expiry")
    assert machine.expire(MARKED, 60) == (after, Event("expired", evidence=news))


def test_a_lowered_fact_is_stored_once():
    after = CLAIMED._replace(promised_facts=LEAKY)
    assert machine.lower_facts(CLAIMED, FIRST, LEAKY) == (after, Event("cleanup_failed"))
    assert machine.lower_facts(after, FIRST, LEAKY) == (after, None)


def test_a_new_name_starts_at_once():
    assert machine.start(machine.NEW, FIRST, 0) == (CLAIMED, Event("started"))


@pytest.mark.parametrize("state", [READY, QUARANTINED, COMPLETED, WITHDRAWN])
def test_only_a_running_attempt_expires(state):
    assert machine.expire(Record(state, FIRST), 60) == (Record(state, FIRST), None)


@pytest.mark.parametrize(("stored", "reported"), [(True, False), (False, True)])
def test_an_end_can_be_voided_only_if_the_journal_and_the_owner_both_say_so(stored, reported):
    ending = Ending(True, True, voidable=reported)
    after, _ = machine.end(MARKED._replace(voidable=stored), FIRST, ending)
    assert not machine.may_void(after)


@pytest.mark.parametrize(("age", "left"), [(59.5, 0.5), (60, 0), (90, 0)])
def test_a_refusal_says_what_is_left_of_the_lease_and_never_less_than_nothing(age, left):
    assert machine.refusal(CLAIMED, "op", age).retry_after == left
