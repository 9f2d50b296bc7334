"""The laws run over every observation: labels matter only by being equal, clean or absent."""

import pickle
from itertools import product

import attrs
import pytest

from recovery_evidence import (
    AttemptId,
    Cause,
    Interrupted,
    InterruptionKind,
    Outcome,
    TerminalCategory,
    classify,
    decide,
)
from recovery_evidence.testing import all_states
from tests.support import BEFORE, CLEAN, MAYBE, QUARANTINE, make_evidence

COMPLETED, FAILURE, INJECTED, OBSERVED, VANISHED = TerminalCategory
ATTEMPT = AttemptId(operation="job", number=3, scope="s")
CAUSES = (Cause(name="First"), Cause(name="Second"))
LABELS = (None, "clean", "SIGKILL", "X")
PLAIN = {"attempt": None, "report": None, "observed": "X", "effect": BEFORE, "cleanup": CLEAN}


@pytest.fixture
def everything():
    rows = []
    for report, observed, announced, failed, causes, state in product(
        (None, "success", "failure"), LABELS, LABELS, (False, True), ((), CAUSES), all_states()
    ):
        seen = dict(report=report, observed=observed, announced=announced, observer_failed=failed)  # noqa: C408
        given = attrs.evolve(state, attempt=ATTEMPT, causes=causes)
        rows.append((seen, given, classify(**seen, **attrs.asdict(given, recurse=False))))
    return rows


def categories_that_fit(report, observed, announced, observer_failed):
    """The contract's table, each row on its own."""
    watched = not observer_failed and report != "failure" and observed is not None
    completed = watched and report == "success" and observed == "clean"
    injected = watched and observed == announced != "clean"
    rows = {
        COMPLETED: completed,
        FAILURE: report == "failure" and not observer_failed,
        INJECTED: injected,
        OBSERVED: watched and not completed and not injected,
        VANISHED: observer_failed or (report != "failure" and observed is None),
    }
    return [category for category, fits in rows.items() if fits]


def test_every_observation_has_exactly_one_category(everything):
    for seen, _, outcome in everything:
        assert categories_that_fit(**seen) == [outcome.category], seen
    assert {outcome.category for *_, outcome in everything} == set(TerminalCategory)


def test_a_disappearance_is_never_safe_and_has_no_invented_cause(everything):
    for _, given, outcome in everything:
        if outcome.category is VANISHED:
            assert decide(outcome.evidence) is QUARANTINE
            assert outcome.evidence.kind is InterruptionKind.UNKNOWN
            assert outcome.evidence.causes == given.causes
            assert outcome.evidence.cleanup == attrs.evolve(given.cleanup, evidence_finalized=False)


def test_an_injected_termination_counts_only_if_announced_and_matching(everything):
    labels = {(s["announced"], s["observed"]) for s, _, o in everything if o.category is INJECTED}
    assert labels == {("SIGKILL", "SIGKILL"), ("X", "X")}


def test_classify_keeps_the_attempt_and_causes_and_never_makes_a_fact_true(everything):
    for seen, given, outcome in everything:
        assert outcome.attempt == ATTEMPT
        if outcome.category is not COMPLETED:
            effect = MAYBE if seen["report"] == "success" else given.effect
            assert (outcome.evidence.attempt, outcome.evidence.effect) == (ATTEMPT, effect)
            if outcome.category is not VANISHED:
                assert outcome.evidence == attrs.evolve(given, effect=effect)


def test_classify_defaults_to_an_unknown_kind_and_no_causes():
    evidence = make_evidence(kind=InterruptionKind.UNKNOWN)
    assert classify(**PLAIN) == Outcome(category=OBSERVED, evidence=evidence)


@pytest.mark.parametrize(
    ("category", "evidence", "expected"),
    [
        (COMPLETED, make_evidence(), "none, as the attempt completed"),
        *[
            (category, None, "some, as the attempt did not complete")
            for category in (FAILURE, INJECTED, OBSERVED, VANISHED)
        ],
        (OBSERVED, make_evidence(attempt=ATTEMPT), "the same attempt as the outcome's"),
        *[
            (VANISHED, make_evidence(**changes), "it unfinalized and of kind unknown")
            for changes in (
                {"kind": InterruptionKind.UNKNOWN},
                {"cleanup": attrs.evolve(CLEAN, evidence_finalized=False)},
            )
        ],
    ],
)
def test_an_outcome_refuses_evidence_that_contradicts_its_category_or_attempt(
    category, evidence, expected
):
    with pytest.raises(ValueError, match=f"^evidence: expected {expected}$"):
        Outcome(category=category, evidence=evidence)


@pytest.mark.parametrize(
    ("field", "value", "error", "expected"),
    [
        ("report", "done", ValueError, "'success', 'failure' or None"),
        ("report", True, TypeError, "str, got bool"),
        ("observed", -9, TypeError, "str, got int"),
        ("announced", "", ValueError, "1 to 256 characters, got 0"),
        ("observer_failed", None, TypeError, "bool, got NoneType"),
    ],
)
def test_classify_refuses_a_bad_argument(field, value, error, expected):
    with pytest.raises(error, match=f"^{field}: expected {expected}$"):
        classify(**PLAIN | {field: value})


def test_interrupted_carries_its_evidence_through_a_pickle_and_takes_nothing_else():
    evidence = make_evidence()
    error = Interrupted(evidence)
    assert (error.args, pickle.loads(pickle.dumps(error)).evidence) == ((evidence,), evidence)
    with pytest.raises(TypeError, match="^evidence: expected InterruptionEvidence"):
        Interrupted("safe")
