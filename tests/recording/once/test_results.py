"""A replay equals the first result, field by field and type by type, or the call was refused.

Wherever the annotation shows the problem, the refusal comes before anything runs.
"""

import dataclasses
import enum
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from collections.abc import Set as AbstractSet
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from pathlib import Path
from types import new_class
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypeVar
from uuid import UUID

import attrs
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typing_extensions import TypeAliasType, TypedDict

from recovery_evidence.recording import AlreadyCompletedError, MemoryJournal
from tests.support.journals import succeed

T = TypeVar("T")
UserId = NewType("UserId", int)
Json = int | list["Json"]
Tree = TypeAliasType("Tree", "int | list[Tree]")
Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Level = enum.Enum("Level", {"LOW": 1, "HIGH": 2})
Corner = enum.Enum("Corner", {"ORIGIN": (0, 0)})
Rate = enum.Enum("Rate", {"VAT": Decimal("0.19")})
NUMBERS = itertools.count()


@pydantic.dataclasses.dataclass
class Aliased:
    charge_id: str = pydantic.Field(alias="chargeId")


@dataclasses.dataclass
class NeedsMore:
    id: str
    key: dataclasses.InitVar[str]


@dataclasses.dataclass
class Fee:
    cents: int = dataclasses.field(default=0, compare=False, init=False)


@attrs.define
class Price:
    cents: int = attrs.field(eq=False, converter=lambda euros: euros * 100)


@dataclasses.dataclass
class Box(Generic[T]):
    item: T
    more: "list[Box[T]]" = dataclasses.field(default_factory=list)


def fee(cents):
    made = Fee()
    made.cents = cents
    return made


def model(**fields):
    return pydantic.create_model(f"Model{next(NUMBERS)}", **fields)


class Kind(NamedTuple):
    """An annotation, and the values that a function with it may return."""

    annotation: Any
    values: st.SearchStrategy


TEXT = st.text(max_size=3) | st.sampled_from(["17", "null", "2026-03-01", "1.5", "red", '"a"'])
KEYS = [
    Kind(str, TEXT),
    Kind(int, st.integers()),
    Kind(UserId, st.integers()),
    Kind(bool, st.booleans()),
    Kind(bytes, st.binary(max_size=3)),
    Kind(UUID, st.uuids()),
    Kind(date, st.dates()),
    Kind(timedelta, st.timedeltas()),
    Kind(Colour, st.sampled_from(Colour)),
]
LEAVES = [
    *KEYS,
    Kind(float, st.floats() | st.integers(-9, 9)),
    Kind(Decimal, st.decimals(allow_nan=False)),
    Kind(datetime, st.datetimes(timezones=st.sampled_from([None, UTC]))),
    Kind(Path, st.sampled_from([Path("a/b"), Path("17")])),
    Kind(Level, st.sampled_from(Level)),
    Kind(Literal["red", 17], st.sampled_from(["red", 17])),
    Kind(Annotated[Decimal, "euros"], st.integers().map(Decimal)),
    Kind(type(None), st.none()),
]
IN_MODELS = [each for each in LEAVES if each.annotation in (str, int, bool, UUID, date, Colour)]
# Whether these come back depends on the value, which only the function knows.
TREACHEROUS = [
    Kind(Fee, st.builds(fee, st.sampled_from([0, 30]))),
    Kind(Price, st.builds(Price, st.integers(0, 2))),
    Kind(Any, st.one_of(*(each.values for each in LEAVES), st.tuples(TEXT))),
    Kind(int, st.booleans() | TEXT),
    Kind(list[int], st.tuples(st.integers())),
    Kind(dict[str, int], st.builds(OrderedDict, a=st.integers())),
]
TODAY = {"init": False, "default_factory": date.today}
REFUSED = [
    model(key=(pydantic.SecretStr, ...)),
    model(lines=(Iterable[int], ...)),
    model(body=(bytes | str, ...)),
    model(key=(str, pydantic.Field(exclude=True))),
    model(corner=(Corner, ...)),
    model(day=(date, pydantic.Field(exclude=True, default_factory=date.today))),
    dataclasses.make_dataclass("Dated", [("day", date, dataclasses.field(**TODAY))]),
    attrs.make_class("Stamped", {"day": attrs.field(type=date, init=False, factory=date.today)}),
    *[Corner, Rate, Literal[b"a"], Aliased, NeedsMore, Json, Tree, object],
    *[Sequence[int], AbstractSet[int], Iterable[int], OrderedDict[int, int]],
    *[dict[tuple[int, int], int], dict[int | str, int], dict[Level, int]],
]


def record(make, fields):
    cls = make(f"Record{next(NUMBERS)}", {name: kind.annotation for name, kind in fields.items()})
    values = st.fixed_dictionaries({name: kind.values for name, kind in fields.items()})
    return Kind(cls, values.map(lambda each: cls(**each)))


def as_dataclass(name, fields):
    return dataclasses.make_dataclass(name, fields.items())


def as_attrs(name, fields):
    return attrs.make_class(name, {key: attrs.field(type=cls) for key, cls in fields.items()})


def as_named_tuple(name, fields):
    return new_class(
        name,
        (NamedTuple,),
        {},
        lambda body: body.update(__annotations__=fields, __module__=__name__),
    )


def as_model(_, fields):
    return model(**{key: (cls, ...) for key, cls in fields.items()})


def union(members):
    annotation = reduce(operator.or_, (each.annotation for each in members))
    return Kind(annotation, st.one_of(*(each.values for each in members)))


def few(kind):
    return st.lists(kind.values, max_size=2)


def fields_of(kinds):
    return st.dictionaries(st.sampled_from("ab"), kinds, min_size=1)


def around(inner):
    """The kinds that hold one of `inner`."""
    makers = st.sampled_from([as_dataclass, as_attrs, as_named_tuple, TypedDict])
    return st.one_of(
        inner.map(lambda it: Kind(list[it.annotation], few(it))),
        inner.map(lambda it: Kind(tuple[it.annotation, ...], few(it).map(tuple))),
        inner.map(lambda it: Kind(deque[it.annotation], few(it).map(deque))),
        inner.map(lambda it: Kind(tuple[it.annotation, str], st.tuples(it.values, TEXT))),
        st.builds(mapping, st.sampled_from(KEYS), inner),
        st.builds(record, makers, fields_of(inner)),
        st.builds(union, st.lists(inner, min_size=2, max_size=3)),
    )


def mapping(key, item):
    values = st.dictionaries(key.values, item.values, max_size=2)
    return Kind(dict[key.annotation, item.annotation], values)


def nested(leaves):
    return st.recursive(leaves, around, max_leaves=5)


STORABLE = st.one_of(
    st.sampled_from(LEAVES),
    st.sampled_from(KEYS).map(lambda it: Kind(set[it.annotation], few(it).map(set))),
    st.builds(record, st.just(as_model), fields_of(st.sampled_from(IN_MODELS))),
)


def dissected(value):
    """Every type and every field of the value, without asking any class's `==`."""
    if isinstance(value, dict):
        parts = sorted((dissected(each) for each in value.items()), key=repr)
    elif isinstance(value, set):
        parts = sorted(map(dissected, value), key=repr)
    elif isinstance(value, (list, tuple, deque)):
        parts = list(map(dissected, value))
    elif attrs.has(type(value)):
        parts = dissected(attrs.astuple(value, recurse=False))
    elif dataclasses.is_dataclass(value):
        parts = dissected([getattr(value, each.name) for each in dataclasses.fields(value)])
    elif isinstance(value, pydantic.BaseModel):
        parts = dissected(vars(value))
    else:
        parts = value.isoformat() if isinstance(value, datetime) else repr(value)
    return type(value), parts


def gate(journal, annotation, work):
    def function(order, work=work):  # in a closure, other work would make it another function
        return work()

    function.__annotations__ = {"return": annotation}
    return journal.once(str)(function)


def never():
    pytest.fail("it ran")


def replay_of(annotation, value, later=...):
    """The replay, under a `later` annotation if there is one."""
    journal = MemoryJournal()
    assert gate(journal, annotation, lambda: value)(17) is value
    return gate(journal, annotation if later is ... else later, never)(17)


@pytest.mark.large
@given(nested(STORABLE), st.data())
def test_a_value_of_any_documented_type_replays_the_same(kind, data):
    value = data.draw(kind.values)
    assert dissected(replay_of(kind.annotation, value)) == dissected(value)


@given(nested(STORABLE | st.sampled_from(TREACHEROUS)), st.data())
def test_a_replay_is_the_first_result_or_is_refused(kind, data):
    value = data.draw(kind.values)
    try:
        assert dissected(replay_of(kind.annotation, value)) == dissected(value)
    except AlreadyCompletedError as refusal:
        assert refusal.receipt is None  # noqa: PT017


@pytest.mark.large
@given(nested(st.sampled_from(REFUSED).map(lambda each: Kind(each, st.nothing()))))
def test_an_annotation_that_shows_the_problem_at_any_depth_is_refused_before_anything_runs(kind):
    with pytest.raises(TypeError, match="^once: cannot"):
        gate(MemoryJournal(), kind.annotation, never)(17)


@pytest.mark.parametrize("annotation", REFUSED, ids=str)
def test_each_such_annotation_is_refused(annotation):
    with pytest.raises(TypeError, match="^once: cannot"):
        gate(MemoryJournal(), annotation, never)(17)


@pytest.mark.parametrize(("annotation", "value"), [(Fee, fee(30)), (Price, Price(1))])
def test_a_field_that_equality_leaves_out_still_has_to_come_back(annotation, value):
    with pytest.raises(AlreadyCompletedError):
        replay_of(annotation, value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, 0),
        (bytes | str, b"hi"),
        (date | datetime, datetime(2026, 3, 1)),
        (TypedDict("Paid", {"id": str}) | TypedDict("Declined", {"why": str}), {"why": "no"}),
        (Box[Decimal], Box(Decimal(1), [Box(Decimal(2))])),
    ],
)
def test_a_value_that_json_alone_would_blur_replays_the_same(annotation, value):
    assert dissected(replay_of(annotation, value)) == dissected(value)


def test_a_function_that_promises_none_gives_none_to_its_first_caller_too():
    assert gate(MemoryJournal(), None, lambda: "ch_1")(17) is None


@pytest.mark.parametrize("text", ["ch_1", "17", "null", '"a"', ""])
@pytest.mark.parametrize("other", [Any, str | int])
def test_text_replays_the_same_after_str_is_added_or_removed(text, other):
    assert replay_of(other, text, later=str) == replay_of(str, text, later=other) == text


@pytest.mark.parametrize(
    ("annotation", "value", "later"),
    [(Any, 17, str), (str, "17", int), (str, "17", Decimal), (str, "ch_1", None), (int, 1, None)],
)
def test_a_result_never_changes_its_type_when_str_or_none_comes_or_goes(annotation, value, later):
    with pytest.raises(AlreadyCompletedError):
        replay_of(annotation, value, later)


@pytest.mark.parametrize(
    ("annotation", "receipt", "value"),
    [
        (str, "17", "17"),
        (str, '"ch_1"', '"ch_1"'),
        (Any, "17", 17),
        (None, "ch_1", None),
        (float, "1", 1.0),
        (Decimal | str, '"1.5"', "1.5"),
        (bytes | str, '"Xkq"', "Xkq"),
        (timedelta | str, '{"__member__":"timedelta","value":"1.000000"}', timedelta(seconds=1)),
        (bytes | str, '{"__member__":"str","value":"a"}', "a"),
    ],
)
def test_a_receipt_of_unknown_form_reads_by_the_annotation(annotation, receipt, value):
    journal = MemoryJournal()
    succeed(journal.operation("17"), receipt)
    assert dissected(gate(journal, annotation, never)(17)) == dissected(value)
