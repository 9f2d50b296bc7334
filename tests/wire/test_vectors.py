"""The shipped vectors and schema, and the files that version 1 wrote."""

import io
import json
from importlib.resources import files

import attrs
import pytest
from hypothesis import given
from jsonschema import Draft202012Validator

from recovery_evidence import (
    AttemptId,
    Cause,
    InterruptionKind,
    Outcome,
    TerminalCategory,
    decide,
    explain,
    testing,
    wire,
)
from tests.support import CLEAN, MAYBE, STORED, make_evidence

DATA = files("recovery_evidence.wire") / "data"
SCHEMA = json.loads((DATA / "schema.json").read_text())
VECTORS = json.loads((DATA / "vectors.json").read_text())
EVIDENCE_SCHEMA = Draft202012Validator(SCHEMA)
OUTCOME_SCHEMA = Draft202012Validator(SCHEMA | {"$ref": "#/$defs/outcome"})


def vectors(group):
    return pytest.mark.parametrize("vector", VECTORS[group], ids=lambda vector: vector["name"])


def check_refused(vector, load, schema):
    with pytest.raises(wire.WireError, match="^line 1: .*expected") as caught:
        load(vector["text"])
    assert caught.value.path == vector["path"]
    try:
        rejects = not schema.is_valid(json.loads(vector["text"]))
    except json.JSONDecodeError:
        rejects = False
    assert rejects is vector["schema_rejects"]


def test_the_json_schema_is_valid_and_the_vectors_cover_every_state():
    Draft202012Validator.check_schema(SCHEMA)
    assert {wire.loads(vector["text"]) for vector in VECTORS["valid"]} > set(testing.all_states())


@vectors("valid")
def test_each_valid_vector_gives_its_verdict_reasons_and_canonical_text(vector):
    evidence = wire.loads(vector["text"])
    expected = AttemptId(**vector["expected"]) if "expected" in vector else None
    assert decide(evidence, expected=expected).value == vector["verdict"]
    assert [reason.value for reason in explain(evidence, expected=expected)] == vector["reasons"]
    assert wire.dumps(evidence) == vector.get("canonical", vector["text"])
    assert list(wire.read(io.BytesIO(vector["text"].encode()))) == [evidence]
    EVIDENCE_SCHEMA.validate(json.loads(vector["text"].encode()))


@vectors("invalid")
def test_each_invalid_vector_is_refused_at_its_path(vector):
    check_refused(vector, wire.loads, EVIDENCE_SCHEMA)
    if vector["text"]:
        check_refused(vector, lambda t: list(wire.read(io.BytesIO(t.encode()))), EVIDENCE_SCHEMA)


@vectors("valid_outcomes")
def test_each_valid_outcome_vector_is_read_and_written_back_the_same(vector):
    assert wire.dumps(wire.loads_outcome(vector["text"])) == vector["text"]
    OUTCOME_SCHEMA.validate(json.loads(vector["text"]))


@vectors("invalid_outcomes")
def test_each_invalid_outcome_vector_is_refused_at_its_path(vector):
    check_refused(vector, wire.loads_outcome, OUTCOME_SCHEMA)


@given(testing.evidence(), testing.outcomes())
def test_whatever_we_write_fits_the_schema(evidence, outcome):
    EVIDENCE_SCHEMA.validate(wire.to_dict(evidence))
    OUTCOME_SCHEMA.validate(wire.to_dict(outcome))


def test_every_spelling_in_the_schema_is_read():
    for field in ("kind", "effect"):
        for spelling in SCHEMA["$defs"][field]["enum"]:
            evidence = wire.from_dict(wire.to_dict(make_evidence()) | {field: spelling})
            letters = spelling.lower().replace("-", "").replace("_", "")
            assert getattr(evidence, field).value.replace("_", "") == letters


def test_golden_files_of_version_1_open_whole_and_are_written_the_same():
    crash = InterruptionKind.RENDERER_CRASH
    attempt = AttemptId(
        operation="charge-17", number=2, scope="session-4", intent="sha256:" + "0a" * 32
    )
    first = Cause(name="TimeoutError", message="café \U0001f600\n", stack=("pay.py:12 in charge",))
    full = make_evidence(kind=crash, attempt=attempt, causes=(first, Cause(name="OSError")))
    lost = attrs.evolve(
        full, kind=InterruptionKind.UNKNOWN, cleanup=attrs.evolve(CLEAN, evidence_finalized=False)
    )
    records = [make_evidence(kind=crash, effect=MAYBE), full]
    outcomes = [
        Outcome(category=TerminalCategory.COMPLETED, attempt=attempt),
        Outcome(category=TerminalCategory.UNRESOLVED_DISAPPEARANCE, attempt=attempt, evidence=lost),
    ]
    for name, load, values in (
        ("evidence-v1.jsonl", wire.loads, records),
        ("outcomes-v1.jsonl", wire.loads_outcome, outcomes),
    ):
        lines = (STORED / name).read_text().splitlines()
        assert [load(line) for line in lines] == values
        assert [wire.dumps(value) for value in values] == lines
