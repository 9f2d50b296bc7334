import copy
import pickle

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recovery_evidence import (
    AttemptId,
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    Outcome,
    QuarantineReason,
    RetryDisposition,
    TerminalCategory,
    intent_digest,
)
from tests.support import CLEAN, FACTS, make_evidence, python

ATTEMPT = AttemptId(operation="a", number=1)
CAUSE = Cause(name="E")
EVIDENCE = make_evidence()
OUTCOME = Outcome(category=TerminalCategory.STRUCTURED_FAILURE, evidence=EVIDENCE)
SAMPLES = [CLEAN, ATTEMPT, CAUSE, EVIDENCE, OUTCOME]


class Text(str):
    pass


@given(st.one_of([st.from_type(type(sample)) for sample in SAMPLES]))
def test_values_survive_pickle_and_copy(value):
    for twin in (
        pickle.loads(pickle.dumps(value)),
        copy.copy(value),
        copy.deepcopy(value),
        attrs.evolve(value),
    ):
        assert twin == value
        assert hash(twin) == hash(value)


@pytest.mark.parametrize("value", SAMPLES, ids=type)
def test_values_are_frozen_slotted_final_and_keyword_only(value):
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        setattr(value, attrs.fields(type(value))[0].name, None)
    assert not hasattr(value, "__dict__")
    with pytest.raises(TypeError, match="^Child cannot subclass a final class$"):
        type("Child", (type(value),), {})
    with pytest.raises(TypeError, match="positional"):
        type(value)(*attrs.astuple(value, recurse=False))


def test_values_work_in_a_match_statement():
    match EVIDENCE:
        case InterruptionEvidence(cleanup=CleanupFacts(context_closed=closed), kind=kind):
            assert (closed, kind) == (True, InterruptionKind.ERROR)
        case _:
            pytest.fail("no match")


def test_enum_values_are_the_lower_case_names():
    enums = InterruptionKind, ExternalEffectDisposition, RetryDisposition, QuarantineReason
    for cls in (*enums, TerminalCategory):
        assert [member.value for member in cls] == [member.name.lower() for member in cls]


@pytest.mark.parametrize(
    ("value", "field", "wrong", "expected"),
    [
        *[(CLEAN, fact, wrong, "bool") for fact in FACTS for wrong in (1, "true", None)],
        (ATTEMPT, "operation", 17, "str"),
        (ATTEMPT, "operation", Text("a"), "str"),
        (ATTEMPT, "number", True, "int"),
        (ATTEMPT, "number", 1.0, "int"),
        (ATTEMPT, "scope", b"a", "str"),
        (ATTEMPT, "intent", b"a", "str"),
        (CAUSE, "name", None, "str"),
        (CAUSE, "message", 0, "str"),
        (CAUSE, "stack", ["frame"], "tuple"),
        (EVIDENCE, "kind", "error", "InterruptionKind"),
        (EVIDENCE, "effect", "may_have_committed", "ExternalEffectDisposition"),
        (EVIDENCE, "cleanup", {}, "CleanupFacts"),
        (EVIDENCE, "attempt", "a", "AttemptId"),
        (EVIDENCE, "causes", [CAUSE], "tuple"),
        (OUTCOME, "category", "completed", "TerminalCategory"),
        (OUTCOME, "attempt", "a", "AttemptId"),
        (OUTCOME, "evidence", {}, "InterruptionEvidence"),
    ],
)
def test_a_wrong_type_is_a_type_error_that_names_the_field(value, field, wrong, expected):
    message = f"^{field}: expected {expected}, got {type(wrong).__name__}$"
    with pytest.raises(TypeError, match=message):
        attrs.evolve(value, **{field: wrong})


def test_a_wrong_type_inside_a_stack_or_causes_is_a_type_error():
    with pytest.raises(TypeError, match=r"^stack\[1\]: expected str, got int$"):
        Cause(name="E", stack=("frame", 2))
    with pytest.raises(TypeError, match="^causes: expected Cause, got OSError$"):
        make_evidence(causes=(CAUSE, OSError()))


@pytest.mark.parametrize(
    ("value", "field", "at", "past", "expected"),
    [
        (ATTEMPT, "operation", "x" * 256, "x" * 257, "1 to 256 characters, got 257"),
        (ATTEMPT, "operation", "x", "", "1 to 256 characters, got 0"),
        (ATTEMPT, "operation", "\U0001f600", "\ud83d\ude00", "Unicode text, got a lone surrogate"),
        (ATTEMPT, "number", 1, 0, "a number from 1 to 10000"),
        (ATTEMPT, "number", 10_000, 10_001, "a number from 1 to 10000"),
        (ATTEMPT, "scope", "x" * 256, "x" * 257, "0 to 256 characters, got 257"),
        (CAUSE, "name", "x" * 256, "x" * 257, "1 to 256 characters, got 257"),
        (CAUSE, "name", "x", "", "1 to 256 characters, got 0"),
        (CAUSE, "message", "x" * 1024, "x" * 1025, "0 to 1024 characters, got 1025"),
        (CAUSE, "stack", ("",) * 32, ("",) * 33, "at most 32 items, got 33"),
        (CAUSE, "stack", ("x" * 256,), ("x" * 257,), "0 to 256 characters, got 257"),
        (EVIDENCE, "causes", (CAUSE,) * 16, (CAUSE,) * 17, "at most 16 items, got 17"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_field_at_its_bound_is_accepted_and_one_past_it_is_refused(
    value, field, at, past, expected
):
    assert getattr(attrs.evolve(value, **{field: at}), field) == at
    with pytest.raises(ValueError, match=rf"^{field}(\[0\])?: expected {expected}$"):
        attrs.evolve(value, **{field: past})


@pytest.mark.parametrize(
    "intent",
    ["", "a" * 71, "sha512:" + "a" * 64]
    + ["sha256:" + tail for tail in ("a" * 63, "a" * 65, "A" * 64, "X" * 64, "a" * 63 + "\n")],
)
def test_an_intent_is_a_lower_case_sha256(intent):
    with pytest.raises(
        ValueError, match="^intent: expected 'sha256:' and 64 lowercase hex digits$"
    ):
        attrs.evolve(ATTEMPT, intent=intent)


def test_intent_digest_gives_the_published_sha256_of_abc():
    digest = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert attrs.evolve(ATTEMPT, intent=intent_digest(b"abc")).intent == digest
    with pytest.raises(TypeError, match="^data: expected bytes, got str$"):
        intent_digest("abc")


def test_validation_holds_under_python_o_and_with_attrs_validators_off():
    code = """
import attrs, recovery_evidence
attrs.validators.set_disabled(True)
recovery_evidence.CleanupFacts(context_closed="no", resources_reclaimed=1, evidence_finalized=1)
"""
    assert "TypeError: context_closed: expected bool" in python("-O", "-c", code).stderr
