"""Take away one guard at a time, and see that the explorer finds the fault that it prevents."""

import inspect
from typing import NamedTuple

import pytest

from recovery_evidence.recording._core import machine, syncing
from recovery_evidence.recording._reconcile import Question
from tests.search.explore import (
    ADDING_AN_INTENT,
    AMENDING,
    DEAD_END,
    DUPLICATE,
    FALSE_SUCCESS,
    FOREIGN_RESULT,
    LATE_COMMITS,
    UNATTENDED,
    UNREADABLE,
    UNTIDY,
    WRONGLY_COMPLETED,
    WRONGLY_READY,
    Explorer,
)
from tests.search.world import Cast

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("no_collector")]

# Small casts keep these searches short.
ONE_ATTEMPT = UNATTENDED._replace(attempts=1)
TWO_ATTEMPTS = UNATTENDED._replace(attempts=2, reconcilers=1)
THREE_ATTEMPTS = TWO_ATTEMPTS._replace(attempts=3)
ONE_LATE_COMMIT = LATE_COMMITS._replace(attempts=1, reconcilers=1)
TWO_LATE_COMMITS = ONE_LATE_COMMIT._replace(attempts=2)
TWO_INTENTS = TWO_ATTEMPTS._replace(amendable=True, lost_writes=False)
SUPERVISED = Cast(3, operators=2, supervisor=True)
# An earlier attempt's receipt can be true only if a false finding let the next attempt in.
AMENDING_LIARS = Cast(2, operators=1, supervisor=True, amendable=True, lying_operators=True)


class Removal(NamedTuple):
    """`guard` is a piece of the function's source, which gives way to `instead`."""

    function: object
    guard: str
    instead: str
    cast: Cast
    fault: str

    def apply(self, monkeypatch):
        source, module = inspect.getsource(self.function), inspect.getmodule(self.function)
        assert source.count(self.guard) == 1
        defined = {}
        exec(source.replace(self.guard, self.instead), vars(module), defined)
        monkeypatch.setattr(module, self.function.__name__, defined[self.function.__name__])


REMOVALS = {
    "expiry ignores the mark": Removal(
        machine.expire,
        "claim = record.claim",
        "record, claim = evolve(record, marked=False), record.claim",
        TWO_ATTEMPTS,
        DUPLICATE,
    ),
    "expiry ignores lowered facts": Removal(
        machine.expire, "record.promised_facts", "NEW.promised_facts", UNTIDY, DUPLICATE
    ),
    "no lease expires": Removal(
        machine.expire, "age_seconds < claim.lease_seconds", "True", ONE_ATTEMPT, DEAD_END
    ),
    "nothing is safe": Removal(
        machine._is_safe, "return ", "return False and ", ONE_ATTEMPT, DEAD_END
    ),
    "a lookup that finds nothing frees": Removal(
        machine.take_answer, "voided and may_void", "may_void", TWO_ATTEMPTS, DUPLICATE
    ),
    "a lookup that finds nothing completes": Removal(
        machine.take_answer, "if found:", "if True:", ONE_ATTEMPT, WRONGLY_COMPLETED
    ),
    "a fenced owner can mark the next attempt": Removal(
        machine.holds, " and is_latest(record, claim)", "", TWO_ATTEMPTS, DUPLICATE
    ),
    "a mark is not synced": Removal(
        syncing.must_sync, 'case "started":', 'case "started" | "marked":', TWO_ATTEMPTS, DUPLICATE
    ),
    "a void covers a request without a reference": Removal(
        machine.mark,
        "marked=True, voidable=voidable",
        "marked=True, voidable=True",
        UNTIDY._replace(operators=0),
        DUPLICATE,
    ),
    "nothing can be voided": Removal(
        machine.may_void, "record.voidable", "False", ONE_ATTEMPT, DEAD_END
    ),
    "a finding may be about an earlier attempt": Removal(
        machine._expect, " or claim.number != number", "", SUPERVISED, DUPLICATE
    ),
    "a withdrawal leaves a row that cannot be read": Removal(
        machine.withdraw, ", held_by=None", "", SUPERVISED._replace(administrator=True), UNREADABLE
    ),
    # Late commits.
    "a void is not announced": Removal(
        machine.announce_void, "if not (", "if True or not (", ONE_LATE_COMMIT, WRONGLY_COMPLETED
    ),
    "an announcement is not synced": Removal(
        syncing.must_sync,
        'case "started":',
        'case "started" | "void_announced":',
        ONE_LATE_COMMIT,
        WRONGLY_COMPLETED,
    ),
    "a completion that a void could undo is not synced": Removal(
        syncing.must_sync,
        " or _could_be_voided(before)",
        "",
        ONE_LATE_COMMIT,
        FALSE_SUCCESS,
    ),
    "a return after a void completes": Removal(
        machine.end, "overrules(record, claim, ending)", "False", ONE_LATE_COMMIT, WRONGLY_COMPLETED
    ),
    "a return after a void reaches its caller": Removal(
        machine.overrules,
        "_may_be_void(record, claim)",
        "claim.token in record.suspect_tokens",
        ONE_LATE_COMMIT,
        FALSE_SUCCESS,
    ),
    "a receipt after a void counts as a commit": Removal(
        machine._late_commit,
        " or _may_be_void(record, owner)",
        "",
        AMENDING._replace(amendable=False),
        DEAD_END,
    ),
    "the next attempt forgets the voids": Removal(
        machine.start,
        "_with_voids(after, record)",
        "after",
        TWO_LATE_COMMITS,
        FALSE_SUCCESS,
    ),
    "an end without an effect forgets the voids": Removal(
        machine.end,
        '_with_voids(after, record), Event("ended',
        'after, Event("ended',
        TWO_LATE_COMMITS,
        FALSE_SUCCESS,
    ),
    "a completion forgets the voids": Removal(
        machine._completed,
        "_with_voids(after, record)",
        "after",
        AMENDING._replace(operators=0),
        FALSE_SUCCESS,
    ),
    # Changing intents.
    "a held operation can be amended": Removal(
        machine.start,
        "OperationState.READY,",
        "OperationState.READY or not accepts(record, first.intent),",
        TWO_INTENTS,
        DUPLICATE,
    ),
    "another intent passes for the same once the operation is completed": Removal(
        machine.start, "(is_ready and amendable)", "amendable", TWO_INTENTS, FOREIGN_RESULT
    ),
    "a late receipt is stored under another intent": Removal(
        machine._late_commit,
        " and has_intent(after, owner.intent)",
        "",
        AMENDING_LIARS,
        FOREIGN_RESULT,
    ),
}


def finds(fault, cast):
    return any(found == fault for found, _ in Explorer(cast).search())


@pytest.mark.parametrize("removal", REMOVALS.values(), ids=REMOVALS)
def test_the_explorer_finds_a_fault_in_a_machine_where(monkeypatch, removal):
    removal.apply(monkeypatch)
    assert finds(removal.fault, removal.cast)


@pytest.mark.parametrize(
    ("carelessness", "cast", "fault"),
    [
        ("ignored_revisions", THREE_ATTEMPTS, DUPLICATE),
        ("hooks_ignore_intent", TWO_INTENTS, WRONGLY_READY),
        ("results_ignore_intent", TWO_INTENTS, FOREIGN_RESULT),
    ],
)
def test_the_explorer_finds_a_fault_if_reconcilers_skip_a_check(carelessness, cast, fault):
    assert finds(fault, cast._replace(**{carelessness: True}))


def test_the_explorer_finds_a_fault_if_hooks_with_an_intent_void_an_attempt_without(monkeypatch):
    def may_void(question, record):
        return question.may_find(record) and machine.may_void(record)

    monkeypatch.setattr(Question, "may_void", may_void)
    assert finds(DUPLICATE, ADDING_AN_INTENT._replace(operators=0))


def test_lying_operators_cause_a_foreign_result_only_when_a_guard_is_taken_away():
    assert not finds(FOREIGN_RESULT, AMENDING_LIARS)
