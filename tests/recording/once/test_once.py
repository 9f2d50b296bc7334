"""`once`, for sync and async functions, on every journal."""

import asyncio
import dataclasses
import datetime
import enum
import http
import inspect
import math
import pickle
import socket
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import wraps
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import attrs
import cattrs
import pytest

from recovery_evidence import InterruptionEvidence, intent_digest
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptSealedError,
    Found,
    IntentMismatchError,
    JournalError,
    MemoryJournal,
    QuarantinedError,
    SqliteJournal,
    current_attempt,
    manual,
    require_attempt,
)
from tests.support import make_evidence
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    SHORT,
    Worker,
    events,
    fail,
    outwait,
    recover,
    succeed,
)


@attrs.frozen
class Charge:
    id: str
    cents: int


@attrs.frozen
class Declined(Charge):
    reason: str


@dataclasses.dataclass(eq=False)
class Reading:
    values: list[float]


@dataclasses.dataclass
class Invoice:
    charges: list[Charge]
    total: Decimal
    due: datetime.date


class Colour(enum.Enum):
    RED = "red"


class Pair(NamedTuple):
    left: int
    right: str


class Totals(TypedDict):
    count: int


class Opaque:
    pass


@attrs.frozen
class HoldsOpaque:
    inner: Opaque


def named(*_, **__):
    return "charge-17"


def as_async(function):
    @wraps(function)
    async def twin(*arguments, **keywords):
        await asyncio.sleep(0)
        return function(*arguments, **keywords)

    del twin.__wrapped__
    twin.__annotations__ = function.__annotations__  # from Python 3.14, `wraps` misses our edits
    return twin


@pytest.fixture(params=["sync", "async"])
def once(request, journal):
    """Decorates a sync function, or its async twin, and gives something to call plainly."""

    def once(*watchers, **options):
        if request.param == "sync":
            return journal.once(named, *watchers, **options)
        options |= {key: as_async(options[key]) for key in ("find", "void") if key in options}

        def decorate(function):
            gated = journal.once(named, *watchers, **options)(as_async(function))
            return lambda *arguments, **keywords: asyncio.run(gated(*arguments, **keywords))

        return decorate

    return once


def returning(annotation, value, calls=None):
    def function(*_):
        assert calls is None or not calls.append(None)
        return value

    function.__annotations__["return"] = annotation
    return function


def send_and_fail(*_, **__) -> Charge:
    attempt = require_attempt()
    assert attempt.reference
    attempt.begin_effect()
    raise ConnectionResetError("secret")


@pytest.mark.parametrize("watchers", [(), (manual,)])
def test_a_return_completes_with_or_without_a_mark_and_is_replayed(once, operation, watchers):
    calls = []
    charge = once(*watchers)(returning(Charge, Charge("é", 5), calls))
    assert charge() == Charge("é", 5)
    snapshot = operation.snapshot()
    assert (charge(), len(calls), operation.snapshot()) == (Charge("é", 5), 1, snapshot)
    assert (snapshot.state, snapshot.receipt) == (COMPLETED, '{"id":"é","cents":5}')
    assert events(operation) == [["started", *["marked"] * (not watchers), "completed"]]


@pytest.mark.parametrize(
    ("annotation", "value", "receipt"),
    [
        (str, 'a "b"', 'a "b"'),
        ("str", "", ""),
        (None, None, None),
        (str | None, "a", '"a"'),
        (str | None, None, "null"),
        (bool, False, "false"),
        (float, 1.5, "1.5"),
        (bytes, b"\0\xff", '"0RI"'),
        (Any, {"a": [1, None]}, '{"a":[1,null]}'),
        (dict[str, Any], {"a": [1]}, '{"a":[1]}'),
        (dict[int, str], {1: "a"}, '{"1":"a"}'),
        (dict[bool, float], {True: 1.5}, '{"true":1.5}'),
        (tuple[int, ...], (1, 2), "[1,2]"),
        (set[int], {1}, "[1]"),
        (Literal["a"], "a", '"a"'),
        (Annotated[list[Literal[1]] | None, Opaque()], [1], "[1]"),
        (Colour, Colour.RED, '"red"'),
        (Pair, Pair(1, "a"), '[1,"a"]'),
        (Totals, {"count": 1}, '{"count":1}'),
        (uuid.UUID, uuid.UUID(int=7), '"00000000-0000-0000-0000-000000000007"'),
        (
            "Invoice",
            Invoice([Charge("a", 1)], Decimal("0.10"), datetime.date(2026, 1, 2)),
            '{"charges":[{"id":"a","cents":1}],"total":"0.10","due":"2026-01-02"}',
        ),
        (InterruptionEvidence, make_evidence(), ...),
    ],
)
def test_the_return_annotation_picks_the_form_that_journals_have_stored(annotation, value, receipt):
    journal = MemoryJournal()
    journal.once(named)(returning(annotation, value))()
    replayed = journal.once(named)(returning(annotation, Opaque()))()
    assert (replayed, type(replayed)) == (value, type(value))
    assert receipt in (..., journal.operation(named()).receipt)


@pytest.mark.parametrize(
    "annotation",
    [
        Opaque,
        list[Opaque],
        HoldsOpaque,
        socket.socket,
        Iterator[int],
        "Missing",
        Opaque | None,
        Sequence[int],
        tuple[Opaque, ...],
        dict[str, set[Opaque]],
    ],
)
def test_a_type_that_cannot_be_stored_is_refused_before_anything_runs(annotation):
    journal, calls = MemoryJournal(), []
    with pytest.raises(TypeError, match="^once: cannot"):
        journal.once(named)(returning(annotation, None, calls))()
    assert (calls, list(journal.operations())) == ([], [])


def test_a_result_is_stored_though_it_does_not_compare_equal_to_its_copy():
    read = MemoryJournal().once(named)(returning(Reading, Reading([1.5, math.nan])))
    first, replayed = read(), read()
    assert replayed is not first
    assert repr(list(replayed.values)) == "[1.5, nan]"


def test_a_time_in_the_hour_that_the_clocks_repeat_is_stored():
    time = datetime.datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    now = MemoryJournal().once(named)(returning(datetime.datetime, time))
    assert now().timestamp() == now().timestamp() == time.timestamp()


def test_a_forgotten_await_does_not_complete_the_operation(journal, operation):
    @journal.once(named, manual)
    async def charge():
        return asyncio.sleep(0)

    with pytest.raises(TypeError, match="returned a coroutine"):
        asyncio.run(charge())
    assert operation.state is READY


def test_the_callers_converter_stores_a_type_that_the_default_one_cannot():
    converter, journal = cattrs.Converter(), MemoryJournal()
    with pytest.raises(TypeError, match="converter"):
        journal.once(named, converter=converter)(returning(Opaque, None))
    converter.register_unstructure_hook(Opaque, lambda _: 7)
    converter.register_structure_hook(Opaque, lambda *_: Opaque())
    charge = journal.once(named, converter=converter)(returning(Opaque, Opaque()))
    assert (type(charge()), type(charge()), journal.operation(named()).receipt) == (
        Opaque,
        Opaque,
        "7",
    )


def test_a_result_that_the_callers_converter_would_change_is_not_stored():
    converter, journal, result = cattrs.Converter(), MemoryJournal(), Opaque()
    converter.register_unstructure_hook(Opaque, lambda _: 7)
    converter.register_structure_hook(Opaque, lambda *_: Opaque())
    result.fee = 30
    assert journal.once(named, converter=converter)(returning(Opaque, result))() is result
    assert journal.operation(named()).receipt is None


def test_the_log_says_that_a_result_is_too_long(caplog):
    MemoryJournal().once(named)(returning(list[str], ["x" * 262_144]))()
    assert "too long: 262148 characters, where a receipt holds 262144" in caplog.text


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        pytest.param(str, "x" * 262_145, id="too long"),
        (str, 7),
        (int, "7"),
        (Charge, None),
        # Each of these would come back as something else.
        (Any, Charge("a", 1)),
        (Charge, Declined("a", 1, "fraud")),
        (dict[str, Any], {"total": Decimal("1.10")}),
        (dict, {1: "a"}),
        (list, [Charge("a", 1)]),
        (int, http.HTTPStatus.OK),
        (dict[str, int], Counter(a=1)),
        (list[int], (1,)),
    ],
)
def test_a_result_that_cannot_be_stored_still_completes(once, operation, caplog, annotation, value):
    charge = once()(returning(annotation, value))
    assert charge() is value
    assert (operation.state, operation.receipt) == (COMPLETED, None)
    assert "completes without its result" in caplog.text
    with pytest.raises(AlreadyCompletedError):
        charge()


@pytest.mark.parametrize(
    ("annotation", "receipt"),
    [
        (Charge, "ch_1"),
        (Charge, '{"id":null,"cents":1}'),
        (Charge, '{"id":"a","cents":1.9}'),
        (bool, '"false"'),
        (int, "true"),
        (int, '"7"'),
        (list[str], '"ab"'),
    ],
)
def test_a_receipt_that_does_not_fit_is_never_coerced(annotation, receipt):
    journal = MemoryJournal()
    succeed(journal.operation(named()), receipt)
    with pytest.raises(AlreadyCompletedError) as caught:
        journal.once(named)(returning(annotation, None))()
    assert caught.value.receipt == receipt


SHOP = MemoryJournal()


@attrs.frozen
class Till:
    number: int

    @SHOP.once(lambda self, step=1: f"till-{self.number}", intent=lambda *_, **k: digest(k))
    def next(self, step: "OnlyForTypeCheckers" = 1) -> "Till":  # noqa: F821
        """Opens the next one."""
        return Till(self.number + step)


def digest(keywords):
    return intent_digest(repr(keywords).encode())


def test_a_method_keeps_its_docstring_and_signature_and_its_hooks_get_its_arguments():
    assert Till(1).next(step=2) == Till(1).next(step=2) == Till(3)
    with pytest.raises(IntentMismatchError):
        Till(1).next(step=5)
    assert (Till.next.__doc__, list(inspect.signature(Till(1).next).parameters)) == (
        "Opens the next one.",
        ["step"],
    )
    assert pickle.loads(pickle.dumps(Till.next)) is Till.next


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("options", "function", "error"),
    [
        ({"name": "charge"}, named, TypeError),
        ({"intent": "sha256:"}, named, TypeError),
        ({"void": named}, named, TypeError),
        ({"find": as_async(named)}, named, TypeError),
        ({"name": as_async(named)}, as_async(named), TypeError),
        ({"find": generator}, named, TypeError),
        ({"converter": str}, named, TypeError),
        ({"lease": 0}, named, ValueError),
        ({}, generator, TypeError),
        ({}, async_generator, TypeError),
        ({}, staticmethod(named), TypeError),
    ],
)
def test_a_bad_option_or_function_is_refused_at_decoration(options, function, error):
    with pytest.raises(error):
        MemoryJournal().once(**{"name": named} | options)(function)


@pytest.mark.parametrize("work", [as_async(named), generator])
def test_work_that_would_run_after_the_attempt_does_not_complete_it(journal, operation, work):
    with pytest.raises(TypeError, match="outside the attempt"):
        journal.once(named, manual)(lambda: work())()
    assert operation.state is READY


def test_the_functions_error_reaches_the_caller_and_nothing_is_retried(journal, operation):
    error = StopIteration()

    @journal.once(named, manual)
    def charge() -> None:
        raise error

    with pytest.raises(StopIteration) as caught:
        charge()
    assert (caught.value, len(operation.history), journal.retry_if()(error)) == (error, 1, True)


@pytest.mark.parametrize("when", ["its own failure", "entry"])
def test_what_a_lookup_finds_is_returned_and_stored(once, operation, when):
    asked = []

    def find(snapshot, *arguments, **keywords):
        asked.append((snapshot.state, arguments, keywords, current_attempt()))
        return Found(Charge("found", 1))

    if when == "entry":
        fail(operation, marked=True)
    charge = once(manual, find=find)(send_and_fail)
    with MemoryJournal().operation("outer").attempt():
        assert charge(1, cents=2) == charge(1, cents=2) == Charge("found", 1)
    assert (asked, len(operation.history)) == ([(QUARANTINED, (1,), {"cents": 2}, None)], 1)


def test_a_lookup_that_finds_nothing_frees_nothing(once, journal, operation):
    charge = once(manual, find=lambda _: None)(send_and_fail)
    with pytest.raises(ConnectionResetError) as caught:
        charge()
    with pytest.raises(QuarantinedError):
        charge()
    assert (journal.retry_if()(caught.value), len(operation.history)) == (False, 1)


@pytest.mark.parametrize("error", [OSError(), AttemptSealedError("a refused repeat")])
def test_a_call_whose_void_frees_its_own_failure_raises_an_error_that_may_be_retried(
    once, journal, operation, error
):
    @once(manual, find=lambda _: None, void=lambda _: True)
    def charge() -> None:
        assert require_attempt().reference
        require_attempt().begin_effect()
        raise error

    with pytest.raises(type(error)) as caught:
        charge()
    assert (caught.value, operation.state, len(operation.history)) == (error, READY, 1)
    assert journal.retry_if()(error) is True


def test_a_call_frees_a_dead_workers_operation_and_runs(once, operation):
    dead, voided = Worker(operation, marked=True, lease=SHORT, voidable=True), []
    outwait(operation)
    charge = once(find=lambda _: None, void=lambda held: not voided.append(held.reference))
    assert (charge(returning(int, 7))(), voided) == (7, [dead.attempt.reference])


def test_a_call_asks_again_if_the_expired_owners_end_overtook_its_lookup(once, operation):
    """The void makes a live owner's request fail, so its end is likely to come just then."""
    slow, lookups = Worker(operation, marked=True, lease=SHORT, voidable=True), []
    outwait(operation)

    def find(held):
        if not lookups:
            slow.end(OSError())
        lookups.append(held.revision)

    assert once(find=find, void=lambda _: True)(returning(int, 7))() == 7
    assert len(set(lookups)) == len(lookups) == 2


def test_a_call_that_meets_a_running_attempt_is_refused_without_waiting(once, operation):
    Worker(operation, lease=60)
    with pytest.raises(AttemptInProgressError):
        once(find=pytest.fail)(named)()


def test_a_result_that_was_stored_early_survives_a_later_failure(once, operation):
    @once(manual)
    def charge() -> Charge:
        require_attempt().set_receipt('{"id":"early","cents":1}')
        raise OSError

    assert (charge(), operation.state) == (Charge("early", 1), COMPLETED)


@pytest.mark.parametrize("find", [lambda _: {}["secret"], lambda _: Charge("bare", 1)])
def test_a_hooks_error_never_replaces_the_calls_own_error(once, operation, caplog, find):
    charge = once(manual, find=find)(send_and_fail)
    for expected in (ConnectionResetError, QuarantinedError):
        with pytest.raises(expected) as caught:
            charge()
        assert "Reconciling failed too" in caught.value.__notes__[0]
    assert [cause.name for cause in operation.evidence.causes] == ["ConnectionResetError"]
    assert caplog.text.count("could not be reconciled") == 2
    assert "secret" not in caplog.text


class CancelledError(Exception):
    """Like Temporal's, which is an `Exception`."""


@pytest.mark.parametrize("stop", [asyncio.CancelledError, CancelledError, KeyboardInterrupt])
def test_no_hook_is_asked_after_a_cancellation(journal, operation, stop):
    @journal.once(named, find=pytest.fail)
    def charge() -> None:
        raise stop

    with pytest.raises(stop):
        charge()
    assert operation.state is QUARANTINED


@pytest.mark.parametrize("as_watcher", [False, True])
def test_an_inner_operations_receipt_is_never_taken_for_the_outer_calls_result(
    once, journal, operation, as_watcher
):
    succeed(journal.operation("inner"))

    def inner(*_) -> str:
        succeed(journal.operation("inner"))

    with pytest.raises(AlreadyCompletedError) as caught:
        once(manual, *[inner] * as_watcher)(inner)()
    assert (caught.value.operation, operation.state) == ("inner", READY)


@pytest.mark.parametrize("fence", ["expiry", "recover"])
@pytest.mark.parametrize("mark", ["none", "refuted", "stands"])
def test_a_fenced_call_succeeds_only_on_a_standing_mark(once, operation, fence, mark):
    @once(manual, lease=SHORT)
    def charge() -> str:
        if mark != "none":
            made = require_attempt().begin_effect()
            if mark == "refuted":
                made.refute()
        time.sleep(2 * SHORT)
        assert (operation.reconcile() if fence == "expiry" else recover(operation)) is not COMPLETED
        return "mine"

    if mark == "stands":
        assert charge() == charge() == "mine"
        assert len(operation.history) == 1
    else:
        with pytest.raises(AttemptSealedError, match="was fenced"):
            charge()
        assert (operation.state is COMPLETED, operation.receipt) == (False, None)


def test_a_cancellation_in_a_hook_is_not_swallowed(journal, operation):
    def find(snapshot):
        raise CancelledError

    with pytest.raises(CancelledError):
        journal.once(named, manual, find=find)(send_and_fail)()
    assert operation.state is QUARANTINED


def test_a_journal_that_fails_during_a_lookup_raises_journal_error(path):
    journal = SqliteJournal(path)
    fail(journal.operation(named()), marked=True)

    def find(snapshot):
        journal.close()
        path.unlink()
        return Found(Charge("found", 1))

    with pytest.raises(JournalError):
        journal.once(named, find=find)(send_and_fail)()


def test_a_converter_whose_fallback_hook_raises_is_refused_at_decoration():
    converter = cattrs.Converter(structure_fallback_factory=lambda _: cattrs.fns.raise_error)
    with pytest.raises(TypeError, match="^once: cannot store"):
        MemoryJournal().once(named, converter=converter)(returning(Opaque, None))


def test_a_call_also_reconciles_a_quarantine_that_a_rival_left_just_after_its_void(make_journal):
    rivals = [None]

    def leave_a_quarantine():
        Worker(journal.operation(named()), marked=True, voidable=True).end(OSError())

    def on_change(event, snapshot):
        if event == "resolved_not_committed" and rivals:
            rivals.pop()
            leave_a_quarantine()

    journal = make_journal(on_change=on_change)
    leave_a_quarantine()
    charge = journal.once(named, find=lambda _: None, void=lambda _: True)(returning(int, 7))
    assert (charge(), len(journal.operation(named()).history)) == (7, 3)


@pytest.mark.large
def test_a_memory_journal_forgets_no_name_unless_it_is_given_keep():
    runs = []
    charge = MemoryJournal().once(str)(runs.append)
    for order in [*range(100_002), 0]:
        charge(order)
    assert len(runs) == 100_002
