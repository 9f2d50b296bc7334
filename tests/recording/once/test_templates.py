"""Templates for `name` and `intent`."""

import dataclasses
import decimal
import enum
import itertools
import json
import sqlite3
from contextlib import closing, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial, wraps
from http import HTTPStatus
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock
from uuid import UUID

import attrs
import httpx
import msgspec
import pydantic
import pytest
import wrapt

from recovery_evidence.recording import IntentMismatchError, MemoryJournal, require_attempt
from tests.support import STORED

PINNED = json.loads((STORED / "templates-v1.json").read_text())


class Colour(enum.Enum):
    RED = "red"


class Holiday(enum.Enum):
    NEW_YEAR = date(2026, 1, 1)


class Odd(enum.Enum):
    NOTHING = None
    YES = True
    PAIR = (1, 2)


SPELLED = {each.__name__: each for each in (Colour, Holiday, HTTPStatus, Decimal, UUID, date)}


def identify(a, b="default", *more, **others) -> None:
    """Runs under `once`, and stores nothing."""


def stored(name, intent, *arguments, **keywords):
    """The name and the intent under which a journal records this call."""
    journal = MemoryJournal()
    journal.once(name, intent=intent)(identify)(*arguments, **keywords)
    [operation] = journal.operations()
    return operation.name, operation.history[0].id.intent


def name_of(template, *arguments, **keywords):
    return stored(template, None, *arguments, **keywords)[0]


def intent_of(*values):
    return stored(lambda *_: "name", "{a} {b}", *values)[1]


@pytest.mark.parametrize("case", PINNED["names"], ids=lambda case: ascii(case["name"]))
def test_a_name_template_renders_as_journals_have_stored_it(case):
    arguments = [eval(each, dict(SPELLED)) for each in case["arguments"]]
    if case["template"] == "{a}-{b}" and isinstance(arguments[0], (UUID, date)):
        # Such a field holds its separator. The refusal says how to keep the names that are stored.
        with pytest.raises(ValueError, match="runs into the '-'.*keep them with a function"):
            name_of(case["template"], *arguments)
        assert name_of(lambda a, b: f"{a}-{b}", *arguments) == case["name"]
    else:
        assert name_of(case["template"], *arguments) == case["name"]


@pytest.mark.parametrize("case", PINNED["intents"], ids=lambda case: case["digested"])
def test_an_intent_template_renders_as_journals_have_stored_it(case):
    arguments = [eval(each, dict(SPELLED)) for each in case["arguments"]]
    assert stored(lambda *_: "name", case["template"], *arguments)[1] == case["intent"]


def test_every_spelling_of_one_call_fills_a_template_alike():
    fill = partial(stored, "{a}:{b}", "{b} {a}")
    assert fill(1) == fill(a=1) == fill(1, "default") == fill(b="default", a=1, other=2)


def test_a_template_on_a_method_reads_self_and_nested_attributes():
    journal = MemoryJournal()

    class Till:
        shop = SimpleNamespace(id=3)

        @journal.once("{self.shop.id}/{order.id}")
        def charge(self, order) -> str:
            return require_attempt().id.operation

        @classmethod
        @journal.once("{cls.shop.id}/{day}")
        def close(cls, day, /) -> str:
            return require_attempt().id.operation

    assert (Till().charge(SimpleNamespace(id=7)), Till.close("monday")) == ("3/7", "3/monday")


def test_a_template_follows_the_parameters_that_a_wrapper_declares_for_itself():
    def work(session, order, note="") -> None: ...

    @wraps(work)
    def with_session(order, note=""):
        return work("session", order, note)

    journal = MemoryJournal()
    journal.once("charge-{order}", intent=None)(with_session)(17, "gift")
    assert [each.name for each in journal.operations()] == ["charge-17"]


def supplying(*first):
    """A decorator that passes these arguments before the caller's."""
    return lambda function: wraps(function)(lambda *rest, **more: function(*first, *rest, **more))


def supplying_with_wrapt(*first):
    return wrapt.decorator(lambda function, _, rest, more: function(*first, *rest, **more))


@pytest.mark.parametrize("decorator", [supplying, supplying_with_wrapt])
@pytest.mark.parametrize("options", [{"name": "{order}"}, {"name": max, "intent": "{order}"}])
def test_a_template_is_never_filled_from_arguments_that_a_decorator_has_shifted(decorator, options):
    journal = MemoryJournal()

    @journal.once(**options)
    @decorator("a session")
    def charge(session, order, cents=100) -> None: ...

    with pytest.raises(TypeError, match="which argument is 'order'.*may supply 'session'"):
        charge(17, 500)  # its name would be "500"
    assert list(journal.operations()) == []


def test_a_template_is_refused_under_a_decorator_that_keeps_an_argument_for_itself():
    def charge(order, cents=100) -> None: ...

    in_tenant = wraps(charge)(lambda tenant, *rest: charge(*rest))
    for function in (in_tenant, supplying()(in_tenant)):
        with pytest.raises(TypeError, match="takes 'tenant' where the function does not"):
            MemoryJournal().once("{order}")(function)


@pytest.mark.parametrize("decorator", [supplying, supplying_with_wrapt])
def test_a_template_works_under_a_decorator_whenever_no_argument_can_have_shifted(decorator):
    journal = MemoryJournal()

    class Till:
        @journal.once("{order}")
        @decorator()
        def charge(self, order, cents=100) -> None: ...

        @decorator()
        def refund(self, client, order, cents=100) -> None: ...

    refund = journal.once("r{order}", intent=None)(Till().refund)
    Till().charge(1)
    refund("a client", 2, 500)
    refund("a client", order=3)
    assert [each.name for each in journal.operations()] == ["1", "r2", "r3"]


@pytest.mark.parametrize("option", ["name", "intent"])
@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("charge", "expected a field"),
        ("", "expected a field"),
        ("{{a}}", "expected a field"),
        ("{a}{b}", "separator between {a} and {b}"),
        ("{a:03}", "{a} may have no format spec"),
        ("{a:{b}}", "{a} may have no format spec"),
        ("{a!r}", "{a} may have no format spec or conversion"),
        ("{a[0]}", "{a[0]} is neither"),
        ("{a.id()}", "{a.id()} is neither"),
        ("{a.}", "{a.} is neither"),
        ("{}", "{} is neither"),
        ("{0}", "{0} is neither"),
        ("{order.id}", "needs a parameter 'order'"),
        ("{more}", "needs a parameter 'more'"),
        ("{others.id}", "needs a parameter 'others'"),
        ("{a", "cannot read the template"),
    ],
)
def test_a_bad_template_is_refused_at_decoration(option, template, complaint):
    with pytest.raises(TypeError, match=f"^{option}: ") as caught:
        MemoryJournal().once(**{"name": "{a}", option: template})(identify)
    assert complaint in str(caught.value)


def test_a_template_is_refused_on_a_callable_whose_parameters_are_unknown():
    with pytest.raises(TypeError, match="^name: .*parameters"):
        MemoryJournal().once("{a}")(dict)


NEVER = [datetime(2026, 1, 2), object(), b"17", [1], Odd.PAIR, Mock(spec=UUID)]
ONLY_IN_INTENTS = [None, True, 1.5, Decimal(1), Odd.NOTHING, Odd.YES]


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        *[("name", value, TypeError) for value in NEVER + ONLY_IN_INTENTS],
        *[("intent", value, TypeError) for value in NEVER],
        ("name", "", ValueError),
        *[("intent", value, ValueError) for value in (float("nan"), Decimal("sNaN"), 1e999)],
    ],
)
def test_a_field_that_cannot_identify_a_call_is_refused_before_anything_runs(option, value, error):
    journal = MemoryJournal()
    charge = journal.once(**{"name": lambda order: "name", option: "charge-{order.id}"})
    with pytest.raises(error, match=f"^{option}: {{order.id}}"):
        charge(lambda order: pytest.fail("it ran"))(SimpleNamespace(id=value))
    assert list(journal.operations()) == []


def test_a_missing_attribute_is_reported_with_its_field():
    with pytest.raises(TypeError, match="^name: {a.idd} cannot be read"):
        name_of("{a.idd}", SimpleNamespace(id=1))


def test_a_call_that_does_not_fit_the_function_never_reaches_the_journal():
    journal = MemoryJournal()
    with pytest.raises(TypeError, match="'card'"):
        journal.once("{order}")(lambda order, card: None)(17)
    assert list(journal.operations()) == []


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (str, "a"),
        (int, [7]),
        (UUID, ["0" * 32]),
        (date, [2026, 1, 2]),
        (float, [1.5]),
        (Decimal, "2"),
    ],
)
def test_a_subclass_renders_as_its_base_type_and_none_of_its_methods_is_called(base, arguments):
    methods = "__str__ __repr__ __format__ __eq__ __len__ __bool__ __add__ __float__ __index__"
    overrides = dict.fromkeys([*methods.split(), "isoformat", "as_tuple"], lambda *_: 1 / 0)
    value, plain = type("Subclass", (base,), overrides)(*arguments), base(*arguments)
    assert intent_of(value) == intent_of(plain)
    if base not in (float, Decimal):
        assert name_of("{a}:{b}", value) == name_of("{a}:{b}", plain)


@pytest.mark.parametrize("separator", ["-", "--", "-0", "0", "0-0"])
@pytest.mark.parametrize(
    "values",
    [
        ["".join(each) for size in (1, 2, 3) for each in itertools.product("-0", repeat=size)],
        [-100, -10, -1, 0, 1, 10, 100, 101, 1001],
        [date(2026, 3, 1), 2026, "3-01-0x", "03-01-x", "x", "y", 1, 2, 3],
    ],
    ids=["text", "numbers", "dates"],
)
def test_two_different_calls_never_share_a_templates_name(separator, values):
    @MemoryJournal().once(f"{{a}}{separator}{{b}}")
    def echo(a, b):
        return [str(a), str(b)]

    accepted = 0
    for pair in itertools.product(values, repeat=2):
        with suppress(ValueError):
            assert echo(*pair) == list(map(str, pair))
            accepted += 1
    assert accepted >= len(values)


def test_text_that_holds_its_separator_is_refused_with_a_separator_that_would_do():
    with pytest.raises(ValueError, match="^name: {a} runs into the '-'.* such as '/'") as caught:
        name_of("{a}-{b}", "secret-x:y", "c")
    assert "secret" not in str(caught.value)
    assert name_of("{a}/{b}-end", "secret-x:y", "c-end") == "secret-x:y/c-end-end"


def test_intents_differ_whenever_their_fields_do():
    values = ["", " ", "a", "a ", '","', "1", 1, 10, -1, 0.1, 0, True, False, None, "null", "None"]
    values += [10**40, 10**40 + 1]
    with decimal.localcontext(prec=2):
        intents = [intent_of(*pair) for pair in itertools.product(values, repeat=2)]
    assert len(set(intents)) == len(intents)


def test_an_intent_template_replays_an_equal_amount_and_refuses_another():
    @MemoryJournal().once("charge-{order}", intent="{total}")
    def charge(order, total) -> str:
        return repr(total)

    assert charge(17, 10) == charge(17, 10.0) == charge(17, Decimal("10.00")) == "10"
    with pytest.raises(IntentMismatchError):
        charge(17, Decimal("10.01"))


@dataclasses.dataclass
class Card:
    token: str


class Address(pydantic.BaseModel):
    street: str


DATA = ["", b"a", 900, True, 1.5, Decimal(1), date(2026, 1, 2), time(9), timedelta(1), UUID(int=1)]
DATA += [Colour.RED, [], (1,), {"a": 1}, {1}, Card("a"), Address(street="a")]
DATA += [attrs.make_class("Line", [])(), msgspec.defstruct("Item", [])(), Path("a.pdf")]
DATA += [pydantic.SecretStr("a"), pydantic.HttpUrl("https://shop.test")]


@pytest.mark.parametrize("value", DATA, ids=lambda value: type(value).__name__)
def test_data_that_the_name_leaves_out_is_refused_before_anything_runs(value):
    journal = MemoryJournal()
    refund = journal.once("refund-{a}")(identify)
    for parameter, call in {
        "b": lambda: refund(17, value),
        "more": lambda: refund(17, None, value),
        "others": lambda: refund(17, card=value),
    }.items():
        with pytest.raises(TypeError, match=f"leaves out '{parameter}'.*an intent.*`intent=None`"):
            call()
    assert list(journal.operations()) == []


@pytest.mark.parametrize(
    ("value", "cure"), [(900, '"{b}"'), (Card("a"), '"{b.token}"'), ([1], "`intent_digest`")]
)
def test_the_refusal_suggests_an_intent_that_takes_the_value(value, cure):
    with pytest.raises(TypeError) as caught:
        MemoryJournal().once("refund-{a}")(identify)(17, value)
    assert cure in str(caught.value)


def test_a_client_a_session_self_and_a_default_are_no_data():
    @dataclasses.dataclass
    class Till:
        number: int

        @MemoryJournal().once("refund-{order}")
        def refund(self, order, *tools, reason="goodwill") -> str:
            return reason

    with httpx.Client() as client, closing(sqlite3.connect(":memory:")) as db:
        assert Till(1).refund(17, client, db, MagicMock(), None, print) == "goodwill"


@pytest.mark.parametrize(
    "options",
    [
        {"name": "{a}", "intent": None},
        {"name": "{a}", "intent": "{b}"},
        {"name": lambda a, b: "17"},
    ],
)
def test_data_may_stay_out_of_the_name_by_the_callers_choice(options):
    journal = MemoryJournal()
    journal.once(**options)(identify)(17, 900)
    assert [each.name for each in journal.operations()] == ["17"]


def test_an_intent_can_be_added_to_a_function_whose_operations_are_stored():
    def refund(order, cents) -> int:
        return cents

    journal = MemoryJournal()
    journal.once("refund-{order}", intent=None)(refund)(17, 100)
    assert journal.once("refund-{order}", intent="{cents}")(refund)(17, 100) == 100
    assert len(journal.operation("refund-17").history) == 1
