import collections
import pickle

import attrs
import cattrs
import pytest
from hypothesis import given

from recovery_evidence import CleanupFacts, InterruptionEvidence, Outcome, testing, wire
from tests.support import CLEAN, make_evidence

RECORD = wire.dumps(make_evidence())
MIB = 1024 * 1024


@given(testing.evidence(), testing.outcomes())
def test_evidence_and_outcomes_come_back_equal_from_json(evidence, outcome):
    text = wire.dumps(evidence)
    assert text.isascii()
    assert wire.loads(text) == wire.from_dict(wire.to_dict(evidence)) == evidence
    assert wire.loads_outcome(wire.dumps(outcome)) == outcome
    assert wire.outcome_from_dict(wire.to_dict(outcome)) == outcome


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_loads_reads_any_usual_encoding(bom, encoding):
    assert wire.loads(f"{bom}\r\n{RECORD}\r\n".encode(encoding)) == make_evidence()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n" + RECORD.replace("true", "1", 1), "line 3: cleanup.context_closed: expected bool"),
        ('\n{\n"version" 1}', "line 3: expected JSON"),
        (f"{RECORD}\n\n{RECORD}", "line 3: expected nothing after the record"),
        (b"\n\n\n\n\xff", "line 5: expected UTF-8"),
        ("[" * 200_000, "line 1: expected a record, got JSON too deep"),
        ("9" * 5000, "line 1: expected a record, got JSON too deep or a number too long"),
        (RECORD.replace(":1", ":2"), "version: expected 1; a newer version needs a newer release"),
        (RECORD.replace("kind", "knid"), "kind: expected this key, but it is missing; knid: unk"),
        (RECORD.replace("{", '{"\\u001b[2J":0,', 1), '["\\u001b[2J"]: unknown key'),
        (RECORD.replace("error", "e" * 5000), '"' + "e" * 40 + '"...'),
    ],
    ids=range(10),
)
def test_a_wire_error_names_the_line_the_path_and_what_was_expected(text, message):
    with pytest.raises(wire.WireError) as caught:
        wire.loads(text)
    assert message in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_record_may_have_4_mib_and_no_more():
    at = RECORD.ljust(4 * MIB)
    assert wire.loads(at) == wire.loads(at.encode()) == make_evidence()
    for past in (at + " ", at.encode() + b" ", "\ufeff" + at[:-2]):
        with pytest.raises(wire.WireError, match="at most 4194304 bytes"):
            wire.loads(past)


def test_from_dict_neither_changes_its_input_nor_lets_it_invent_facts():
    data = wire.to_dict(make_evidence())
    assert wire.from_dict(data) == make_evidence()
    assert data["version"] == 1
    with pytest.raises(wire.WireError, match="^cleanup.context_closed: expected this key"):
        wire.from_dict(data | {"cleanup": collections.defaultdict(lambda: True)})


def test_wire_functions_refuse_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="expected InterruptionEvidence or Outcome"):
        wire.dumps(CLEAN)
    with pytest.raises(TypeError, match="expected str or bytes"):
        wire.loads(None)


@attrs.frozen
class Job:
    tries: int
    evidence: InterruptionEvidence | None
    facts: list[CleanupFacts]
    outcome: Outcome | None = None


@given(testing.evidence(), testing.outcomes())
def test_a_consumers_converter_is_strict_for_our_values_alone(evidence, outcome):
    converter = cattrs.Converter()
    wire.configure_converter(converter)
    job = Job(3, evidence, [CLEAN], outcome)
    data = converter.unstructure(job)
    assert data["evidence"] == wire.to_dict(evidence)
    assert converter.structure(data | {"tries": "3", "extra": 1}, Job) == job
    data["facts"][0]["context_closed"] = "false"
    with pytest.raises(cattrs.BaseValidationError) as caught:
        converter.structure(data, Job)
    assert caught.group_contains(wire.WireError, match="context_closed: expected bool")
