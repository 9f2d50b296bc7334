"""pydantic models and `timedelta` as results."""

import dataclasses
import enum
import json
import math
import sys
from collections import deque
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID

import attrs
import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from recovery_evidence.recording import AlreadyCompletedError, Found, MemoryJournal
from tests.support import python
from tests.support.journals import COMPLETED, succeed

T = TypeVar("T")


class Charge(BaseModel):
    id: str
    total: Decimal = Decimal(1)


class Declined(BaseModel):
    reason: str


class Refund(BaseModel):
    """Has the same shape as a charge."""

    id: str
    total: Decimal = Decimal(1)


class Disputed(Charge):
    pass


class Nothing(BaseModel):
    """Accepts any object."""

    note: str = ""


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)
    at: datetime
    key: UUID
    wait: timedelta
    pair: tuple[int, Decimal]

    @pydantic.computed_field
    def day(self) -> date:
        return self.at.date()


class Aliased(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow")
    charge_id: str
    read: int = Field(0, validation_alias=pydantic.AliasPath("deep", 0))
    written: int = Field(0, serialization_alias="out")


class Wrapped(BaseModel):
    charge_id: str = Field(alias="chargeId")

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def check(cls, data, handler):
        return handler(data)


class OwnInit(BaseModel):
    charge_id: str = Field(alias="chargeId")

    def __init__(self, **fields):
        super().__init__(**fields)


class Page(BaseModel, Generic[T]):
    items: list[T]


class Card(BaseModel):
    kind: Literal["card"] = "card"


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


class Reading(BaseModel):
    value: float
    _request_id: str = ""


class Account(BaseModel):
    """Compares by its id alone, so a copy with a masked password equals it."""

    id: int
    password: Annotated[str, pydantic.PlainSerializer(lambda _: "***")]

    def __eq__(self, other):
        return self.id == other.id


class Status(enum.StrEnum):
    SKIPPED = "skipped"


class Loose(BaseModel):
    value: Any


@dataclasses.dataclass
class Invoice:
    outcome: "Charge | Declined | None"
    due_in: timedelta


@attrs.frozen
class Batch:
    outcomes: list[Charge | Refund]


class Row(NamedTuple):
    charge: Charge


class Summary(TypedDict):
    last: Charge


CHARGE, REFUND, DECLINED = Charge(id="a", total="1.10"), Refund(id="a"), Declined(reason="no")
STRICT = Strict(
    at=datetime(2026, 1, 2, tzinfo=UTC), key=UUID(int=7), wait=timedelta(1), pair=(1, Decimal(2))
)
HOUR = timedelta(hours=1)


def gate(journal, annotation, value, **options):
    def function(order):
        return value

    function.__annotations__ = {"return": annotation}
    return journal.once(str, **options)(function)


def replay(annotation, receipt):
    journal = MemoryJournal()
    succeed(journal.operation("17"), receipt)
    return gate(journal, annotation, "it ran")(17)


def store(annotation, value):
    journal = MemoryJournal()
    assert gate(journal, annotation, value)(17) is value
    assert journal.operation("17").state is COMPLETED
    return journal.operation("17").receipt


@pytest.mark.parametrize(
    ("annotation", "value", "receipt"),
    [
        (Charge, CHARGE, '{"id":"a","total":"1.10"}'),
        (Charge | None, None, "null"),
        (Charge | Declined, DECLINED, '{"reason":"no"}'),
        (Charge | Refund, REFUND, '{"__member__":"Refund","value":{"id":"a","total":"1"}}'),
        (timedelta, timedelta(seconds=90.5), '"90.500000"'),
        (timedelta, -timedelta.resolution, '"-0.000001"'),
        (timedelta, timedelta(0), '"0.000000"'),
    ],
)
def test_models_and_timedeltas_keep_the_form_that_journals_hold(annotation, value, receipt):
    assert (store(annotation, value), replay(annotation, receipt)) == (receipt, value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Strict, STRICT),
        (frozenset[Strict], frozenset([STRICT])),
        (Aliased, Aliased(chargeId="a", deep=[1], written=2, more=3)),
        (Wrapped, Wrapped(chargeId="a")),
        (OwnInit, OwnInit(chargeId="a")),
        (Page[Charge], Page[Charge](items=[CHARGE])),
        (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
        (list[Charge], [CHARGE]),
        (dict[int, Charge | Declined], {1: CHARGE, 2: DECLINED}),
        (tuple[Charge, timedelta], (CHARGE, HOUR)),
        (Row, Row(CHARGE)),
        (Summary, {"last": CHARGE}),
        (Invoice, Invoice(DECLINED, HOUR)),
        (Invoice, Invoice(None, HOUR)),
        (Batch, Batch([REFUND, CHARGE])),
        (Charge | Declined | None, None),
        (Charge | Disputed, Disputed(id="a")),
        (Nothing | Charge, CHARGE),
        (Charge | Nothing, Nothing()),
        (Charge | str, "a"),
        (Charge | Status, Status.SKIPPED),
        (Charge | str | Status, Status.SKIPPED),
        (Charge | dict[int, str], {1: "a"}),
        (Charge | bool | int, 1),
        (Charge | dict[str, Any], {"__member__": "Charge", "value": {"id": "a"}}),
        (Annotated[Charge | Refund, "a union inside a union"] | Declined, REFUND),
        (Charge | tuple[int, ...] | list[int], [1]),
        (Charge | Literal["skipped"], "skipped"),
        (Literal["skipped"] | Charge, CHARGE),
        (dict[str, str] | Declined, {"reason": "no"}),
        (dict[str, str] | Declined, DECLINED),
        (list[Charge] | list[Refund], []),
        (list[Charge] | list[Refund], [REFUND]),
        (list[Charge] | Declined, [CHARGE]),
        (Invoice | Charge, Invoice(CHARGE, HOUR)),
        (Annotated[Card | Cash, Field(discriminator="kind")], Cash()),
        (timedelta, timedelta.max),
        (timedelta, timedelta.min),
        (timedelta | None, HOUR),
        (timedelta | int, 3600),
        (str | timedelta, HOUR),
        (timedelta | str, "3600.000000"),
        (dict[timedelta, int], {HOUR: 1}),
    ],
)
def test_a_model_or_timedelta_replays_as_it_was_returned(annotation, value):
    replayed = replay(annotation, store(annotation, value))
    assert (replayed, type(replayed)) == (value, type(value))


def test_a_model_is_stored_though_it_has_a_nan_and_a_private_attribute():
    reading = Reading(value=math.nan)
    reading._request_id = "req_1"
    assert math.isnan(replay(Reading, store(Reading, reading)).value)


def test_a_model_with_a_private_attribute_is_stored_inside_a_named_tuple_or_a_deque():
    class Latest(NamedTuple):
        reading: Reading

    reading = Reading(value=1)
    reading._request_id = "req_1"
    assert store(Latest, Latest(reading)) == '[{"value":1.0}]'
    assert store(deque[Reading], deque([reading])) == '[{"value":1.0}]'


def test_a_model_whose_default_has_another_type_than_its_field_replays_with_that_default():
    class Fee(BaseModel):
        id: str
        percent: float = 0

    assert repr(replay(Fee, store(Fee, Fee(id="a")))) == "Fee(id='a', percent=0)"


def test_a_generic_model_that_was_made_without_its_parameter_is_stored():
    assert replay(Page[Charge], store(Page[Charge], Page(items=[CHARGE]))).items == [CHARGE]


def test_text_that_looks_like_a_huge_number_of_seconds_does_not_hang_a_union():
    """In a process of its own, since nothing can interrupt the arithmetic."""
    code = """
from datetime import timedelta
from recovery_evidence.recording import MemoryJournal

@MemoryJournal().once(str)
def book(trip) -> timedelta | str:
    return "1e9999999999"

assert book(1) == book(1) == "1e9999999999"
"""
    python("-c", code, check=True, timeout=30)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the `type` statement is new in 3.12")
def test_a_union_of_models_replays_from_behind_a_type_statement():
    names = {"Charge": Charge, "Refund": Refund}
    exec("type Either = Charge | Refund; type Lists = list[Charge] | list[Refund]", names)
    for annotation, value in [(names["Either"] | str, REFUND), (names["Lists"], [REFUND])]:
        assert replay(annotation, store(annotation, value)) == value


def test_the_base_class_of_all_models_is_refused_at_decoration():
    with pytest.raises(TypeError, match="^once: cannot store"):
        gate(MemoryJournal(), BaseModel, CHARGE)


def test_a_model_that_a_lookup_finds_is_stored():
    journal = MemoryJournal()

    @journal.once(str, find=lambda held, order: Found(DECLINED))
    def charge(order) -> Charge | Declined:
        raise ConnectionResetError

    assert charge(17) == charge(17) == DECLINED


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Charge, Disputed(id="secret")),
        (Account, Account(id=1, password="secret")),
        (list[Page[Account]], [Page[Account](items=[Account(id=1, password="secret")])]),
        (Charge, Refund(id="secret")),
        (Charge, {"id": "secret"}),
        (Charge, Charge.model_construct(id=["secret"])),
        (Charge | Declined, Refund(id="secret")),
        (Loose, Loose(value=date(2026, 1, 2))),
        (Any, CHARGE),
    ],
)
def test_a_model_that_would_come_back_different_is_not_stored(annotation, value, caplog, recwarn):
    assert store(annotation, value) is None
    assert "completes without its result" in caplog.text
    assert ("secret" in caplog.text, list(recwarn)) == (False, [])


@pytest.mark.parametrize("annotation", [Charge, Declined | Charge, Nothing | Charge | None])
def test_a_models_receipt_replays_after_it_has_gained_a_default_or_a_union(annotation):
    assert replay(annotation, '{"id":"a"}') == Charge(id="a")


def test_a_receipt_that_a_person_wrote_with_a_models_aliases_replays():
    assert replay(Aliased, '{"chargeId":"a","deep":[1]}') == Aliased(chargeId="a", deep=[1])


def test_a_models_receipt_replays_after_its_union_has_lost_the_other_member():
    assert replay(Refund, store(Charge | Refund, REFUND)) == REFUND


@pytest.mark.parametrize(
    ("annotation", "receipt"),
    [
        (Charge, '{"id":7}'),
        (Charge | Refund, '{"id":"a","total":"1"}'),
        (Charge | Nothing, '{"charge":"of an older shape"}'),
        (Charge | Declined, '{"__member__":"Refund","value":{"id":"a","total":"1"}}'),
        (Nothing, '{"__member__":"Refund","value":{"id":"a","total":"1"}}'),
        (Nothing | None, '{"__member__":"Refund","value":{"id":"a","total":"1"}}'),
        (timedelta, "true"),
    ],
)
def test_a_receipt_that_could_be_another_models_is_never_guessed_at(annotation, receipt):
    with pytest.raises(AlreadyCompletedError):
        replay(annotation, receipt)


def test_importing_recording_and_using_once_loads_neither_pydantic_nor_an_http_client():
    script = """
import datetime, json, sys
from recovery_evidence.recording import MemoryJournal

@MemoryJournal().once("wait-{order}")
def wait(order: int) -> datetime.timedelta | int:
    return datetime.timedelta(order)

assert wait(1) == wait(1)
print(json.dumps(list(sys.modules)))
"""
    loaded = set(json.loads(python("-c", script, check=True).stdout))
    clients = {"httpx", "httpx2", "requests", "urllib3", "aiohttp", "botocore", "http.client"}
    assert loaded & {"pydantic", "pydantic_core", *clients} == set()
