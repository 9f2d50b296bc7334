"""Asking the outside system. Only `None` after a true void frees, and only through the rule."""

import contextvars
from contextlib import contextmanager, suppress

import pytest

from recovery_evidence.recording import (
    AttemptSealedError,
    Found,
    MemoryJournal,
    current_attempt,
    manual,
)
from tests.support import BEFORE, CLEAN, LEAKY
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    SHORT,
    WITHDRAWN,
    Worker,
    events,
    expired,
    fail,
    outwait,
    recover,
    resolve,
    succeed,
)


def nothing(snapshot):
    return None


def never(snapshot):
    pytest.fail("this hook must not be called")


def free(operation):
    return operation.reconcile(nothing, void=lambda snapshot: True)


def failed(operation):
    owner = Worker(operation, marked=True, voidable=True)
    owner.end(OSError())
    return owner


def silent(operation):
    return expired(operation, marked=True, voidable=True)


@pytest.mark.parametrize(
    ("prepare", "state"),
    [(repr, READY), (Worker, RUNNING), (succeed, COMPLETED), (lambda o: o.withdraw(), WITHDRAWN)],
)
def test_reconcile_asks_its_hooks_only_about_a_quarantine(operation, prepare, state):
    prepare(operation)
    snapshot = operation.snapshot()
    assert (operation.reconcile(never, void=never), operation.snapshot()) == (state, snapshot)


@pytest.mark.parametrize("ending", ["failure", "death", "recovery", "late receipt"])
def test_reconcile_completes_an_attempt_with_its_own_receipt_and_asks_no_hook(operation, ending):
    owner = Worker(operation, lease=SHORT, marked=True)
    if ending == "late receipt":
        recover(operation)
    owner.attempt.set_receipt("queued as 7")
    if ending == "failure":
        owner.end(OSError())
    elif ending == "death":
        outwait(operation)
    elif ending == "recovery":
        recover(operation)
    assert operation.reconcile(never, void=never) is COMPLETED
    assert operation.receipt == "queued as 7"


def test_an_inner_or_an_earlier_attempts_receipt_does_not_complete_a_quarantine(journal, operation):
    outer = Worker(journal.operation("outer"))
    outer.context.run(succeed, journal.operation("inner"))
    outer.end(OSError())
    earlier = expired(operation)
    failed(operation)
    earlier.attempt.set_receipt("late")
    for each in (journal.operation("outer"), operation):
        assert each.reconcile(nothing, void=never) is QUARANTINED


@pytest.mark.parametrize("receipt", ["ch_1", None])
def test_what_find_finds_completes_the_operation(operation, receipt):
    failed(operation)
    assert operation.reconcile(lambda _: Found(receipt), void=lambda _: True) is COMPLETED
    assert (operation.receipt, operation.evidence.causes[0].name) == (receipt, "OSError")


@pytest.mark.parametrize("hold", [failed, silent])
@pytest.mark.parametrize("void", [None, lambda _: False])
def test_finding_nothing_frees_nothing_and_writes_nothing(operation, hold, void):
    hold(operation)
    if hold is silent and void:  # the first void after an expiry is announced
        assert operation.reconcile(nothing, void=void) is QUARANTINED
        assert events(operation) == [["started", "marked", "expired", "void_announced"]]
    snapshot = operation.snapshot()
    assert operation.reconcile(nothing, void=void) is operation.reconcile() is QUARANTINED
    assert operation.snapshot() == snapshot


@pytest.mark.parametrize("hold", [failed, silent])
def test_finding_nothing_after_a_true_void_frees_the_operation(operation, hold):
    owner, asked = hold(operation), []

    def hook(name, answer):
        return lambda held: asked.append((name, held.reference, current_attempt())) or answer

    with MemoryJournal().operation("job").attempt():
        assert operation.reconcile(hook("find", None), void=hook("void", True)) is READY
    assert asked == [("void", owner.reference, None), ("find", owner.reference, None)]
    assert (operation.evidence.effect, operation.evidence.cleanup) == (BEFORE, CLEAN)
    assert Worker(operation).attempt.reference != owner.reference


@pytest.mark.parametrize("when", ["before its end", "before expiry", "after expiry"])
def test_a_void_never_raises_a_fact_that_the_owner_lowered(operation, when):
    owner = Worker(operation, marked=True, voidable=True, lease=SHORT)
    outwait(operation)
    if when == "after expiry":
        operation.reconcile()
    owner.attempt.report(cleanup=LEAKY)
    if when == "before its end":
        owner.end(OSError())
    assert free(operation) is QUARANTINED
    assert (operation.evidence.effect, operation.evidence.cleanup) == (BEFORE, LEAKY)
    snapshot = operation.snapshot()
    assert operation.reconcile(nothing, void=never) is QUARANTINED
    assert operation.snapshot() == snapshot


def read_too_late(journal, operation):
    owner = Worker(operation, marked=True, lease=SHORT)
    assert owner.attempt.reference
    owner.attempt.begin_effect()
    return owner


def inner_marks(own_mark_first):
    def prepare(journal, operation):
        owner = Worker(operation, marked=own_mark_first, voidable=True, lease=SHORT)
        owner.context.run(fail, journal.operation("inner"), marked=True)
        return owner

    return prepare


def refused_receipt(journal, operation):
    owner = Worker(operation, marked=True, voidable=True, lease=SHORT)
    with suppress(TypeError):
        owner.attempt.set_receipt(None)
    return owner


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize(
    "prepare", [read_too_late, inner_marks(False), inner_marks(True), refused_receipt]
)
def test_void_is_not_asked_about_an_effect_that_cannot_have_carried_the_reference(
    journal, operation, prepare, ends
):
    owner = prepare(journal, operation)
    owner.end(OSError()) if ends else outwait(operation)
    assert operation.reconcile(nothing, void=never) is QUARANTINED
    assert operation.reconcile(lambda _: Found("r"), void=never) is COMPLETED


def test_void_is_not_asked_after_a_mark_was_tried_during_cleanup(operation):
    @contextmanager
    def closing_posts(attempt):
        yield
        with suppress(AttemptSealedError):
            attempt.begin_effect()

    owner = Worker(operation, closing_posts, voidable=True)
    owner.attempt.begin_effect().refute()
    owner.end()
    assert operation.reconcile(nothing, void=never) is QUARANTINED


def test_void_is_not_asked_after_a_recovery_or_another_attempts_late_news(operation):
    earlier = Worker(operation, marked=True, voidable=True)
    recover(operation)
    assert operation.reconcile(nothing, void=never) is QUARANTINED
    resolve(operation, committed=False)
    failed(operation)
    earlier.end(OSError())
    assert operation.reconcile(nothing, void=never) is QUARANTINED


def test_after_a_restore_void_is_not_asked_and_nor_is_find_about_a_lost_name(durable):
    failed(durable.operation("a"))
    durable.restored()
    assert durable.operation("a").reconcile(nothing, void=never) is QUARANTINED
    assert durable.operation("lost").reconcile(never, void=never) is QUARANTINED


def test_a_voided_owners_clean_late_failure_does_not_hold_the_operation(operation):
    owners = []
    for _ in range(3):
        owners.append(silent(operation))
        assert free(operation) is READY
    Worker(operation).end()
    fail(operation, marked=False)
    successor = Worker(operation, marked=True)
    for owner in owners:
        owner.end(OSError())
    successor.end()
    assert operation.state is COMPLETED


def test_a_voided_owners_refused_inner_mark_does_not_hold_the_operation(journal, operation):
    owner = silent(operation)
    assert free(operation) is READY
    with pytest.raises(AttemptSealedError):
        owner.context.run(fail, journal.operation("alert"), marked=True)
    owner.end(OSError())
    assert operation.state is READY


def test_only_the_last_16_voided_owners_are_remembered():
    operation, owners = MemoryJournal().operation("a"), []
    for _ in range(17):
        owners.append(silent(operation))
        free(operation)
    owners[1].end(OSError())
    assert operation.state is READY
    owners[0].end(OSError())
    assert operation.state is QUARANTINED


@pytest.mark.parametrize("news", ["leak", "receipt"])
def test_a_leak_or_a_receipt_of_a_voided_owner_holds_the_operation_again(operation, news):
    owner = silent(operation)
    free(operation)
    if news == "leak":
        owner.attempt.report(cleanup=LEAKY)
    if news == "receipt":
        owner.attempt.set_receipt("r")
    owner.end(OSError())
    assert operation.state is QUARANTINED


@pytest.mark.parametrize("answer", [None, Found("stale")])
def test_an_answer_about_an_operation_that_has_moved_on_is_dropped(operation, answer):
    def find(snapshot):
        free(operation)
        contextvars.Context().run(failed, operation)
        return answer

    failed(operation)
    assert operation.reconcile(find, void=lambda _: True) is QUARANTINED
    assert events(operation)[1] == ["started", "marked", "interrupted"]


async def awaited(snapshot):
    return True


@pytest.mark.parametrize(
    ("hooks", "error"),
    [
        ({"find": lambda _: 1 / 0}, ZeroDivisionError),
        ({"find": nothing, "void": lambda _: 1 / 0}, ZeroDivisionError),
        ({"find": lambda _: False, "void": lambda _: True}, TypeError),
        ({"find": lambda _: "ch_1"}, TypeError),
        ({"find": lambda _: Found(7)}, TypeError),
        ({"find": lambda _: Found("r" * 262_145)}, ValueError),
        ({"find": never, "void": lambda _: 1}, TypeError),
        ({"find": never, "void": awaited}, TypeError),
        ({"void": never}, TypeError),
        ({"find": "ch_1"}, TypeError),
    ],
)
def test_a_bad_hook_leaves_the_operation_as_it_was(operation, hooks, error):
    failed(operation)
    snapshot = operation.snapshot()
    with pytest.raises(error):
        operation.reconcile(**hooks)
    assert operation.snapshot() == snapshot


def test_a_reference_is_short_ascii_and_new_when_a_number_comes_again():
    journal, references = MemoryJournal(keep=1), set()
    for name in "aba":
        with journal.operation(name).attempt(manual) as attempt:
            assert (attempt.id.number, len(attempt.reference.encode("ascii"))) == (1, 32)
            references.add(attempt.reference)
    assert len(references) == 3


def test_a_running_attempts_receipt_completes_nothing(operation):
    Worker(operation).attempt.set_receipt("r")
    assert operation.reconcile(never) is RUNNING


def test_the_log_says_why_void_is_not_asked_and_claims_only_what_is_known(journal, caplog):
    fail(journal.operation("ended"), marked=True)
    expired(journal.operation("dead"), marked=True)  # it may have read its reference since
    caplog.clear()
    for name in ("ended", "dead"):
        assert journal.operation(name).reconcile(lambda _: None, void=pytest.fail) is QUARANTINED
    ended, dead = caplog.messages
    assert ended.endswith("'ended': its attempt never read its reference, so no reference was sent")
    assert dead.endswith("'dead': an effect may have begun without its attempt's reference")
