"""Details of the pure machine that are hard to reach, or to see, through a journal."""

import pytest
from attrs import evolve

from recovery_evidence import Cause, InterruptionKind, TerminalCategory
from recovery_evidence._util.bounds import MAX_ATTEMPTS, MAX_VOIDED_OWNERS
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptRefusedError,
    IntentMismatchError,
    StateConflictError,
)
from recovery_evidence.recording._core import machine
from recovery_evidence.recording._core.model import (
    Claim,
    Ending,
    Event,
    Hold,
    Receipt,
    Record,
    Stored,
)
from recovery_evidence.recording._core.syncing import must_sync
from tests.support import BEFORE, CLEAN, LEAKY, MAYBE, NO_FACTS, make_evidence
from tests.support.journals import COMPLETED, QUARANTINED, READY, RUNNING, WITHDRAWN

UNKNOWN, ERROR, TIMEOUT = InterruptionKind.UNKNOWN, InterruptionKind.ERROR, InterruptionKind.TIMEOUT
CATEGORY = TerminalCategory.COMPLETED
CAUSES = (Cause(name="OSError"),)
FIRST = Claim(
    operation="op",
    number=1,
    scope="scope",
    intent="sha256:" + "0" * 64,
    token=11,
    host="here",
    pid=7,
    lease_seconds=60,
)
SECOND = evolve(FIRST, number=2, token=22)
CLAIMED = Record(state=RUNNING, claim=FIRST)
MARKED = evolve(CLAIMED, marked=True, voidable=True)


def evidence(claim=FIRST, **changes):
    return make_evidence(attempt=claim.attempt_id(), **changes)


MAY_HAVE_ACTED = evidence(effect=MAYBE, causes=CAUSES)
FAILED = evolve(MARKED, state=QUARANTINED, evidence=MAY_HAVE_ACTED, held_by=Hold.END)


def test_the_last_allowed_attempt_starts_and_one_more_is_refused():
    before = Record(state=READY, claim=evolve(FIRST, number=MAX_ATTEMPTS - 1))
    assert machine.start(before, FIRST, 0)[0].claim.number == MAX_ATTEMPTS
    with pytest.raises(AttemptRefusedError, match=f"all {MAX_ATTEMPTS} attempts") as refusal:
        machine.start(Record(state=READY, claim=evolve(FIRST, number=MAX_ATTEMPTS)), FIRST, 0)
    assert refusal.value.operation == "op"


@pytest.mark.parametrize("name", Event.__annotations__["name"].__args__)
def test_an_event_goes_unsynced_only_if_losing_it_is_harmless(name):
    harmless = name in ("started", "ended_without_effect", "restored")
    assert must_sync(CLAIMED, Event(name)) is (not harmless)
    assert must_sync(MARKED, Event(name)) is (not harmless)
    # A mark keeps a lost completion from running again, unless an expiry and a void can follow.
    without_lease = evolve(MARKED, claim=evolve(FIRST, lease_seconds=None))
    for record in (evolve(MARKED, voidable=False), without_lease):
        assert must_sync(record, Event(name)) is (not harmless and name != "completed")


def test_an_attempts_reference_is_computed_as_in_earlier_releases():
    # The start of what `printf 22:2:op | sha256sum` prints.
    assert SECOND.reference() == "1a4711faa1b980d92a9459ca6cc2abfc"


def test_two_histories_of_equal_length_have_different_revisions():
    assert Stored(CLAIMED, 1, step_id=5).revision != Stored(CLAIMED, 1, step_id=6).revision


def test_an_attempts_age_counts_from_its_claim():
    assert Stored(CLAIMED, claimed_at=100.0, changed_at=101.0, read_at=103.0).age_seconds == 3


def test_a_lease_expires_exactly_when_its_seconds_have_passed():
    assert machine.expire(CLAIMED, 59.9) == (CLAIMED, None)
    assert machine.expire(CLAIMED, 60)[0].state is READY


def test_an_unknown_name_in_a_restored_journal_is_quarantined_with_no_facts():
    nothing = make_evidence(kind=UNKNOWN, effect=MAYBE, cleanup=NO_FACTS)
    assert Record(state=QUARANTINED, evidence=nothing) == machine.MAYBE_LOST


@pytest.mark.parametrize(
    ("record", "claim", "message"),
    [
        (CLAIMED, evolve(FIRST, intent=None), "'op' is known with another intent"),
        (CLAIMED, FIRST, "'op' has a running attempt, which pid 7 on 'here' started 5 s ago"),
        (Record(state=WITHDRAWN), FIRST, "'op' was withdrawn"),
        (machine.MAYBE_LOST, FIRST, "'op' is unknown, and the restored journal"),
    ],
)
def test_a_refused_start_names_the_operation_and_the_cause(record, claim, message):
    with pytest.raises(AttemptRefusedError, match=message) as refusal:
        machine.start(record, claim, 5)
    assert refusal.value.operation == "op"


def test_a_fenced_owners_mark_is_refused_with_the_operations_name():
    with pytest.raises(AttemptRefusedError, match="attempt 1 of 'op' was fenced") as refusal:
        machine.mark(FAILED, FIRST, voidable=True)
    assert refusal.value.operation == "op"


@pytest.mark.parametrize("before", [CLAIMED, MARKED])
def test_counting_a_mark_that_was_never_granted_makes_the_attempt_unvoidable(before):
    after = evolve(MARKED, voidable=False)
    assert machine.count_mark(before, FIRST) == (after, Event("marked"))


@pytest.mark.parametrize("before", [CLAIMED, MARKED])
def test_storing_a_receipt_marks_the_attempt_and_makes_it_unvoidable(before):
    after = Record(
        state=RUNNING,
        claim=FIRST,
        marked=True,
        known_committed=True,
        receipt=Receipt("r"),
        has_own_receipt=True,
        voidable=False,
    )
    assert machine.set_receipt(before, FIRST, "r") == (after, Event("receipt", "r"))


def test_a_fenced_owners_failed_cleanup_quarantines_but_claims_no_effect():
    after, event = machine.lower_facts(Record(state=READY, claim=SECOND), FIRST, LEAKY)
    news = evidence(SECOND, kind=UNKNOWN, effect=BEFORE, cleanup=LEAKY)
    assert after == Record(state=QUARANTINED, claim=SECOND, evidence=news)
    assert event == Event("cleanup_failed", late=FIRST)


@pytest.mark.parametrize(
    "record",
    [
        evolve(MARKED, has_own_receipt=True),
        evolve(MARKED, has_own_receipt=True, state=WITHDRAWN),
        FAILED,
    ],
)
def test_a_stored_receipt_completes_only_a_quarantine_of_the_attempt_that_stored_it(record):
    assert machine.complete_by_receipt(record) == (record, None)


def test_a_quarantine_that_ends_without_a_person_records_the_reason():
    done = Record(
        state=COMPLETED,
        claim=FIRST,
        marked=True,
        known_committed=True,
        receipt=Receipt("r"),
        evidence=MAY_HAVE_ACTED,
    )
    with_receipt = evolve(FAILED, receipt=Receipt("r"), has_own_receipt=True)
    by_receipt = Event("resolved_committed", "the attempt stored its receipt", MAY_HAVE_ACTED)
    assert machine.complete_by_receipt(with_receipt) == (done, by_receipt)
    by_lookup = Event("resolved_committed", "a lookup found it", MAY_HAVE_ACTED)
    assert machine.take_answer(FAILED, found=True, receipt=Receipt("r"), voided=False) == (
        done,
        by_lookup,
    )
    safe = evidence(causes=CAUSES)
    assert machine.take_answer(FAILED, found=False, receipt=None, voided=True) == (
        Record(state=READY, claim=FIRST, marked=True, evidence=safe),
        Event("resolved_not_committed", "its reference is void, and a lookup found nothing", safe),
    )


@pytest.mark.parametrize(
    ("before", "ending", "after", "event"),
    [
        (
            MARKED,
            Ending(raised=False, mark_stands=True, result=Receipt("r")),
            Record(
                state=COMPLETED,
                claim=FIRST,
                marked=True,
                known_committed=True,
                receipt=Receipt("r"),
            ),
            Event("completed"),
        ),
        (
            evolve(CLAIMED, voided_tokens=(5,)),
            Ending(raised=False, mark_stands=False),
            Record(state=READY, claim=FIRST, voided_tokens=(5,)),
            Event("ended_without_effect"),
        ),
        (
            MARKED,
            Ending(
                raised=True,
                mark_stands=True,
                cleanup=CLEAN,
                kind=ERROR,
                causes=CAUSES,
                voidable=True,
            ),
            FAILED,
            Event("interrupted", evidence=MAY_HAVE_ACTED),
        ),
        (
            Record(state=COMPLETED, claim=SECOND),
            Ending(raised=False, mark_stands=True, result=Receipt("r")),
            Record(state=COMPLETED, claim=SECOND),
            Event("late_success", "r", late=FIRST),
        ),
        (
            Record(state=COMPLETED, claim=SECOND),
            Ending(raised=True, mark_stands=True, cleanup=CLEAN, kind=ERROR, causes=CAUSES),
            Record(state=COMPLETED, claim=SECOND),
            Event("late_end", evidence=MAY_HAVE_ACTED, late=FIRST),
        ),
    ],
    ids=lambda value: value.name if isinstance(value, Event) else "",
)
def test_an_attempts_end_stores_its_result_evidence_and_category(before, ending, after, event):
    step = machine.end(before, FIRST, evolve(ending, category=CATEGORY))
    assert step == (after, event._replace(category=CATEGORY))


def test_a_return_without_a_mark_completes_only_while_the_owner_holds_its_attempt():
    returned = Ending(raised=False, mark_stands=False, returned=True)
    assert machine.end(CLAIMED, FIRST, returned)[0].state is COMPLETED
    expired, _ = machine.expire(MARKED, 60)
    assert machine.end(expired, FIRST, returned)[0].state is READY


def test_a_forked_childs_receipt_counts_as_an_effect_when_the_parent_ends():
    from_a_child = evolve(MARKED, known_committed=True)
    assert (
        machine.end(from_a_child, FIRST, Ending(raised=False, mark_stands=False))[0].state
        is COMPLETED
    )
    for ending in (
        Ending(raised=True, mark_stands=False),
        Ending(raised=False, mark_stands=False, unmarked_effect=True),
    ):
        assert machine.end(from_a_child, FIRST, ending)[0].state is QUARANTINED


@pytest.mark.parametrize(
    ("before", "known"),
    [(MARKED, {"kind": UNKNOWN}), (FAILED, {"kind": ERROR, "causes": CAUSES})],
)
def test_a_restore_keeps_kind_and_causes_but_drops_cleanup_facts_and_voidability(before, known):
    weakest = evidence(effect=MAYBE, cleanup=NO_FACTS, **known)
    after = Record(state=QUARANTINED, claim=FIRST, marked=True, evidence=weakest)
    assert machine.restore(before) == (after, Event("restored", evidence=weakest))


@pytest.mark.parametrize(
    "record",
    [machine.NEW, Record(state=COMPLETED, claim=FIRST), Record(state=WITHDRAWN, claim=FIRST)],
)
def test_a_restore_leaves_final_and_unknown_operations_unchanged(record):
    assert machine.restore(record) == (record, None)


def test_a_refused_resolve_or_recover_reports_the_operations_state():
    with pytest.raises(StateConflictError, match="'op' is running at attempt 1, not quarantined"):
        machine.resolve(CLAIMED, "op", 1, committed=True, note="note", cleanup=None, receipt=None)
    with pytest.raises(StateConflictError, match="'op' has no recorded attempt"):
        machine.recover(machine.NEW, "op", 1, ERROR, CLEAN, "note")


def test_a_receipt_without_text_keeps_the_stored_text():
    before = evolve(MARKED, receipt=Receipt("r"), has_own_receipt=True, known_committed=True)
    assert machine.set_receipt(before, FIRST, None)[0] == evolve(before, voidable=False)


def test_a_withdrawal_stops_waiting_for_an_expired_owners_end():
    expired, _ = machine.expire(MARKED, 60)
    after, event = machine.withdraw(expired, "op")
    assert (after, event) == (evolve(expired, state=WITHDRAWN, held_by=None), Event("withdrawn"))


def test_expiry_keeps_the_attempt_voidable_and_its_evidence_in_the_history():
    news = evidence(kind=InterruptionKind.TIMEOUT, effect=MAYBE, cleanup=NO_FACTS)
    after = evolve(MARKED, state=QUARANTINED, evidence=news, held_by=Hold.EXPIRY)
    assert machine.expire(MARKED, 60) == (after, Event("expired", evidence=news))


def test_lowering_the_same_cleanup_fact_twice_writes_only_once():
    after = evolve(CLAIMED, promised_facts=LEAKY)
    assert machine.lower_facts(CLAIMED, FIRST, LEAKY) == (after, Event("cleanup_failed"))
    assert machine.lower_facts(after, FIRST, LEAKY) == (after, None)


def test_an_unknown_name_starts_its_first_attempt_in_one_step():
    assert machine.start(machine.NEW, FIRST, 0) == (CLAIMED, Event("started"))


@pytest.mark.parametrize("state", [READY, QUARANTINED, COMPLETED, WITHDRAWN])
def test_only_a_running_attempt_expires(state):
    assert machine.expire(Record(state=state, claim=FIRST), 60) == (
        Record(state=state, claim=FIRST),
        None,
    )


@pytest.mark.parametrize(("stored", "reported"), [(True, False), (False, True)])
def test_a_failed_attempt_is_voidable_only_if_the_journal_and_the_owner_both_say_so(
    stored, reported
):
    ending = Ending(raised=True, mark_stands=True, voidable=reported)
    after, _ = machine.end(evolve(MARKED, voidable=stored), FIRST, ending)
    assert not machine.may_void(after)


@pytest.mark.parametrize(("age", "left"), [(59.5, 0.5), (60, 0), (90, 0)])
def test_a_refusal_says_what_is_left_of_the_lease_and_never_less_than_nothing(age, left):
    assert machine.refusal(CLAIMED, "op", age).retry_after == left


# A void may cancel a request that the provider has accepted.

TIMED_OUT = evidence(kind=TIMEOUT, effect=MAYBE, cleanup=NO_FACTS)
EXPIRED = evolve(MARKED, state=QUARANTINED, evidence=TIMED_OUT, held_by=Hold.EXPIRY)
ANNOUNCED = evolve(EXPIRED, held_by=Hold.ANNOUNCED_VOID, suspect_tokens=(FIRST.token,))
VOIDED = Record(
    state=READY,
    claim=FIRST,
    marked=True,
    evidence=evidence(kind=TIMEOUT),
    voided_tokens=(FIRST.token,),
)
SUCCESS = Ending(raised=False, mark_stands=True, voidable=True, returned=True, result=Receipt("r"))


def test_announcing_a_void_makes_the_expired_owner_suspect_and_keeps_it_voidable():
    assert machine.announce_void(EXPIRED) == (ANNOUNCED, Event("void_announced"))
    assert machine.may_void(ANNOUNCED)


@pytest.mark.parametrize(
    "record",
    [MARKED, FAILED, ANNOUNCED, evolve(EXPIRED, voidable=False)],
    ids=["running", "ended", "announced", "unvoidable"],
)
def test_a_void_is_announced_only_once_and_only_for_a_voidable_expired_attempt(record):
    assert machine.announce_void(record) == (record, None)


@pytest.mark.parametrize("state", [READY, RUNNING, COMPLETED, WITHDRAWN])
def test_only_a_quarantined_attempt_may_be_voided(state):
    assert not machine.may_void(evolve(MARKED, state=state))


def test_a_true_void_frees_the_operation_and_turns_only_its_own_suspect_into_a_voided_owner():
    before = evolve(ANNOUNCED, suspect_tokens=(5, FIRST.token), voided_tokens=(6,))
    after, _ = machine.take_answer(before, found=False, receipt=None, voided=True)
    assert after == evolve(VOIDED, suspect_tokens=(5,), voided_tokens=(6, FIRST.token))


def test_a_true_void_keeps_the_quarantine_if_the_expired_owner_failed_to_clean_up():
    lowered, event = machine.lower_facts(ANNOUNCED, FIRST, LEAKY)
    assert (lowered, event) == (evolve(ANNOUNCED, promised_facts=LEAKY), Event("cleanup_failed"))
    after, _ = machine.take_answer(lowered, found=False, receipt=None, voided=True)
    assert (after.state, after.evidence) == (QUARANTINED, evidence(kind=TIMEOUT, cleanup=LEAKY))


def test_a_record_remembers_only_the_latest_suspect_and_voided_owners():
    full = tuple(range(100, 100 + MAX_VOIDED_OWNERS))
    announced, _ = machine.announce_void(evolve(EXPIRED, suspect_tokens=full, voided_tokens=full))
    assert announced.suspect_tokens == (*full[1:], FIRST.token)
    voided, _ = machine.take_answer(announced, found=False, receipt=None, voided=True)
    assert voided.voided_tokens == (*full[1:], FIRST.token)


@pytest.mark.parametrize("tokens", [{"suspect_tokens": (5,)}, {"voided_tokens": (5,)}], ids=str)
@pytest.mark.parametrize(
    ("before", "step"),
    [
        (Record(state=READY, claim=FIRST), lambda record: machine.start(record, SECOND, 0)),
        (
            CLAIMED,
            lambda record: machine.end(record, FIRST, Ending(raised=False, mark_stands=False)),
        ),
        (MARKED, lambda record: machine.end(record, FIRST, SUCCESS)),
        (
            FAILED,
            lambda record: machine.take_answer(
                record, found=True, receipt=Receipt("r"), voided=False
            ),
        ),
    ],
    ids=["start", "end without effect", "completion", "found"],
)
def test_suspect_and_voided_owners_are_carried_into_each_new_record(before, step, tokens):
    after, event = step(before)
    assert step(evolve(before, **tokens)) == (evolve(after, **tokens), event)


def test_an_expired_owners_return_completes_if_no_void_was_announced():
    assert not machine.overrules(EXPIRED, FIRST, SUCCESS)
    assert machine.end(EXPIRED, FIRST, SUCCESS)[0] == Record(
        state=COMPLETED, claim=FIRST, marked=True, known_committed=True, receipt=Receipt("r")
    )


def test_a_return_after_an_announced_void_is_stored_as_a_timeout_that_can_be_voided():
    timeout = evidence(kind=TIMEOUT, effect=MAYBE)
    after = evolve(ANNOUNCED, evidence=timeout, held_by=Hold.END)
    assert machine.end(ANNOUNCED, FIRST, SUCCESS) == (after, Event("interrupted", evidence=timeout))
    assert machine.overrules(after, FIRST, SUCCESS)


def test_a_return_after_a_true_void_is_overruled_and_leaves_the_operation_ready():
    event = Event("late_end", evidence=evidence(kind=TIMEOUT), late=FIRST)
    assert machine.end(VOIDED, FIRST, SUCCESS) == (VOIDED, event)
    assert machine.overrules(VOIDED, FIRST, SUCCESS)


@pytest.mark.parametrize(
    ("claim", "ending"),
    [
        (SECOND, SUCCESS),
        (FIRST, Ending(raised=True, mark_stands=True)),
        (FIRST, Ending(raised=False, mark_stands=False)),
    ],
    ids=["another owner", "a failure", "no mark"],
)
def test_a_void_overrules_only_a_marked_success_of_its_own_owner(claim, ending):
    assert not machine.overrules(ANNOUNCED, claim, ending)


def test_an_owner_whose_mark_was_refuted_frees_the_operation_despite_an_announced_void():
    after = Record(state=READY, claim=FIRST, marked=True, suspect_tokens=(FIRST.token,))
    step = machine.end(ANNOUNCED, FIRST, Ending(raised=False, mark_stands=False))
    assert step == (after, Event("ended_without_effect"))


@pytest.mark.parametrize(
    ("record", "claim"),
    [(ANNOUNCED, SECOND), (FAILED, FIRST), (evolve(ANNOUNCED, held_by=None), FIRST)],
    ids=["another owner", "already ended", "held by other news"],
)
def test_an_end_that_the_quarantine_does_not_await_frees_nothing(record, claim):
    step = machine.end(record, claim, Ending(raised=False, mark_stands=False))
    assert step == (record, Event("late_end", late=claim))


@pytest.mark.parametrize("before", [ANNOUNCED, VOIDED], ids=["announced", "voided"])
def test_a_receipt_after_a_void_quarantines_but_is_not_stored_as_a_commit(before):
    after = evolve(before, state=QUARANTINED, evidence=TIMED_OUT, voidable=False, held_by=None)
    step = machine.set_receipt(before, FIRST, "r")
    assert step == (after, Event("late_receipt", "r", late=FIRST))


def test_a_forked_childs_receipt_after_an_announced_void_keeps_the_parents_end_from_freeing():
    held, _ = machine.set_receipt(ANNOUNCED, FIRST, "r")
    assert machine.end(held, FIRST, Ending(raised=True, mark_stands=False))[0].state is QUARANTINED


def test_an_expired_owners_receipt_is_a_commit_if_no_void_was_announced():
    after = evolve(
        EXPIRED, voidable=False, known_committed=True, receipt=Receipt("r"), has_own_receipt=True
    )
    assert machine.set_receipt(EXPIRED, FIRST, "r")[0] == after


def test_finding_not_committed_erases_a_receipt_that_proves_no_commit():
    after, _ = machine.resolve(
        evolve(FAILED, receipt=Receipt("r")),
        "op",
        1,
        committed=False,
        note="note",
        cleanup=CLEAN,
        receipt=None,
    )
    assert (after.state, after.receipt) == (READY, None)


def test_an_earlier_attempts_receipt_bars_not_committed_though_the_latest_may_be_void():
    before = evolve(ANNOUNCED, claim=SECOND, suspect_tokens=(SECOND.token,))
    after, _ = machine.set_receipt(before, FIRST, "r")
    with pytest.raises(StateConflictError, match="'op' has a receipt or a success"):
        machine.resolve(after, "op", 2, committed=False, note="note", cleanup=CLEAN, receipt=None)


# An amendable operation takes a new intent while it is ready.

AMENDED = evolve(FIRST, token=22, intent="sha256:" + "1" * 64)


def test_a_ready_amendable_operation_starts_its_next_attempt_with_the_new_intent():
    after = Record(state=RUNNING, claim=evolve(AMENDED, number=2))
    assert machine.start(Record(state=READY, claim=FIRST), AMENDED, 0, amendable=True) == (
        after,
        Event("started"),
    )


def test_refusing_a_new_intent_on_a_ready_operation_names_the_amendable_option():
    with pytest.raises(IntentMismatchError) as refusal:
        machine.start(Record(state=READY, claim=FIRST), AMENDED, 0)
    assert str(refusal.value) == (
        "operation 'op' is known with another intent; "
        "it is ready, so `amendable=True` would accept the new one"
    )


@pytest.mark.parametrize("amendable", [False, True])
@pytest.mark.parametrize("state", [RUNNING, QUARANTINED, COMPLETED, WITHDRAWN])
def test_an_operation_that_is_not_ready_refuses_a_new_intent(state, amendable):
    with pytest.raises(IntentMismatchError, match=r"^operation 'op' is known with another intent$"):
        machine.start(Record(state=state, claim=FIRST), AMENDED, 0, amendable=amendable)


def test_a_call_with_a_new_intent_ends_an_expired_lease_only_if_it_is_amendable():
    assert machine.start(MARKED, AMENDED, 60, amendable=True) == machine.expire(MARKED, 60)
    with pytest.raises(IntentMismatchError):
        machine.start(MARKED, AMENDED, 60)


def test_a_late_receipt_of_another_intent_counts_as_a_commit_but_its_text_is_not_stored():
    after, event = machine.set_receipt(Record(state=READY, claim=AMENDED), FIRST, "r")
    news = evidence(AMENDED, kind=UNKNOWN, effect=MAYBE, cleanup=NO_FACTS)
    assert after == Record(state=QUARANTINED, claim=AMENDED, known_committed=True, evidence=news)
    assert event == Event("late_receipt", "r", late=FIRST)


@pytest.mark.parametrize(
    ("owner", "text", "kept"),
    [
        (SECOND, "new", "new"),
        (SECOND, None, "old"),
        (evolve(SECOND, lease_seconds=None), "new", "old"),
        (FIRST, "new", "old"),
    ],
    ids=["the latest owner", "no text", "no lease", "an earlier owner"],
)
def test_a_late_receipt_replaces_a_stored_one_only_for_the_latest_leased_owner(owner, text, kept):
    before = evolve(FAILED, claim=SECOND, known_committed=True, receipt=Receipt("old"))
    assert machine.set_receipt(before, owner, text)[0].receipt == Receipt(kept)


# An operation without an intent accepts a call that has one.

NO_INTENT = evolve(FIRST, intent=None)


def test_a_ready_operation_without_an_intent_takes_that_of_its_next_attempt():
    after, _ = machine.start(Record(state=READY, claim=NO_INTENT), AMENDED, 0)
    assert after == Record(state=RUNNING, claim=evolve(AMENDED, number=2))


def test_a_call_with_an_intent_ends_the_expired_lease_of_an_attempt_without_one():
    running = evolve(MARKED, claim=NO_INTENT)
    assert machine.start(running, AMENDED, 60) == machine.expire(running, 60)


@pytest.mark.parametrize("receipt", [None, Receipt("17"), Receipt("17", "text")], ids=repr)
def test_a_completed_operations_refusal_carries_the_receipt_with_its_form(receipt):
    with pytest.raises(AlreadyCompletedError) as refusal:
        machine.start(Record(state=COMPLETED, claim=NO_INTENT, receipt=receipt), AMENDED, 0)
    assert refusal.value.args == ("op", receipt and "17")
    assert refusal.value._receipt_form == (receipt.form if receipt else "unknown")


def test_a_late_success_keeps_its_results_form():
    ending = Ending(raised=False, mark_stands=True, result=Receipt('"r"', "json"))
    assert machine.end(Record(state=READY, claim=FIRST), FIRST, ending)[0].receipt == ending.result


# Whether a reference was sent.


def test_only_an_owners_own_end_shows_that_it_never_read_its_reference():
    ending = Ending(raised=True, mark_stands=True, never_read_reference=True)
    held, _ = machine.end(MARKED, FIRST, ending)
    assert held.never_read_reference
    assert not machine.expire(evolve(MARKED, voidable=False), 60)[0].never_read_reference
    later = evolve(FAILED, claim=SECOND)
    assert not machine.end(later, FIRST, ending)[0].never_read_reference
    assert not machine.start(evolve(held, state=READY), SECOND, 0)[0].never_read_reference


# Correcting a receipt.


@pytest.mark.parametrize(
    ("old", "text"), [("r", "typo (the receipt was: r)"), (None, "typo (there was no receipt)")]
)
def test_correcting_a_receipt_replaces_its_text_and_form_and_records_the_old_one(old, text):
    before = Record(
        state=COMPLETED,
        claim=FIRST,
        marked=True,
        known_committed=True,
        receipt=old and Receipt(old, "json"),
        evidence=MAY_HAVE_ACTED,
        voided_tokens=(5,),
    )
    step = machine.correct_receipt(before, "op", "new", "typo")
    assert step == (evolve(before, receipt=Receipt("new")), Event("receipt_corrected", text))


@pytest.mark.parametrize("state", [READY, RUNNING, QUARANTINED, WITHDRAWN])
def test_correcting_a_receipt_is_refused_unless_the_operation_is_completed(state):
    with pytest.raises(StateConflictError, match=f"'op' is {state.value}, not completed"):
        machine.correct_receipt(Record(state=state, claim=FIRST), "op", "new", "typo")
