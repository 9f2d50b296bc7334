"""Callables that are async without an `async def`, and results whose work has not been done."""

import asyncio
import dataclasses
import inspect
import io
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests
from asgiref.sync import markcoroutinefunction, sync_to_async

from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import (
    AttemptSealedError,
    MemoryJournal,
    QuarantinedError,
    manual,
    require_attempt,
)
from tests.support.fault_server import FaultServer
from tests.support.journals import COMPLETED, QUARANTINED, READY, RUNNING


@pytest.fixture
def journal():
    return MemoryJournal()


def state(journal):
    return journal.operation("17").state


def charge(order: int) -> tuple[int, str]:
    return order, require_attempt().reference


async def acharge(order: int) -> tuple[int, str]:
    await asyncio.sleep(0)
    return charge(order)


class Charger:
    async def __call__(self, order: int) -> tuple[int, str]:
        return await acharge(order)


def passing_on(function):
    return wraps(function)(lambda *arguments: function(*arguments))


@markcoroutinefunction
def marked(order: int) -> Awaitable[tuple[int, str]]:
    return acharge(order)


@pytest.mark.parametrize(
    "function",
    [Charger(), sync_to_async(charge), markcoroutinefunction(passing_on(acharge)), marked],
    ids=["an async __call__", "sync_to_async", "a marked wrapper", "a marked function"],
)
def test_a_callable_that_declares_itself_async_runs_inside_its_attempt(journal, function):
    gated = journal.once("{order}")(function)
    first, replayed = asyncio.run(gated(17)), asyncio.run(gated(17))
    assert first == replayed == (17, journal.operation("17").snapshot().reference)


def test_a_thread_of_sync_to_async_that_outlives_a_timeout_cannot_begin_its_effect(journal):
    has_started, has_ended, outcome = threading.Event(), threading.Event(), Future()

    @journal.once("{order}", manual)
    @partial(sync_to_async, thread_sensitive=False)
    def send(order) -> None:
        has_started.set()
        has_ended.wait(30)
        try:
            outcome.set_result(require_attempt().begin_effect())
        except AttemptSealedError as refusal:
            outcome.set_result(refusal)

    async def main():
        task = asyncio.create_task(send(17))
        await asyncio.to_thread(has_started.wait, 30)
        task.cancel()
        await asyncio.wait([task], timeout=1)
        left = state(journal)
        has_ended.set()
        await asyncio.wait([task])
        return left

    left = asyncio.run(main())
    was_refused = isinstance(outcome.result(30), AttemptSealedError)
    # Some versions of asgiref wait for their thread, and the attempt then stays open for it.
    assert (left, was_refused, state(journal)) in [
        (READY, True, READY),
        (RUNNING, False, QUARANTINED),
    ]


def test_a_partial_of_an_async_call_is_awaited(journal):
    class Counter:
        async def __call__(self, step, order):
            return order + step

    assert asyncio.run(journal.once("{order}")(partial(Counter(), 1))(17)) == 18


def test_a_hook_with_an_async_call_is_refused_on_a_sync_function(journal):
    with pytest.raises(TypeError, match="^find: .*async"):
        journal.once("{order}", find=Charger())(charge)


@pytest.mark.parametrize("inner", [acharge, sync_to_async(charge)], ids=["async def", "asgiref"])
def test_a_sync_wrapper_that_runs_its_coroutine_to_the_end_still_works(journal, inner):
    wrapper = wraps(inner)(lambda order: asyncio.run(inner(order)))
    if inspect.iscoroutinefunction(wrapper):
        pytest.skip("`wraps` has copied the mark, so Python itself calls this wrapper async")
    gated = journal.once("{order}")(wrapper)
    assert gated(17) == gated(17)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_sync_wrapper_that_hands_back_the_unstarted_coroutine_leaves_it_ready(journal, layers):
    function = acharge
    for _ in range(layers):
        function = passing_on(function)
    with pytest.raises(TypeError, match="returned a coroutine"):
        journal.once("{order}")(function)(17)
    assert state(journal) is READY


def started(order):
    coroutine = acharge(order)
    coroutine.send(None)
    return coroutine


def marked_first(order):
    require_attempt().begin_effect()
    return acharge(order)


@pytest.mark.parametrize(
    "function",
    [
        lambda order: acharge(order),
        wraps(acharge)(lambda order: started(order)),
        wraps(acharge)(lambda order: asyncio.sleep(0)),
        wraps(acharge)(lambda order: marked_first(order)),
    ],
    ids=["no wrapper", "started", "another function's", "after a mark"],
)
def test_any_other_returned_coroutine_leaves_an_unwatched_operation_quarantined(journal, function):
    with pytest.raises(TypeError, match="returned a coroutine"):
        journal.once("{order}")(function)(17)
    assert state(journal) is QUARANTINED


def test_a_returned_httpx_stream_is_refused_unsent_and_can_be_tried_again(journal):
    with FaultServer() as server, httpx.Client() as client:

        @journal.once("{order}", watch(client))
        def send(order):
            return client.stream("POST", server.url)

        with pytest.raises(TypeError, match="outside the attempt"):
            send(17)
        assert (state(journal), server.commits) == (READY, 0)


def test_a_returned_aiohttp_request_that_nobody_awaited_does_not_complete(journal):
    @journal.once("{order}", intent=None)
    async def send(order, session, url):
        return session.post(url)

    async def main(url):
        async with aiohttp.ClientSession() as session:
            await send(17, session, url)

    with FaultServer() as server, pytest.raises(TypeError, match="outside the attempt"):
        asyncio.run(main(server.url))
    assert (state(journal), server.commits) == (QUARANTINED, 0)


@contextmanager
def lazily():
    yield


@asynccontextmanager
async def alazily():
    yield


@pytest.mark.parametrize("manager", [lazily, alazily])
@pytest.mark.parametrize(("watchers", "expected"), [([manual], READY), ([], QUARANTINED)])
def test_an_unentered_contextlib_manager_is_refused_like_a_generator(
    journal, caplog, manager, watchers, expected
):
    with pytest.raises(TypeError, match="outside the attempt"):
        journal.once(str, *watchers)(lambda order: manager())(17)
    assert state(journal) is expected
    assert "completes without" not in caplog.text


class LazyRequest:
    def __enter__(self): ...
    def __exit__(self, *_): ...


class AsyncLazyRequest:
    async def __aenter__(self): ...
    async def __aexit__(self, *_): ...


def entered():
    manager = lazily()
    manager.__enter__()
    return manager


MAYBE_LAZY = [LazyRequest, AsyncLazyRequest, entered, io.BytesIO, Future, lambda: map(str, [1])]


@pytest.mark.parametrize("make", MAYBE_LAZY)
@pytest.mark.parametrize("annotations", [{}, {"return": None}])
def test_a_result_that_may_be_lazy_is_a_doubt_when_no_mark_stands(journal, make, annotations):
    def send(order):
        require_attempt().begin_effect().refute()
        return make()

    send.__annotations__ = annotations
    with pytest.raises(TypeError, match="^once: the function returned a"):
        journal.once("{order}", manual)(send)(17)
    with pytest.raises(QuarantinedError):
        journal.once("{order}", manual)(send)(17)


@pytest.mark.parametrize("make", MAYBE_LAZY)
def test_a_result_that_may_be_lazy_completes_when_a_mark_stands(journal, make):
    journal.once("{order}", manual)(lambda order: require_attempt().begin_effect() and make())(17)
    assert state(journal) is COMPLETED


def test_a_finished_response_completes_an_unwatched_call_though_it_is_a_context_manager(journal):
    with FaultServer() as server:
        response = journal.once("{order}")(lambda order: requests.post(server.url, timeout=30))(17)
    assert (response.status_code, state(journal), server.commits) == (200, COMPLETED, 1)


@pytest.mark.parametrize("annotations", [{}, {"return": Path}])
def test_a_returned_path_completes_without_a_mark(journal, annotations):
    def write(order):
        return Path("report.txt")

    write.__annotations__ = annotations
    assert journal.once("{order}", manual)(write)(17) == Path("report.txt")
    assert state(journal) is COMPLETED


@dataclasses.dataclass
class Reservation(LazyRequest):
    seat: int


def test_a_context_manager_that_can_be_replayed_completes_without_a_mark(journal):
    @journal.once("{order}", manual)
    def reserve(order) -> Reservation:
        return Reservation(4)

    assert reserve(17) == reserve(17) == Reservation(4)
