"""When more tasks call a journal than it can serve at once, the wait harms none of them."""

import asyncio
import threading
import time
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

from recovery_evidence.recording import (
    JournalError,
    PostgresJournal,
    SqliteJournal,
    _threads,
    manual,
)
from recovery_evidence.recording._attempt.turns import Turns
from tests.support.journals import COMPLETED, READY, events, succeed
from tests.support.postgres import new_schema


class Jam:
    """An `on_change` that logs each step, and keeps its thread at the claim of the name "jam"."""

    def __init__(self):
        self.steps, self.is_on, self.is_over = [], threading.Event(), threading.Event()

    def __call__(self, event, snapshot):
        if snapshot.name != "jam":
            self.steps.append(f"{snapshot.name} {event}")
        elif event == "started":
            self.is_on.set()
            self.is_over.wait(30)

    async def begin(self, tasks, journal):
        tasks.start_soon(work, journal, "jam")
        await anyio.to_thread.run_sync(self.is_on.wait)


@pytest.fixture
def jam():
    jam = Jam()
    yield jam
    jam.is_over.set()


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, path, jam):
    """It has one thread."""
    if request.param == "sqlite":
        return SqliteJournal(path, on_change=jam)
    url = request.getfixturevalue("postgres").url
    return PostgresJournal(url, schema=new_schema(), connections=1, on_change=jam)


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    return lambda main: anyio.run(main, backend=request.param)


async def work(journal, name):
    async with journal.operation(name).attempt():
        pass


def test_cancelled_tasks_return_at_once_and_their_queued_claims_are_never_written(
    journal, jam, run
):
    async def main():
        async with anyio.create_task_group() as tasks:
            await jam.begin(tasks, journal)
            async with anyio.create_task_group() as callers:
                for number in range(50):
                    callers.start_soon(work, journal, str(number))
                await anyio.wait_all_tasks_blocked()
                callers.cancel_scope.cancel()
            jam.is_over.set()
        await work(journal, "after")

    run(main)
    assert [each.name for each in journal.operations()] == ["after", "jam"]


@pytest.mark.parametrize(
    ("step", "state", "history"),
    [
        ("mark", READY, ["started", "ended_without_effect"]),
        ("receipt", COMPLETED, ["started", "receipt", "completed"]),
    ],
)
def test_a_cancellation_drops_a_queued_mark_and_never_a_queued_receipt(
    journal, jam, run, step, state, history
):
    async def main():
        async with anyio.create_task_group() as tasks:
            go = anyio.Event()
            tasks.start_soon(attempt_with_a_timeout, go)
            while not jam.steps:
                await anyio.sleep(0.001)
            await jam.begin(tasks, journal)
            go.set()
            await anyio.sleep(0.05)
            jam.is_over.set()

    async def attempt_with_a_timeout(go):
        async with journal.operation("a").attempt(manual) as attempt:
            await go.wait()
            with anyio.CancelScope() as scope:
                scope.cancel()
                await (attempt.abegin_effect() if step == "mark" else attempt.aset_receipt("r"))
            assert scope.cancelled_caught

    run(main)
    assert (journal.operation("a").state, events(journal.operation("a"))) == (state, [history])


def test_the_queued_end_of_a_cancelled_task_is_written(journal, jam, run):
    async def stall():
        async with journal.operation("a").attempt(manual):
            is_inside.append(True)
            await anyio.sleep_forever()

    async def main():
        async with anyio.create_task_group() as tasks, anyio.create_task_group() as cancelled:
            cancelled.start_soon(stall)
            while not is_inside:
                await anyio.sleep(0.001)
            await jam.begin(tasks, journal)
            tasks.start_soon(end_jam)
            cancelled.cancel_scope.cancel()

    async def end_jam():
        await anyio.sleep(0.05)
        jam.is_over.set()

    is_inside = []
    run(main)
    assert events(journal.operation("a")) == [["started", "interrupted"]]


@pytest.mark.parametrize("step", ["marked", "receipt", "ended_without_effect", "inner claim"])
def test_the_step_of_an_open_attempt_goes_before_claims_that_were_queued_earlier(
    journal, jam, step
):
    async def open_attempt(is_inside, go):
        async with journal.operation("open").attempt(manual) as attempt:
            is_inside.set()
            await go.wait()
            if step == "marked":
                await attempt.abegin_effect()
            elif step == "receipt":
                await attempt.aset_receipt("r")
            elif step == "inner claim":
                await work(journal, "inner")

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(open_attempt, is_inside := anyio.Event(), go := anyio.Event())
            await is_inside.wait()
            await jam.begin(tasks, journal)
            for number in range(10):
                tasks.start_soon(work, journal, str(number))
            await anyio.wait_all_tasks_blocked()
            go.set()
            await anyio.wait_all_tasks_blocked()
            jam.is_over.set()

    asyncio.run(main())
    assert jam.steps[1] == ("inner started" if step == "inner claim" else f"open {step}")
    claims = [each for each in jam.steps if each.endswith("started") and each[0].isdigit()]
    assert claims == [f"{number} started" for number in range(10)]


def test_a_turn_waits_for_an_earlier_one_though_a_dropped_turn_stood_between_them():
    turns, jammed, idle, order = Turns(), _threads.Threads(1), _threads.Threads(1), []

    async def queue(threads, name):
        turns.use_threads(threads)  # as when attempts on two journals are nested
        await turns.take(lambda _: order.append(name), blocking=False, droppable=True)

    async def main():
        jammed.submit((is_over := threading.Event()).wait)
        places = [(jammed, "first"), (jammed, "dropped"), (idle, "last")]
        tasks = [asyncio.create_task(queue(*each)) for each in places]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait([tasks[2]], timeout=0.1)
        is_over.set()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert order == ["first", "last"]


def test_a_damaged_row_fails_its_own_call_and_none_of_a_long_backlog(postgres, monkeypatch):
    monkeypatch.setattr(_threads, "MAX_LOCK_WAIT_SECONDS", 1.0)
    schema, names = new_schema(), ["damaged", *map(str, range(20))]
    journal = PostgresJournal(postgres.url, schema=schema, connections=1)
    succeed(journal.operation("damaged"))
    postgres.sql(f"UPDATE {schema}.operations SET state = 'nonsense'")

    async def main():
        journal._recorder.threads.submit(partial(time.sleep, 1.2))  # the backlog outlasts the bound
        return await asyncio.gather(
            *[work(journal, each) for each in names], return_exceptions=True
        )

    failed = {name: error for name, error in zip(names, asyncio.run(main()), strict=True) if error}
    assert list(failed) == ["damaged"]
    assert "is corrupt" in str(failed["damaged"])


@pytest.mark.parametrize("seconds", [1, 3, 10])
def test_a_backlog_gives_up_together_however_long_each_failure_takes(monkeypatch, seconds):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_threads, "time", clock)
    threads, is_queued = _threads.Threads(1), threading.Event()

    def fail():  # as under a role's `lock_timeout`
        is_queued.wait(30)
        clock.now += seconds
        raise JournalError

    backlog = [threads.submit(fail) for _ in range(100)]
    is_queued.set()
    assert {type(each.exception()) for each in backlog} == {JournalError}
    assert 10 < clock.now <= 10 + seconds


def test_a_slow_failure_spares_the_backlog_if_other_calls_were_served_meanwhile(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_threads, "time", clock)
    threads = _threads.Threads(2)
    is_waiting, is_queued, gives_up = (threading.Event() for _ in range(3))

    def wait_for_a_locked_row():
        is_waiting.set()
        gives_up.wait(30)
        raise JournalError

    def serve(number):
        is_queued.wait(30)
        clock.now += 1
        if number == 15:
            gives_up.set()
            assert type(stuck.exception()) is JournalError
        return number

    stuck = threads.submit(wait_for_a_locked_row)
    is_waiting.wait(30)
    backlog = [threads.submit(partial(serve, number)) for number in range(30)]
    is_queued.set()
    assert [each.result() for each in backlog] == list(range(30))
