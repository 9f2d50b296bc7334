"""Our values in other libraries' models. The shipped vectors say what has to be refused."""

import json
from importlib.resources import files
from typing import Annotated

import fastapi
import msgspec
import pydantic
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from jsonschema import Draft202012Validator

from recovery_evidence import InterruptionEvidence, decide, testing, wire
from recovery_evidence.adapters.pydantic import Evidence, Outcome
from tests.support import SAFE, make_evidence, python
from tests.support.docs import run_block

VECTORS = json.loads((files("recovery_evidence.wire") / "data" / "vectors.json").read_text())
GROUPS = {"evidence": ("valid", "invalid"), "outcome": ("valid_outcomes", "invalid_outcomes")}
# Their only fault is a repeated key, of which a JSON parser keeps the last.
UNSEEN = {"repeated effect", "repeated fact", "of keys repeated as often, the first in the text"}
each_field = pytest.mark.parametrize("field", GROUPS)


class Report(pydantic.BaseModel):
    tries: int = 0
    evidence: Evidence | None = None
    outcome: Outcome | None = None


def valid(field):
    """Each text, as it would be inside another document, with its canonical form."""
    for vector in VECTORS[GROUPS[field][0]]:
        yield vector["text"].lstrip("\ufeff"), json.loads(vector.get("canonical", vector["text"]))


def invalid(field):
    return VECTORS[GROUPS[field][1]]


@pytest.fixture(scope="module")
def client():
    app = fastapi.FastAPI()

    @app.post("/report")
    def report(report: Report) -> Report:
        return report

    @app.post("/evidence")
    def evidence(body: Annotated[Evidence, fastapi.Body()]) -> Evidence:
        assert type(body) is InterruptionEvidence
        return body

    @app.post("/outcome")
    def outcome(body: Annotated[Outcome, fastapi.Body()]) -> Outcome:
        return body

    headers = {"content-type": "application/json"}
    with TestClient(app, headers=headers, raise_server_exceptions=False) as client:
        yield client


@given(testing.evidence(), testing.outcomes())
def test_a_pydantic_model_holds_our_values_and_writes_the_wire_form(evidence, outcome):
    report = Report(tries="3", evidence=evidence, outcome=outcome)
    assert (report.tries, report.evidence, report.outcome) == (3, evidence, outcome)
    data = {"tries": 3, "evidence": wire.to_dict(evidence), "outcome": wire.to_dict(outcome)}
    assert report.model_dump() == json.loads(report.model_dump_json()) == data
    assert Report.model_validate(data, strict=True) == report
    assert Report.model_validate_json(report.model_dump_json()) == report


@pytest.mark.filterwarnings("error")
def test_the_pydantic_types_work_in_containers_and_unions():
    adapter, values = pydantic.TypeAdapter(list[Evidence | str]), [make_evidence(), "none"]
    assert adapter.validate_json(adapter.dump_json(values)) == values


def test_a_pydantic_field_does_not_mix_up_evidence_and_outcomes():
    with pytest.raises(pydantic.ValidationError, match="got InterruptionEvidence"):
        Report(outcome=make_evidence())


@each_field
def test_pydantic_refuses_what_the_wire_refuses_but_for_repeated_keys(field):
    accepted = set()
    for vector in invalid(field):
        try:
            Report.model_validate_json(f'{{"{field}":{vector["text"]}}}')
            accepted.add(vector["name"])
        except pydantic.ValidationError as refusal:
            [error] = json.loads(refusal.json(include_input=False))
            if error["type"] != "json_invalid" and "repeated" not in vector["name"]:
                assert error["loc"] == [field]
                assert error["msg"].startswith(vector["path"])
    assert accepted == (UNSEEN if field == "evidence" else set())


@each_field
def test_fastapi_reads_each_valid_vector_and_answers_with_its_canonical_form(client, field):
    for text, canonical in valid(field):
        assert client.post(f"/{field}", content=text).json() == canonical
    assert client.post("/report", json={field: canonical}).json()[field] == canonical


@each_field
def test_fastapi_refuses_what_the_wire_refuses_but_for_repeated_keys(client, field):
    for vector in invalid(field):
        # FastAPI's own refusal quotes the input, and it cannot encode a lone surrogate.
        statuses = (422, 500) if vector["name"] == "lone surrogate" else (422,)
        if vector["name"] not in UNSEEN:
            assert client.post(f"/{field}", content=vector["text"]).status_code in statuses, vector


@each_field
def test_the_openapi_page_has_the_shipped_schema(client, field):
    page = client.get("/openapi.json").json()
    post = page["paths"][f"/{field}"]["post"]
    schemas = [
        post["requestBody"]["content"]["application/json"]["schema"],
        post["responses"]["200"]["content"]["application/json"]["schema"],
        *(
            model["properties"][field]
            for name, model in page["components"]["schemas"].items()
            if name.startswith("Report")
        ),
    ]
    assert len(schemas) >= 3
    for schema in schemas:
        Draft202012Validator.check_schema(schema)
        fits = Draft202012Validator(schema).is_valid
        assert all(fits(json.loads(text)) for text, _ in valid(field))
        assert not any(fits(json.loads(v["text"])) for v in invalid(field) if v["schema_rejects"])


def test_importing_the_pydantic_adapter_without_pydantic_names_the_extra():
    code = "import sys; sys.modules['pydantic_core'] = None\n"
    result = python("-c", code + "import recovery_evidence.adapters.pydantic")
    assert "recovery-evidence[pydantic]" in result.stderr


def test_msgspec_without_the_recipe_reads_an_invalid_record_as_safe():
    """The manual warns of this."""
    record = wire.to_dict(make_evidence()) | {"version": 2}
    record["cleanup"]["lock_released"] = False
    assert decide(msgspec.json.decode(json.dumps(record), type=InterruptionEvidence)) is SAFE


def test_the_manuals_msgspec_recipe_refuses_all_that_the_wire_does():
    names = {"wire": wire, "evidence": make_evidence()}
    run_block("guide/json.md", "msgspec", names)

    def read(text):
        return msgspec.json.decode(f'{{"raw":{text}}}', type=names["Message"]).evidence

    for text, canonical in valid("evidence"):
        assert wire.to_dict(read(text)) == canonical
    for vector in invalid("evidence"):
        with pytest.raises((wire.WireError, msgspec.DecodeError)):
            read(vector["text"])
