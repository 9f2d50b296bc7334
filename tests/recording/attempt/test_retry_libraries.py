"""The real libraries. Effects are counted in plain lists, outside the journal."""

import asyncio
import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import tenacity

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import (
    AttemptRefusedError,
    AttemptSealedError,
    QuarantinedError,
    current_attempt,
    manual,
)
from tests.support.journals import COMPLETED, QUARANTINED, READY, leaking
from tests.support.loops import DECORATORS, LOOPS, TRIES

each_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


@pytest.fixture(params=["sync", "async"])
def call(request, operation):
    """Runs `block(attempt)` as an attempt, inside the given retry layers, innermost first."""

    def call(block, *layers, watchers=()):
        def work():
            with operation.attempt(manual, *watchers) as attempt:
                return block(attempt)

        async def async_work():
            async with operation.attempt(manual, *watchers) as attempt:
                await asyncio.sleep(0)
                return block(attempt)

        function = work if request.param == "sync" else async_work
        for layer in layers:
            function = layer(function)
        result = function()
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    return call


class Gateway:
    def __init__(self, refusals=0, error=None):
        self.refusals, self.error, self.charges = refusals, error, 0

    def __call__(self, attempt):
        if attempt.id.number <= self.refusals:
            raise ConnectionRefusedError
        attempt.begin_effect()
        self.charges += 1
        if self.error:
            raise self.error
        return "paid"


@each_loop
def test_a_failure_before_the_mark_is_retried(call, journal, operation, loop):
    gateway = Gateway(refusals=2)
    assert call(gateway, loop(journal.retry_if(OSError))) == "paid"
    assert (gateway.charges, operation.state, len(operation.history)) == (1, COMPLETED, 3)


@each_loop
def test_a_failure_after_the_mark_is_not_retried_and_reaches_the_caller_itself(call, journal, loop):
    gateway = Gateway(refusals=1, error=ConnectionResetError())
    with pytest.raises(ConnectionResetError) as caught:
        call(gateway, loop(journal.retry_if(OSError)))
    assert (caught.value, gateway.charges) == (gateway.error, 1)


@each_loop
def test_running_out_of_tries_gives_the_last_error_unwrapped(call, journal, operation, loop):
    with pytest.raises(ConnectionRefusedError):
        call(Gateway(refusals=99), loop(journal.retry_if(OSError)))
    assert (operation.state, len(operation.history)) == (READY, TRIES)


@pytest.mark.parametrize(("inner", "outer"), list(itertools.product(DECORATORS, repeat=2)))
def test_a_careless_outer_loop_never_repeats_an_effect(call, journal, inner, outer):
    gateway = Gateway(error=OSError())
    with pytest.raises(QuarantinedError):
        call(gateway, LOOPS[inner](journal.retry_if()), LOOPS[outer](lambda _: True))
    assert gateway.charges == 1


@pytest.mark.filterwarnings("ignore:Raising tenacity.TryAgain")
@pytest.mark.parametrize("library", ["tenacity", "stamina"])
def test_try_again_bypasses_the_predicate_but_not_the_gate(call, journal, library):
    gateway = Gateway(error=tenacity.TryAgain())
    with pytest.raises(QuarantinedError):
        call(gateway, LOOPS[library](journal.retry_if()))
    assert gateway.charges == 1


@each_loop
def test_failed_cleanup_stops_the_loop_with_the_first_cause(call, journal, operation, loop):
    with pytest.raises(ConnectionRefusedError):
        call(Gateway(refusals=1), loop(journal.retry_if()), watchers=[leaking(KeyError())])
    assert (operation.state, len(operation.history)) == (QUARANTINED, 1)


@each_loop
def test_a_hooks_own_error_surfaces_chained_to_the_original(call, journal, loop):
    with pytest.raises(ZeroDivisionError) as caught:
        call(Gateway(refusals=1), loop(journal.retry_if(lambda _: 1 / 0)))
    assert isinstance(caught.value.__cause__, ConnectionRefusedError)


def test_the_predicate_given_to_tenacity_bare_says_what_to_write(call, journal):
    with pytest.raises(TypeError, match="tenacity.retry_if_exception"):
        call(Gateway(refusals=1), tenacity.retry(retry=journal.retry_if()))


@each_loop
def test_a_retry_loop_lets_a_cancellation_through(journal, operation, loop):
    @loop(journal.retry_if(BaseException))
    async def work():
        async with operation.attempt(manual):
            await asyncio.sleep(5)

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(work(), 0.01))
    assert [each.evidence.kind for each in operation.history] == [InterruptionKind.CANCELLED]


@each_loop
def test_a_retry_loop_lets_ctrl_c_through(journal, operation, loop):
    @loop(journal.retry_if(BaseException))
    def work():
        with operation.attempt(manual):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work()
    assert len(operation.history) == 1


@pytest.mark.parametrize("timeout_is", ["inside", "outside"])
def test_a_thread_left_over_from_a_timeout_cannot_start_its_effect(journal, operation, timeout_is):
    charges, refused, resume = [], [], threading.Event()

    def send(attempt):
        if attempt.id.number == 1:
            resume.wait(20)
            refused.append(current_attempt())
        try:
            attempt.begin_effect()
            charges.append(attempt.id.number)
        except AttemptSealedError as error:
            refused.append(type(error))

    async def attempt_once(seconds):
        async with operation.attempt(manual) as attempt:
            await asyncio.wait_for(asyncio.to_thread(send, attempt), seconds)

    @LOOPS["tenacity"](journal.retry_if(TimeoutError))
    async def work():
        seconds = None if operation.history else 0.2
        inside, outside = (seconds, None) if timeout_is == "inside" else (None, seconds)
        await asyncio.wait_for(attempt_once(inside), outside)
        resume.set()

    asyncio.run(work())
    assert (charges, refused) == ([2], [None, AttemptSealedError])


def test_threads_racing_for_one_name_never_repeat_an_effect(journal):
    charges, barrier = [], threading.Barrier(8, timeout=20)

    def race(_):
        for name in map(str, range(50)):
            barrier.wait()
            with suppress(AttemptRefusedError), journal.operation(name).attempt():
                charges.append(int(name))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(race, range(8)))
    assert charges == list(range(50))
