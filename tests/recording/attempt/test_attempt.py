"""Marks, receipts, watchers and nesting, on both journals."""

import asyncio
import contextvars
import dataclasses
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import attrs
import pytest

from recovery_evidence import Cause, InterruptionKind, TerminalCategory
from recovery_evidence.adapters import http_rules, watched_clients
from recovery_evidence.recording import (
    AttemptRefusedError,
    AttemptSealedError,
    Interrupted,
    MemoryJournal,
    StateConflictError,
    current_attempt,
    manual,
)
from recovery_evidence.recording._attempt import findings
from recovery_evidence.recording._internal import attempts_around, set_category
from tests.support import BEFORE, CLEAN, LEAKY, MAYBE, make_evidence
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    Worker,
    events,
    fail,
    leaking,
    recover,
    resolve,
    succeed,
)


@pytest.fixture(params=["with", "async with"])
def run(request, operation):
    """Runs `block(attempt)` in either form, and gives back what it raised."""

    def run(*watchers, block=lambda attempt: None):
        async def in_async():
            try:
                async with operation.attempt(*watchers) as attempt:
                    block(attempt)
            except BaseException as error:
                return error

        if request.param == "async with":
            return asyncio.run(in_async())
        try:
            with operation.attempt(*watchers) as attempt:
                block(attempt)
        except BaseException as error:
            return error

    return run


def raising(error):
    def block(attempt):
        raise error

    return block


def cause_names(operation):
    return [cause.name for cause in operation.evidence.causes]


def test_one_standing_mark_quarantines_however_often_another_is_refuted(operation):
    worker = Worker(operation, marked=True)
    mark = worker.attempt.begin_effect()
    mark.refute()
    mark.refute()
    worker.end(OSError())
    assert operation.state is QUARANTINED


def test_a_recovery_counts_a_stored_mark_that_its_owner_had_refuted(journal):
    ended, killed = journal.operation("ended"), journal.operation("killed")
    worker = Worker(ended)
    worker.attempt.begin_effect().refute()
    worker.end(OSError())
    Worker(killed).attempt.begin_effect().refute()
    assert (ended.state, recover(killed)) == (READY, QUARANTINED)


@pytest.mark.parametrize(
    "receipt", ["r" * 262_144, "r" * 262_145, 17], ids=["longest", "too long", "no text"]
)
def test_set_receipt_counts_as_an_effect_even_if_its_text_is_refused(operation, receipt):
    good = receipt == "r" * 262_144
    worker = Worker(operation)
    mark = worker.attempt.begin_effect()
    with ExitStack() if good else pytest.raises((TypeError, ValueError), match="^receipt"):
        worker.attempt.set_receipt(receipt)
    mark.refute()
    worker.attempt.begin_effect().refute()
    worker.end(OSError())
    assert (operation.state, operation.receipt) == (QUARANTINED, receipt if good else None)
    with pytest.raises(
        StateConflictError, match="^operation 'charge-17' has a receipt or a success: it committed$"
    ):
        resolve(operation, committed=False)


def test_an_ended_attempt_is_sealed_but_its_late_receipt_counts(operation):
    with operation.attempt(manual) as attempt:
        assert current_attempt() is attempt
        leftover = contextvars.copy_context()
    assert current_attempt() is leftover.run(current_attempt) is None
    for call in (attempt.begin_effect, attempt.report):
        with pytest.raises(AttemptSealedError):
            call()
    assert operation.state is READY
    with pytest.raises(AttemptSealedError):
        attempt.set_receipt("late")
    assert (operation.state, operation.receipt) == (QUARANTINED, "late")


def test_promise_marks_inside_the_block_is_an_error(run, operation):
    assert isinstance(run(block=manual), RuntimeError)
    assert operation.state is QUARANTINED


def test_report_names_the_kind_and_can_only_lower_the_facts(run, operation):
    def block(attempt):
        attempt.report(kind=InterruptionKind.RENDERER_CRASH, cleanup=LEAKY)
        attempt.report(cleanup=CLEAN)
        attempt.report()

    assert run(manual, block=block) is None
    evidence = operation.evidence
    assert (operation.state, evidence.cleanup) == (QUARANTINED, LEAKY)
    assert (evidence.kind, evidence.effect) == (InterruptionKind.RENDERER_CRASH, BEFORE)


def test_a_report_with_a_wrong_cleanup_type_still_quarantines(run, operation):
    assert isinstance(run(manual, block=lambda a: a.report(cleanup=False)), TypeError)
    assert operation.state is QUARANTINED


@pytest.mark.parametrize(
    ("observed", "marked", "state"),
    [
        ({}, False, READY),
        ({}, True, QUARANTINED),
        ({"effect": MAYBE}, False, QUARANTINED),
        ({"cleanup": LEAKY}, False, QUARANTINED),
    ],
)
def test_the_evidence_in_interrupted_counts_only_against_a_retry(
    operation, observed, marked, state
):
    evidence = make_evidence(kind=InterruptionKind.TIMEOUT, causes=(Cause(name="X"),), **observed)
    fail(operation, marked=marked, error=Interrupted(evidence))
    assert operation.state is state
    assert (operation.evidence.kind, operation.evidence.causes) == (evidence.kind, evidence.causes)


def test_watchers_exit_in_reverse_see_the_error_and_cannot_swallow_it(run, operation):
    seen, error = [], OSError()

    def watcher(label):
        @contextmanager
        def watch(attempt):
            try:
                yield
            except OSError as caught:
                seen.append((label, caught))

        return watch

    assert run(manual, watcher(1), watcher(2), block=raising(error)) is error
    assert (seen, operation.state) == ([(2, error), (1, error)], READY)


def test_failed_cleanup_quarantines_and_never_hides_the_first_cause(run, operation):
    error = OSError()
    assert (
        run(manual, *[leaking(KeyError())] * 20, leaking(SystemExit()), block=raising(error))
        is error
    )
    assert cause_names(operation) == ["OSError", "SystemExit", *["KeyError"] * 14]
    facts = attrs.evolve(LEAKY, context_closed=False)
    assert (operation.state, operation.evidence.cleanup) == (QUARANTINED, facts)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, asyncio.CancelledError])
def test_a_watchers_error_replaces_the_blocks_only_if_it_is_a_cancellation(run, operation, stop):
    assert type(run(manual, leaking(stop()), leaking(KeyError()), block=raising(OSError()))) is stop
    assert cause_names(operation) == ["OSError", "KeyError", stop.__name__]


@pytest.mark.parametrize(("promise", "state"), [((), COMPLETED), ((manual,), QUARANTINED)])
def test_after_a_successful_block_a_watchers_error_propagates(run, operation, promise, state):
    error = KeyError()
    assert run(*promise, leaking(error)) is error
    assert operation.state is state


def test_a_watcher_that_fails_on_entry_runs_nothing_and_leaves_the_operation_ready(run, operation):
    exits, error = [], OSError()

    def opened(attempt):
        stack = ExitStack()
        stack.callback(exits.append, "closed")
        return stack

    assert run(opened, raising(error), block=exits.append) is error
    assert (exits, operation.state, current_attempt()) == (["closed"], READY, None)


def test_a_mark_tried_during_the_watchers_exit_raises_but_counts(run, operation):
    @contextmanager
    def closing_posts(attempt):
        with suppress(OSError):
            yield
        with pytest.raises(AttemptSealedError):
            attempt.begin_effect()

    run(manual, closing_posts, block=raising(OSError()))
    assert (operation.evidence.effect, operation.evidence.cleanup) == (MAYBE, CLEAN)


def test_an_async_watcher_needs_async_with(operation):
    @asynccontextmanager
    async def watcher(attempt):
        attempt.promise_marks()
        yield
        await asyncio.sleep(0)
        attempt.report(cleanup=LEAKY)

    async def main():
        async with operation.attempt(watcher):
            pass

    with pytest.raises(TypeError, match="async with"), operation.attempt(watcher):
        pytest.fail("the block ran")
    asyncio.run(main())
    assert operation.evidence.cleanup == LEAKY


@pytest.mark.parametrize(
    ("inner", "state"),
    [
        (lambda inner: fail(inner, marked=False), READY),
        (lambda inner: fail(inner, marked=True), QUARANTINED),
        (lambda inner: fail(inner, leaking(KeyError()), marked=False), QUARANTINED),
        (succeed, QUARANTINED),
    ],
)
def test_a_mark_or_failed_cleanup_counts_for_the_attempts_around_it(journal, inner, state):
    outer, middle = journal.operation("outer"), MemoryJournal().operation("middle")
    with suppress(OSError), outer.attempt(manual), middle.attempt(manual):
        inner(journal.operation("inner"))
        raise OSError
    assert outer.state is middle.state is state


def test_an_inner_mark_is_durable_for_the_outer_attempt(journal, operation):
    worker = Worker(operation)
    worker.context.run(fail, journal.operation("inner"), marked=True)
    assert recover(operation) is QUARANTINED


@pytest.mark.parametrize(("in_time", "state"), [(True, READY), (False, QUARANTINED)])
def test_a_refutation_reaches_outer_attempts_only_while_its_own_runs(journal, in_time, state):
    outer = journal.operation("outer")
    with suppress(OSError), outer.attempt(manual):
        with journal.operation("inner").attempt(manual) as attempt:
            mark = attempt.begin_effect()
            if in_time:
                mark.refute()
        mark.refute()
        raise OSError
    assert outer.state is state


@pytest.mark.parametrize("how", ["failed", "idle", "fenced", "fenced and completed elsewhere"])
def test_work_left_over_from_a_failed_attempt_cannot_mark_through_a_new_one(
    journal, operation, how
):
    worker = Worker(operation)
    leftover = worker.context.copy()
    if "fenced" in how:
        recover(operation)
    if "elsewhere" in how:
        succeed(operation)
    if how != "fenced":
        worker.end(OSError() if how == "failed" else None)
    with pytest.raises(AttemptSealedError):
        leftover.run(fail, journal.operation("inner"), marked=True)
    assert journal.operation("inner").state is READY


def test_work_that_outlives_a_completed_attempt_can_open_attempts_of_its_own(journal, operation):
    with operation.attempt():
        background = contextvars.copy_context()
    background.run(fail, journal.operation("later"), marked=True)
    assert events(journal.operation("later")) == [["started", "marked", "interrupted"]]


def test_an_inner_receipt_holds_an_outer_attempt_that_has_ended(journal, operation):
    worker = Worker(operation)
    leftover = worker.context.copy()
    worker.end(OSError())
    leftover.run(succeed, journal.operation("inner"))
    assert (operation.state, events(operation)[0][-1]) == (QUARANTINED, "late_mark")


def test_blocks_that_end_out_of_order_leave_the_context_clean(journal):
    def generator(name):
        with journal.operation(name).attempt(manual):
            yield

    first, second = generator("a"), generator("b")
    next(first), next(second), next(first, None)
    assert current_attempt().id.operation == "b"
    next(second, None)
    with journal.operation("c").attempt():
        pass
    assert journal.operation("c").state is COMPLETED


def test_attempts_nest_32_deep_and_no_more(journal):
    with ExitStack() as stack:
        for depth in range(32):
            stack.enter_context(journal.operation(str(depth)).attempt(manual))
        with pytest.raises(AttemptRefusedError, match="at most 32"):
            succeed(journal.operation("deeper"))
    assert len(list(journal.operations(READY))) == 32


def test_a_refused_mark_does_not_complete_the_operation(run, operation):
    @contextmanager
    def flushes_late(attempt):
        yield
        with suppress(AttemptSealedError):
            attempt.begin_effect()

    assert run(manual, flushes_late) is None
    assert (operation.state, operation.evidence.effect) == (QUARANTINED, MAYBE)


def test_a_cleanup_that_fails_with_the_blocks_own_exception_has_failed(run, operation):
    error = ConnectionResetError()

    def stream(attempt):
        stack = ExitStack()
        stack.callback(raising(error), None)
        return stack

    assert run(manual, stream, block=raising(error)) is error
    assert (operation.state, cause_names(operation)) == (QUARANTINED, ["ConnectionResetError"])


@pytest.mark.parametrize("wrapping", ["cause", "group"])
def test_the_evidence_in_interrupted_counts_also_as_a_cause_or_in_a_group(operation, wrapping):
    inner = Interrupted(make_evidence(effect=MAYBE, cleanup=LEAKY))
    error = ExceptionGroup("", [inner]) if wrapping == "group" else RuntimeError()
    error.__cause__, inner.__cause__ = inner if wrapping == "cause" else None, error
    worker = Worker(operation)
    worker.end(error)
    assert (operation.evidence.effect, operation.evidence.cleanup) == (MAYBE, LEAKY)


def test_an_inner_attempt_that_is_still_open_is_a_resource_not_reclaimed(journal, operation):
    worker = Worker(operation)
    sibling, gate = worker.context.copy(), journal.operation("inner").attempt(manual)
    inner = sibling.run(gate.__enter__)
    worker.end(OSError())
    assert (operation.evidence.effect, operation.evidence.cleanup) == (BEFORE, LEAKY)
    with pytest.raises(AttemptSealedError):
        inner.begin_effect()


def test_a_generator_closed_from_another_task_does_not_seal_its_consumer(journal, operation):
    async def stream():
        async with operation.attempt(manual):
            yield

    async def main():
        generator = stream()
        await anext(generator)
        await asyncio.ensure_future(generator.aclose())
        succeed(journal.operation("unrelated"))

    asyncio.run(main())
    assert (operation.state, journal.operation("unrelated").state) == (READY, COMPLETED)


def test_a_category_from_an_adapter_is_stored_with_the_attempts_end(run, operation):
    category = next(iter(TerminalCategory))
    run(block=lambda attempt: set_category(attempt, category))
    assert operation.history[-1].category is category


def test_work_that_outlives_a_completed_attempt_leaves_no_trace_on_it(journal, operation):
    worker = Worker(operation, marked=True, lease=60)
    inner = worker.context.copy().run(journal.operation("inner").attempt(manual).__enter__)
    worker.end()
    history = operation.history
    inner.set_receipt("r")
    inner.report(cleanup=LEAKY)
    assert (operation.state, operation.history) == (COMPLETED, history)


def test_a_fact_lowered_inside_an_attempt_that_has_ended_is_not_stored_for_it(journal, operation):
    worker = Worker(operation, lease=60)
    leftover = worker.context.copy()
    worker.end(OSError())
    leftover.run(fail, journal.operation("inner"), leaking(KeyError()), marked=False)
    assert events(operation) == [["started", "interrupted"]]


def test_marks_past_the_bound_cannot_be_refuted(operation, monkeypatch):
    monkeypatch.setattr(findings, "MAX_STANDING_MARKS", 2)
    for count, state in ((2, READY), (3, QUARANTINED)):
        worker = Worker(operation)
        for mark in [worker.attempt.begin_effect() for _ in range(count)]:
            mark.refute()
        worker.end(OSError())
        assert operation.state is state


@dataclasses.dataclass(frozen=True)
class Declined(Exception):
    code: str


@contextmanager
def tidy(attempt):
    yield


@asynccontextmanager
async def atidy(attempt):
    yield


@pytest.mark.parametrize(
    ("watchers", "state"), [((watched_clients, http_rules()), READY), ((tidy, atidy), QUARANTINED)]
)
def test_a_frozen_exception_reaches_its_caller_past_any_watcher(operation, watchers, state):
    """`contextlib` assigns to the exception, so its managers fail to exit. Ours do not."""

    async def main():
        async with operation.attempt(manual, *watchers):
            raise Declined("402")

    with pytest.raises(Declined):
        asyncio.run(main())
    assert operation.state is state


def test_a_watcher_whose_own_cleanup_assigns_to_a_frozen_exception_still_quarantines(operation):
    @contextmanager
    def meddling(attempt):
        try:
            yield
        except Declined as error:
            error.code = "none"

    fail(operation, meddling, marked=False, error=Declined("402"))
    assert operation.state is QUARANTINED


def test_a_frozen_exception_from_a_watcher_notes_that_another_failed_too(operation):
    with pytest.raises(Declined) as caught:
        with operation.attempt(manual, leaking(OSError()), leaking(Declined("402"))):
            pass
    assert caught.value.__notes__ == ["Another watcher failed too: OSError"]


def test_an_adapter_finds_the_attempts_around_one_with_the_innermost_first(journal):
    with ExitStack() as stack:
        outer, middle, inner = (
            stack.enter_context(journal.operation(name).attempt(manual)) for name in "abc"
        )
        assert (attempts_around(inner), attempts_around(outer)) == ([middle, outer], [])
