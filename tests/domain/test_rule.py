from unittest.mock import Mock

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recovery_evidence import (
    AttemptId,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    QuarantineReason,
    RetryDisposition,
    decide,
    explain,
    intent_digest,
    testing,
)
from tests.support import BEFORE, CLEAN, FACTS, MAYBE, NO_FACTS, QUARANTINE, SAFE, make_evidence

# Written from the contract. Columns: effect, closed, reclaimed, finalized, verdict, reasons.
TRUTH = """
before y y y safe
before y y n hold F
before y n y hold R
before y n n hold RF
before n y y hold C
before n y n hold CF
before n n y hold CR
before n n n hold CRF
maybe  y y y hold E
maybe  y y n hold EF
maybe  y n y hold ER
maybe  y n n hold ERF
maybe  n y y hold EC
maybe  n y n hold ECF
maybe  n n y hold ECR
maybe  n n n hold ECRF
"""
REASONS = {
    "E": "effect_may_have_committed",
    "C": "context_not_closed",
    "R": "resources_not_reclaimed",
    "F": "evidence_not_finalized",
}


def test_all_128_states_match_the_truth_table_and_8_are_safe():
    verdicts = {}
    for kind in InterruptionKind:
        for row in TRUTH.strip().splitlines():
            effect, *facts, verdict = row.split()[:5]
            evidence = InterruptionEvidence(
                kind=kind,
                effect={"before": BEFORE, "maybe": MAYBE}[effect],
                cleanup=CleanupFacts(**{n: f == "y" for n, f in zip(FACTS, facts, strict=True)}),
            )
            assert decide(evidence) is {"safe": SAFE, "hold": QUARANTINE}[verdict], evidence
            reasons = [REASONS[letter] for letter in "".join(row.split()[5:])]
            assert [reason.value for reason in explain(evidence)] == reasons
            assert evidence.recovery_complete is (facts == ["y", "y", "y"])
            verdicts[evidence] = decide(evidence)
    assert len(verdicts) == 128
    assert list(verdicts.values()).count(SAFE) == 8
    assert set(verdicts) == set(testing.all_states())


@given(testing.evidence(), st.sampled_from(ExternalEffectDisposition), testing.cleanup_facts())
def test_decide_is_safe_only_before_the_effect_and_with_all_three_facts(evidence, effect, cleanup):
    verdict = decide(attrs.evolve(evidence, effect=effect, cleanup=cleanup))
    assert verdict is (SAFE if (effect, cleanup) == (BEFORE, CLEAN) else QUARANTINE)


@given(testing.evidence(), st.sampled_from(FACTS))
def test_weakening_any_fact_never_makes_evidence_safe(evidence, fact):
    weaker = attrs.evolve(evidence.cleanup, **{fact: False})
    assert decide(attrs.evolve(evidence, cleanup=weaker)) is QUARANTINE
    assert decide(attrs.evolve(evidence, effect=MAYBE)) is QUARANTINE


@given(testing.evidence(), testing.evidence())
def test_kind_and_causes_never_change_the_verdict(evidence, other):
    changed = attrs.evolve(evidence, kind=other.kind, causes=other.causes)
    assert decide(changed) is decide(evidence)
    assert explain(changed) == explain(evidence)


@given(testing.evidence(verdict=SAFE), testing.attempt_ids())
def test_evidence_quarantines_if_any_part_of_the_expected_attempt_differs(evidence, attempt):
    evidence = attrs.evolve(evidence, attempt=attempt)
    assert decide(evidence, expected=attrs.evolve(attempt)) is SAFE
    others = {
        "operation": ["a", "b"],
        "number": [1, 2],
        "scope": [None, "", "a"],
        "intent": [None, intent_digest(b"a"), intent_digest(b"b")],
    }
    for field, values in others.items():
        for value in set(values) - {getattr(attempt, field)}:
            expected = attrs.evolve(attempt, **{field: value})
            assert decide(evidence, expected=expected) is QUARANTINE
            assert explain(evidence, expected=expected) == (QuarantineReason.ATTEMPT_MISMATCH,)


@given(testing.evidence(), st.none() | testing.attempt_ids(), st.booleans())
def test_explain_is_empty_exactly_when_safe(evidence, other, own):
    expected = evidence.attempt if own else other
    reasons = explain(evidence, expected=expected)
    assert (reasons == ()) is (decide(evidence, expected=expected) is SAFE)
    if own:
        assert QuarantineReason.ATTEMPT_MISMATCH not in reasons


def test_explain_lists_every_reason_in_order_with_its_own_remedy():
    worst = make_evidence(effect=MAYBE, cleanup=NO_FACTS)
    reasons = explain(worst, expected=AttemptId(operation="a", number=1))
    assert [reason.value for reason in reasons] == [*REASONS.values(), "attempt_mismatch"]
    assert len({reason.remedy for reason in reasons if reason.remedy.endswith(".")}) == 5


@pytest.mark.parametrize("verdict", RetryDisposition)
def test_a_verdict_has_no_truth_value(verdict):
    with pytest.raises(TypeError, match="^a verdict has no truth value.*SAFE_TO_RETRY`$"):
        bool(verdict)


@pytest.mark.parametrize("function", [decide, explain])
def test_decide_and_explain_refuse_objects_that_only_look_like_our_values(function):
    mock = Mock(spec=InterruptionEvidence, effect=BEFORE, cleanup=CLEAN)
    for fake in (mock, attrs.asdict(make_evidence()), None):
        message = f"^evidence: expected InterruptionEvidence, got {type(fake).__name__}$"
        with pytest.raises(TypeError, match=message):
            function(fake)
    with pytest.raises(TypeError, match="^expected: expected AttemptId, got Mock$"):
        function(make_evidence(), expected=Mock(spec=AttemptId))
