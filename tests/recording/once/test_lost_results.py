"""A completed operation whose result is missing or of an older shape is no dead end."""

import asyncio
import json
import re
import time
from datetime import timedelta

import pytest

from recovery_evidence.recording import AlreadyCompletedError, Found, StateConflictError
from tests.support.journals import COMPLETED, Worker, fail, resolve, succeed


def prune(journal, operation):
    succeed(operation, "[1]")
    time.sleep(0.002)
    assert journal.prune(timedelta(0)) == 1


def resolve_without_a_receipt(journal, operation):
    fail(operation, marked=True)
    resolve(operation, committed=True)


def store_an_older_shape(journal, operation):
    succeed(operation, '{"id": 1}')


each_loss = pytest.mark.parametrize(
    "lose", [prune, resolve_without_a_receipt, store_an_older_shape]
)


def never(*_):
    pytest.fail("this must not be called")


def gated(journal, **hooks):
    @journal.once(lambda order: f"charge-{order}", **hooks)
    def charge(order: int) -> list[int]:
        never()

    return charge


@each_loss
def test_once_asks_find_for_a_lost_result_and_stores_nothing(journal, operation, lose):
    lose(journal, operation)
    before = operation.snapshot()
    charge = gated(journal, find=lambda done, order: Found([done, order]), void=never)
    assert charge(17) == [before, 17]
    assert operation.snapshot() == before


def test_an_async_function_awaits_find_for_a_lost_result(journal, operation):
    async def find(done):
        await asyncio.sleep(0)
        return Found([1])

    @journal.once(lambda: "charge-17", find=find)
    async def charge() -> list[int]:
        never()

    resolve_without_a_receipt(journal, operation)
    assert asyncio.run(charge()) == [1]


@pytest.mark.parametrize("find", [None, lambda *_: None, lambda *_: 1 / 0, lambda *_: [1]])
def test_a_lost_result_that_find_does_not_give_is_already_completed(journal, operation, find):
    store_an_older_shape(journal, operation)
    with pytest.raises(AlreadyCompletedError) as caught:
        gated(journal, find=find)(17)
    assert (caught.value.receipt, operation.state) == ('{"id": 1}', COMPLETED)
    assert "does not fit the function's return type" in caught.value.__notes__[-1]


def test_a_missing_result_names_the_ways_to_supply_it(journal, operation):
    def find_charge(*_):
        return json.loads("not JSON")

    resolve_without_a_receipt(journal, operation)
    with pytest.raises(AlreadyCompletedError) as caught:
        gated(journal, find=find_charge)(17)
    of_the_hook, of_the_result = caught.value.__notes__
    assert of_the_hook.startswith("Reconciling failed too: JSONDecodeError at ")
    assert re.search("^No result is stored.*`recovery-evidence receipt`.*`find`", of_the_result)


def test_a_usable_result_is_replayed_without_find(journal, operation):
    succeed(operation, "[1]")
    assert gated(journal, find=never)(17) == [1]


@each_loss
def test_a_corrected_receipt_is_replayed_and_the_old_one_stays_in_the_history(
    journal, operation, lose
):
    lose(journal, operation)
    before = operation.snapshot()
    operation.correct_receipt("[7]", note="from the dashboard", revision=before.revision)
    assert (gated(journal)(17), operation.state) == ([7], COMPLETED)
    note = operation.history[-1].notes[-1]
    old = f"the receipt was: {before.receipt}" if before.receipt else "there was no receipt"
    assert (note.event, note.text) == ("receipt_corrected", f"from the dashboard ({old})")


@pytest.mark.parametrize(
    "prepare",
    [repr, Worker, lambda each: fail(each, marked=True), lambda each: each.withdraw()],
    ids=["ready", "running", "quarantined", "withdrawn"],
)
def test_only_a_completed_operations_receipt_can_be_corrected(operation, prepare):
    prepare(operation)
    before = operation.snapshot()
    with pytest.raises(StateConflictError, match=f"is {before.state.value}, not completed"):
        operation.correct_receipt("r", note="")
    assert operation.snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"text": None}, TypeError),
        ({"text": "r" * 262_145}, ValueError),
        ({"note": "n" * 1025}, ValueError),
        ({"revision": "0-0"}, StateConflictError),
    ],
)
def test_a_bad_or_stale_correction_leaves_the_receipt(operation, arguments, error):
    succeed(operation, "old")
    with pytest.raises(error):
        operation.correct_receipt(**{"text": "new", "note": ""} | arguments)
    assert operation.receipt == "old"
