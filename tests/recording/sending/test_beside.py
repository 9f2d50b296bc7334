"""Work in other threads and processes, which an attempt starts or merely reaches."""

import asyncio
import logging.handlers
import multiprocessing.pool
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import httpx
import pytest
import trio
from asgiref.sync import async_to_sync

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import AttemptSealedError, NotDoneError
from tests.support import forks, wait_until
from tests.support.clients import Httpx, through_http_client
from tests.support.deliveries import deliver, error_of, then_fail
from tests.support.journals import COMPLETED, QUARANTINED, READY


def in_a_thread(job):
    thread = threading.Thread(target=error_of, args=[job])
    thread.start()
    thread.join()


@pytest.fixture(params=["pool", "older pool", "run_in_executor", "to_thread", "anyio", "thread"])
def elsewhere(request, stack):
    """Runs a job in another thread, waits for it, and ignores its error."""
    pool, runner = stack.enter_context(ThreadPoolExecutor(1)), stack.enter_context(Loop())
    if request.param == "older pool":
        pool.submit(int).result()

    async def in_the_loops_executor(job):
        await asyncio.get_running_loop().run_in_executor(None, error_of, job)

    return {
        "run_in_executor": lambda job: runner(in_the_loops_executor(job)),
        "to_thread": lambda job: runner(asyncio.to_thread(error_of, job)),
        "anyio": lambda job: runner(anyio.to_thread.run_sync(error_of, job)),
        "thread": in_a_thread,
    }.get(request.param, lambda job: pool.submit(job).exception())


class Loop(asyncio.Runner):
    """It outlives the attempt, as a server's does, and so do its threads."""

    def __call__(self, coroutine):
        return self.get_loop().run_until_complete(coroutine)


@pytest.mark.parametrize(
    ("fault", "fails", "ending", "commits"),
    [
        ("commit, 200", False, (COMPLETED, None), 1),
        ("commit, 200", True, (QUARANTINED, KeyError), 1),
        ("commit, reset", False, (QUARANTINED, NotDoneError), 1),
        ("refused", False, (READY, NotDoneError), 0),
    ],
)
def test_a_write_from_a_thread_that_the_function_waits_for_is_the_attempts_own(
    elsewhere, post, serve, fault, fails, ending, commits
):
    server = serve(fault)

    def work():
        elsewhere(lambda: post(server.url))

    assert deliver(then_fail(work) if fails else work, watched_clients, times=2) == ending
    assert server.commits == commits


def test_a_watched_client_may_send_from_a_thread_that_the_function_joins(serve, stack):
    client, server = stack.enter_context(Httpx()), serve()
    ending = deliver(lambda: in_a_thread(lambda: client.send("POST", server.url)), client.watch())
    assert (ending, server.commits) == ((COMPLETED, None), 1)


def test_a_pools_job_can_send_nothing_once_its_attempt_has_failed(post, serve):
    server, go, jobs = serve(), threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        work = then_fail(lambda: jobs.append(pool.submit(lambda: go.wait(20) and post(server.url))))
        deliver(work, watched_clients)
        go.set()
        assert type(jobs[0].exception()) is AttemptSealedError
        pool.submit(post, f"{server.url}/unrelated").result()
    assert server.committed == ["/unrelated"]


def test_a_pools_job_that_outlives_a_completed_attempt_may_still_send(post, serve):
    server, go = serve(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        deliver(lambda: pool.submit(lambda: go.wait(20) and post(server.url)), watched_clients)
        go.set()
    assert server.commits == 1


class Worker(threading.Thread):
    """A library's lasting thread, which starts at its first job."""

    def __init__(self):
        super().__init__(daemon=True)
        self.jobs, self.errors = queue.Queue(), queue.Queue()

    def run(self):
        for job in iter(self.jobs.get, None):
            self.errors.put(error_of(job))

    def do(self, job):
        if self.ident is None:
            self.start()
        self.jobs.put(job)
        return self.errors.get(timeout=20)


@pytest.fixture
def worker():
    worker = Worker()
    yield worker
    worker.jobs.put(None)


def test_a_thread_that_is_alive_when_its_attempt_fails_forbids_a_retry(worker, post, serve):
    assert deliver(then_fail(worker.do, int), watched_clients).state is QUARANTINED
    assert worker.do(lambda: post(serve().url)) is None


@pytest.mark.parametrize("fault", ["refused", "503"])
def test_a_living_threads_failure_neither_blocks_nor_fails_a_payment(
    worker, post, serve, run, fault
):
    collector, bank = serve(fault), serve()

    def work():
        assert worker.do(lambda: post(f"{collector.url}/events"))
        post(bank.url)

    assert (run(work), bank.commits) == ((COMPLETED, None), 1)


def test_a_living_threads_doubt_binds_that_thread(worker, post, serve, run):
    server = serve("commit, 502")
    run(lambda: [worker.do(lambda: post(server.url)) for _ in range(2)])
    assert server.commits == 1


def test_a_second_thread_cannot_repeat_the_write_of_one_that_has_ended(post, serve, run):
    server = serve("commit, 502")
    ending = run(lambda: [in_a_thread(lambda: post(server.url)) for _ in range(2)])
    assert (ending.state, server.commits) == (QUARANTINED, 1)


def test_an_attempt_in_a_thread_that_another_attempt_started_is_not_nested(worker, post, serve):
    deliver(then_fail(worker.do, int), watched_clients)
    server, endings = serve(), []
    worker.do(lambda: endings.append(deliver(lambda: post(server.url), watched_clients)))
    assert (endings, server.commits) == ([(COMPLETED, None)], 1)


@pytest.mark.parametrize("reached", ["older thread", "worker of an ended attempt", "ThreadPool"])
def test_a_write_that_reaches_an_older_thread_forbids_a_retry(worker, post, serve, stack, reached):
    server, do = serve(), worker.do
    if reached == "ThreadPool":
        do = stack.enter_context(multiprocessing.pool.ThreadPool(1)).apply
    deliver(lambda: do(int)) if "attempt" in reached else do(int)
    ending = deliver(then_fail(do, lambda: post(server.url)), watched_clients, times=2)
    assert (ending.state, server.commits) == (QUARANTINED, 1)


def test_other_traffic_does_not_cost_a_refused_write_its_retry(worker, post, serve):
    server = serve()
    worker.do(int)

    def work():
        worker.do(lambda: post(server.url))
        post(server.dead.url)

    assert deliver(work, watched_clients).state is READY


@pytest.mark.parametrize("traffic", ["a read", "another attempt's write"])
def test_only_a_write_outside_any_attempt_moves_the_count(worker, post, serve, traffic):
    url = serve().url
    worker.do(int)
    jobs = {
        "a read": lambda: httpx.get(url, verify=False),
        "another attempt's write": lambda: deliver(lambda: post(url)),
    }
    assert deliver(then_fail(worker.do, jobs[traffic]), watched_clients).state is READY


def test_a_fork_forbids_a_retry_and_its_child_is_refused_nothing(serve):
    server = serve("commit, 502")

    def child():
        for _ in range(2):
            through_http_client(server.url)

    ending = deliver(then_fail(lambda: forks.finish(forks.start(child))), watched_clients)
    assert (ending, server.commits) == ((QUARANTINED, KeyError), 2)


@pytest.mark.parametrize("collector", ["refused", "503", "commit, 200"])
@pytest.mark.parametrize(("bank", "state"), [("refused", READY), ("commit, 200", COMPLETED)])
def test_what_a_logging_handler_sends_is_outside_the_attempt(
    post, serve, monkeypatch, collector, bank, state
):
    monkeypatch.setattr(logging, "raiseExceptions", False)
    logger, url = logging.Logger("shop"), serve(bank).url
    address = f"127.0.0.1:{serve(collector).port}"
    logger.addHandler(logging.handlers.HTTPHandler(address, "/log", method="POST"))
    assert deliver(lambda: (logger.error("paying"), post(url)), watched_clients).state is state


def test_a_task_that_outlives_its_failed_attempt_sends_nothing(serve, operation):
    server = serve()

    async def main():
        async with httpx.AsyncClient(verify=False) as client:
            with suppress(KeyError):
                async with operation.attempt(watched_clients):
                    task = asyncio.create_task(client.post(server.url))
                    raise KeyError
            with pytest.raises(AttemptSealedError):
                await task

    asyncio.run(main())
    assert server.seen == []


def test_a_task_that_outlives_a_failed_bare_attempt_may_still_read(serve, operation):
    """It may be a library's lasting task, and there is no retry for it to disturb."""

    async def main():
        async with httpx.AsyncClient(verify=False) as client:
            with suppress(KeyError):
                async with operation.attempt():
                    task = asyncio.create_task(client.get(serve().url))
                    raise KeyError
            return await task

    assert asyncio.run(main()).status_code == 200


def test_the_thread_in_which_trio_looks_up_a_name_costs_no_retry(serve, operation):
    async def main():
        async with httpx.AsyncClient(verify=False) as client, operation.attempt(watched_clients):
            await client.post(f"http://localhost:{serve('refused').port}")

    with pytest.raises(httpx.ConnectError):
        trio.run(main)
    assert operation.state is READY


def test_a_write_that_is_under_way_in_a_started_thread_is_not_sent_by_its_starter(post, serve, run):
    """The function has given up waiting for its thread, and tries by itself."""
    server = serve("commit, hang")

    def work():
        threading.Thread(target=error_of, args=[lambda: post(server.url)]).start()
        wait_until(lambda: server.commits)
        post(server.url)

    assert (run(work).state, server.commits) == (QUARANTINED, 1)


def test_a_failed_attempt_that_used_asgiref_leaves_its_thread_free(post, serve):
    """asgiref copies a pool job's context back into its caller's."""
    assert deliver(then_fail(async_to_sync(asyncio.sleep), 0), watched_clients) == (READY, KeyError)
    post((server := serve()).url)
    assert server.commits == 1
