import asyncio
import itertools
import re
from contextlib import suppress

import pytest

from recovery_evidence import decide
from recovery_evidence.recording import MemoryJournal, manual
from recovery_evidence.testing import Interrupted, check_at_most_once, check_retry_loop
from tests.support import BEFORE, SAFE
from tests.support.loops import LOOPS, plain_loop


def by_the_rule(error):
    return isinstance(error, Interrupted) and decide(error.evidence) is SAFE


@pytest.fixture(params=["sync", "async"])
def looping(request):
    """Makes a `run` from a decorator. `on_error` stands for the code around the loop."""

    def looping(decorate, on_error=None):
        def run(task):
            try:
                return decorate(task)()
            except BaseException as error:
                if on_error is None:
                    raise
                return on_error(error)

        async def run_async(task):
            try:
                return await decorate(task)()
            except BaseException as error:
                if on_error is None:
                    raise
                return on_error(error)

        return run if request.param == "sync" else run_async

    return looping


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_check_retry_loop_passes_loops_that_follow_the_rule(looping, loop, seed):
    check_retry_loop(looping(loop(by_the_rule)), seed=seed)


def wrap_errors(error):
    if isinstance(error, Exception):
        raise RuntimeError from error
    raise error


def swallow_cancellation(error):
    if isinstance(error, Exception):
        raise error


@pytest.mark.parametrize(
    ("predicate", "on_error", "law"),
    [
        (lambda _: True, None, "called the task again after it was interrupted"),
        (lambda _: False, None, "did not retry a safe first failure"),
        (lambda e: e.evidence.effect is BEFORE, None, "again after .*evidence_not_finalized"),
        (by_the_rule, wrap_errors, "did not hand back"),
        (by_the_rule, swallow_cancellation, "did not let the cancellation through"),
    ],
    ids=["always retry", "never retry", "ignore cleanup", "wrap the error", "swallow cancellation"],
)
def test_check_retry_loop_names_the_law_that_a_bad_loop_breaks(looping, predicate, on_error, law):
    with pytest.raises(AssertionError, match=law):
        check_retry_loop(looping(plain_loop(predicate), on_error))


def test_a_failure_is_shrunk_and_names_the_call_that_replays_it():
    def run(task):  # judges only the first failure
        try:
            return task()
        except Interrupted as error:
            if not by_the_rule(error):
                raise
        return plain_loop(lambda _: True)(task)()

    with pytest.raises(AssertionError) as caught:
        check_retry_loop(run, seed=2**64 - 1)
    text = str(caught.value)
    assert re.findall(r"task\(\) (.*)", text) == [
        "was interrupted (renderer_crash; safe to retry)",
        "was interrupted (renderer_crash; evidence_not_finalized)",
        "returned",
    ]
    assert re.search(rf"Seed {2**64 - 1}, case \d+", text)
    with pytest.raises(AssertionError) as again:
        eval(text.partition("Replay: ")[2], {"check_retry_loop": check_retry_loop, "run": run})
    assert str(again.value) == text


def test_a_loop_that_never_stops_or_never_starts_is_caught():
    def forever(task):
        while True:
            with suppress(Exception):
                task()

    with pytest.raises(AssertionError, match="again after it returned") as caught:
        check_retry_loop(forever)
    assert str(caught.value).count("task() returned") == 100
    with pytest.raises(AssertionError, match="did not stop within 100 calls"):
        check_at_most_once(lambda service: (service.commit(), forever(service.connect)))
    with pytest.raises(AssertionError, match="never called the task"):
        check_retry_loop(lambda task: None)
    with pytest.raises(AssertionError, match="nothing was committed"):
        check_at_most_once(lambda service: None)


def test_a_lambda_around_an_async_loop_works_even_inside_a_running_loop():
    async def loop(task):
        return await plain_loop(by_the_rule)(task)()

    async def main():
        check_retry_loop(lambda task: loop(task), cases=20)

    asyncio.run(main())


def test_a_check_refuses_a_seed_or_cases_out_of_range():
    for options in ({"seed": -1}, {"seed": 2**64}, {"cases": 0}, {"cases": 1_000_001}):
        with pytest.raises(ValueError, match=f"^{next(iter(options))}: expected"):
            check_retry_loop(print, **options)
    with pytest.raises(AssertionError, match="never called"):
        check_retry_loop(id, cases=1_000_000)


def charging(journal, decorate, *, mark_at="before"):
    def run(service):
        @decorate
        def charge():
            with journal.operation(service.name).attempt(manual) as attempt:
                service.connect()
                if mark_at == "before":
                    attempt.begin_effect()
                service.commit()
                attempt.begin_effect()

        charge()

    return run


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_gated_loop_commits_at_most_once(journal, loop, seed):
    check_at_most_once(charging(journal, loop(journal.retry_if())), seed=seed, cases=40)
    check_at_most_once(charging(journal, loop(lambda _: True)), seed=seed, cases=40)


def test_an_async_gated_loop_commits_at_most_once(journal, seed):
    async def run(service):
        @plain_loop(journal.retry_if())
        async def charge():
            async with journal.operation(service.name).attempt(manual) as attempt:
                await service.connect()
                attempt.begin_effect()
                await service.commit()

        await charge()

    check_at_most_once(run, seed=seed)


def test_marking_too_late_retrying_blindly_and_never_retrying_are_caught():
    journal = MemoryJournal()

    def blind(service):
        plain_loop(lambda _: True)(lambda: (service.connect(), service.commit()))()

    for run in (blind, charging(journal, plain_loop(journal.retry_if()), mark_at="after")):
        with pytest.raises(AssertionError, match="(?s)committed 2 times.*took effect, then failed"):
            check_at_most_once(run)
    with pytest.raises(AssertionError, match="first failed connect was not retried"):
        check_at_most_once(charging(journal, plain_loop(lambda _: False)))


def test_a_loop_that_goes_wrong_only_after_many_safe_failures_is_caught():
    def run(task):
        for number in itertools.count():
            try:
                return task()
            except Interrupted as error:
                if not by_the_rule(error) and number < 7:
                    raise

    with pytest.raises(AssertionError, match="called the task again"):
        check_retry_loop(run)


def test_a_run_that_reconnects_but_then_never_commits_is_caught():
    def run(service):
        try:
            service.connect()
        except ConnectionError:
            return service.connect()
        return service.commit()

    with pytest.raises(AssertionError, match="nothing was committed"):
        check_at_most_once(run)
