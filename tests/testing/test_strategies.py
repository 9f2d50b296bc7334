from random import Random

import hypothesis
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from recovery_evidence import (
    AttemptId,
    Cause,
    InterruptionKind,
    RetryDisposition,
    TerminalCategory,
    decide,
    testing,
)
from tests.support import BEFORE, CLEAN, MAYBE, QUARANTINE, SAFE, make_evidence, python

SEARCH = settings(max_examples=1000)
NO_SHRINKING = settings(SEARCH, phases=[Phase.generate])


def find(strategy, condition, settings):
    return hypothesis.find(strategy, condition, settings=settings, random=Random(0))


@given(testing.evidence(verdict=SAFE), testing.evidence(verdict=QUARANTINE))
def test_the_evidence_strategy_draws_the_verdict_asked_for(safe, held):
    assert (safe.effect, safe.cleanup) == (BEFORE, CLEAN)
    assert (held.effect, held.cleanup) != (BEFORE, CLEAN)


def test_the_evidence_strategy_refuses_a_verdict_of_another_type():
    with pytest.raises(TypeError, match="verdict"):
        testing.evidence(verdict="safe_to_retry")


@pytest.mark.parametrize(
    ("strategy", "measure", "target"),
    [
        *[(testing.evidence, decide, verdict) for verdict in RetryDisposition],
        *[(testing.outcomes, lambda o: o.category, category) for category in TerminalCategory],
        (testing.evidence, lambda e: len(e.causes), 16),
        (testing.attempt_ids, lambda a: len(a.operation), 256),
        (testing.attempt_ids, lambda a: len(a.scope or ""), 256),
        (testing.attempt_ids, lambda a: a.number, 10_000),
        (testing.causes, lambda c: len(c.name), 256),
        (testing.causes, lambda c: len(c.message or ""), 1024),
        (testing.causes, lambda c: len(c.stack), 32),
        (testing.causes, lambda c: max(map(len, c.stack), default=0), 256),
    ],
)
def test_strategies_reach_both_verdicts_and_the_bounds(strategy, measure, target):
    found = find(strategy(), lambda value: measure(value) == target, settings=NO_SHRINKING)
    assert measure(found) == target


def test_strategies_shrink_to_the_plainest_value():
    kind = InterruptionKind.RENDERER_CRASH
    found = find(testing.evidence(), lambda e: e.effect is MAYBE, settings=SEARCH)
    assert found == make_evidence(kind=kind, effect=MAYBE)
    found = find(testing.evidence(), lambda e: bool(e.causes and e.attempt), settings=SEARCH)
    assert (found.attempt, found.causes) == (AttemptId(operation="0", number=1), (Cause(name="0"),))


@given(st.from_type(RetryDisposition), st.from_type(InterruptionKind))
def test_from_type_works_for_enums(verdict, kind):
    assert (type(verdict), type(kind)) == (RetryDisposition, InterruptionKind)


@pytest.mark.parametrize("first", ["hypothesis", "recovery_evidence", "recovery_evidence.testing"])
def test_from_type_works_in_any_import_order(first):
    code = f"""
import {first}
from hypothesis import find, strategies as st
from recovery_evidence import AttemptId
print(find(st.from_type(AttemptId), lambda a: a.intent is not None).intent[:7])
"""
    result = python("-W", "error", "-c", code)
    assert (result.stdout, result.stderr) == ("sha256:\n", "")


def test_check_decision_passes_the_rule_and_catches_every_single_wrong_state():
    testing.check_decision(decide)
    assert len(testing.all_states()) == 128
    for state in testing.all_states():

        def wrong(evidence, state=state):
            return SAFE if (decide(evidence) is SAFE) != (evidence == state) else QUARANTINE

        with pytest.raises(AssertionError, match=f'(?s)Replay.*"kind":"{state.kind.value}"'):
            testing.check_decision(wrong)


@pytest.mark.parametrize("function", [lambda e: decide(e) is SAFE, lambda e: e.attempt.number])
def test_check_decision_refuses_other_answers_and_errors(function):
    with pytest.raises(AssertionError, match="expected RetryDisposition"):
        testing.check_decision(function)
