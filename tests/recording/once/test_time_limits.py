"""A queue's time limit that lands while `once` converts a result."""

import asyncio
from dataclasses import dataclass

import cattrs
import pydantic
import pytest

from recovery_evidence.recording import Found, MemoryJournal, manual
from tests.support.journals import COMPLETED


class SoftLimit(Exception):
    """Like Celery's soft time limit, which is an `Exception`."""


class HardLimit(BaseException):
    """Like Dramatiq's time limit, which is not an `Exception`."""


@dataclass
class Charge:
    cents: int


@pytest.fixture(params=[SoftLimit, HardLimit, KeyboardInterrupt])
def limit(request):
    return request.param()


@pytest.fixture
def script():
    """What the next conversions of a number raise, in order. None lets one pass."""
    return []


def follow(script, value):
    if script and (error := script.pop(0)):
        raise error
    return value


@pytest.fixture(params=["sync", "async"])
def gate(request, script):
    """Gives a journal, and a plain function that makes one `once` call in it."""
    converter = cattrs.Converter()
    converter.register_unstructure_hook(int, lambda number: follow(script, number))
    converter.register_structure_hook(int, lambda number, _: follow(script, number))

    def gate(*watchers, work=lambda: Charge(7), **options):
        journal = MemoryJournal()
        once = journal.once(lambda: "charge", *watchers, converter=converter, **options)

        @once
        def charge() -> Charge:
            return work()

        @once
        async def acharge() -> Charge:
            return work()

        call = charge if request.param == "sync" else lambda: asyncio.run(acharge())
        return journal.operation("charge"), call

    return gate


def lose_the_reply():
    raise ConnectionResetError


def assert_raises_itself(limit, call):
    with pytest.raises(type(limit)) as caught:
        call()
    assert caught.value is limit


@pytest.mark.parametrize("passes", [0, 1], ids=["while writing", "while checking"])
@pytest.mark.parametrize("source", ["the function", "a lookup"])
def test_a_time_limit_in_the_converter_reaches_the_caller_once_the_result_is_stored(
    gate, script, limit, passes, source
):
    found = {"work": lose_the_reply, "find": lambda held: Found(Charge(7))}
    operation, charge = gate(**found if source == "a lookup" else {})
    script += [*[None] * passes, limit]
    assert_raises_itself(limit, charge)
    assert (operation.state, operation.receipt, charge()) == (COMPLETED, '{"cents":7}', Charge(7))


def test_a_time_limit_during_a_replay_reaches_the_caller(gate, script, limit):
    _, charge = gate()
    charge()
    script.append(limit)
    assert_raises_itself(limit, charge)
    assert charge() == Charge(7)


@pytest.mark.parametrize("second", [ValueError(), KeyboardInterrupt()], ids=repr)
def test_the_work_counts_as_done_whatever_follows_a_time_limit(gate, script, limit, second):
    operation, charge = gate(manual)
    script += [limit, second]
    assert_raises_itself(limit, charge)
    assert (operation.state, operation.receipt) == (COMPLETED, None)


@pytest.mark.parametrize("position", range(6))
def test_a_time_limit_inside_a_union_of_models_never_picks_the_wrong_one(script, position):
    class Paid(pydantic.BaseModel):
        id: str

        @pydantic.field_serializer("id")
        def write(self, value):
            return follow(script, value)

        @pydantic.field_validator("id")
        @classmethod
        def read(cls, value):
            return follow(script, value)

    class Refunded(pydantic.BaseModel):
        id: str

    paid, limit = Paid(id="a"), SoftLimit()

    @MemoryJournal().once("{order}")
    def charge(order) -> Refunded | Paid:
        return paid

    script += [*[None] * position, limit]
    assert_raises_itself(limit, lambda: charge(17))
    assert charge(17) == paid
