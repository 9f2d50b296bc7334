"""Pauses and timeouts of `run` pass at once. An hour's wait would hit the bound on a call."""

import asyncio
import ssl
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic, sleep

import aiohttp
import fastapi
import httpx
import pytest
from fastapi.testclient import TestClient

from recovery_evidence.recording import MemoryJournal, OperationState, manual
from recovery_evidence.testing import check_http
from tests.support.checks import Rejected, failed_cases, failure_of, post

HOUR = 3600
REJECTED = "POST /charges: 503 before the commit"
SILENCE = "POST /charges: silence after the commit"
TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def after_a_rejection(pause):
    def run(service):
        try:
            post(service)
        except Rejected:
            pause()
            post(service)

    return run


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    ("pause", "crashes"),
    [
        (lambda: time.sleep(HOUR), False),
        (lambda: sleep(HOUR), True),
        (lambda: in_a_thread(lambda: sleep(HOUR)), False),
        (lambda: asyncio.run(asyncio.sleep(HOUR)), False),
    ],
)
def test_a_pause_after_a_fault_passes_at_once_and_moves_the_clock(pause, crashes):
    def timed_pause():
        before = time.time(), monotonic()
        pause()
        assert HOUR <= monotonic() - before[1] < 2 * HOUR
        assert time.time() - before[0] > HOUR - 1

    run = after_a_rejection(timed_pause)
    assert (
        check_http(
            run, idempotency_key=lambda r: r.body.decode(), crashes=crashes, only=REJECTED
        ).finished
        == 1
    )


def with_urllib(service):
    url = f"{service.url}/charges"
    urllib.request.urlopen(url, b"17", timeout=HOUR, context=TRUSTS_NOBODY).close()


async def with_httpx(service):
    async with httpx.AsyncClient(timeout=HOUR, verify=TRUSTS_NOBODY) as client:
        await client.post(f"{service.url}/charges")


async def with_aiohttp(service):
    async with aiohttp.request("POST", f"{service.url}/charges"):
        pass


async def around_a_thread(service):
    await asyncio.wait_for(asyncio.to_thread(post, service, timeout=None), HOUR)


@pytest.mark.parametrize(
    ("send", "timeout_error", "crashes"),
    [
        (with_urllib, TimeoutError, False),
        (with_urllib, TimeoutError, True),
        (lambda service: asyncio.run(with_httpx(service)), httpx.ReadTimeout, False),
        (lambda service: asyncio.run(with_aiohttp(service)), TimeoutError, True),
        (lambda service: asyncio.run(around_a_thread(service)), TimeoutError, False),
    ],
)
def test_a_clients_own_timeout_fires_during_a_silence(send, timeout_error, crashes):
    def run(service):
        try:
            send(service)
        except timeout_error:
            send(service)

    text = failure_of(check_http, run, crashes=crashes, only=SILENCE)
    assert "committed twice" in text
    assert "run was called again" not in text


def test_a_client_with_no_timeout_is_told_so():
    with pytest.warns(UserWarning, match="no timeout"):
        check_http(lambda service: post(service, timeout=None), only=SILENCE)


def test_a_loop_with_a_deadline_gives_up_in_an_outage():
    def run(service):
        deadline = time.time() + HOUR
        while time.time() < deadline:
            with suppress(Rejected):
                return post(service)
            sleep(HOUR / 10)
        raise TimeoutError

    assert check_http(run, only="POST /charges: outage of 503s").finished == 0


def test_a_pause_in_one_task_fires_no_timeout_of_a_task_that_waits_for_a_slow_fake():
    async def run(service):
        async with httpx.AsyncClient(timeout=60, verify=TRUSTS_NOBODY) as client:
            if (await client.post(f"{service.url}/charges")).is_error:
                pause = asyncio.create_task(asyncio.sleep(HOUR))
                await client.post(f"{service.url}/charges?slow")
                await pause

    def fake(request):
        time.sleep(0.4 if request.query else 0)

    assert check_http(run, fake, only=REJECTED).finished == 1


def test_the_fake_and_the_tests_other_threads_keep_real_time():
    def read_clock(request=None):
        readings.append(time.time())

    def pause():
        sleep(HOUR)
        earlier_pool.submit(read_clock).result()

    readings = []
    with ThreadPoolExecutor(1) as earlier_pool:
        earlier_pool.submit(read_clock).result()
        check_http(after_a_rejection(pause), read_clock, only=REJECTED)
    assert max(readings) <= time.time()


def test_a_daemon_thread_of_run_does_not_move_the_clock():
    def pause():
        before = monotonic()
        threading.Thread(target=sleep, args=[0.5], daemon=True).start()
        threading.Event().wait(0.02)
        moved.append(monotonic() - before)

    moved, started_at = [], monotonic()
    check_http(after_a_rejection(pause), only=REJECTED)
    assert moved[0] <= monotonic() - started_at


def test_a_journals_lease_keeps_real_time():
    def run(service):
        def pause():
            sleep(HOUR)
            with suppress(Exception), operation.attempt(manual, lease=60):
                pass
            states.append(operation.state)

        operation = journal.operation(service.name)
        with operation.attempt(manual, lease=60) as attempt:
            attempt.begin_effect()
            after_a_rejection(pause)(service)

    journal, states = MemoryJournal(), []
    assert check_http(run, only="POST /charges: 429 before the commit").finished == 1
    assert states == [OperationState.RUNNING]


@pytest.mark.large
def test_the_same_check_gives_the_same_verdict_ten_times_beside_a_busy_thread():
    async def run(service):
        for _ in range(3):
            with suppress(httpx.TimeoutException, httpx.ConnectError):
                async with httpx.AsyncClient(verify=TRUSTS_NOBODY) as client:
                    return (await client.post(f"{service.url}/charges")).raise_for_status()
            await asyncio.sleep(60)
        raise ConnectionError

    def spin():
        while not is_over.wait(0.001):
            sum(range(20_000))

    is_over = threading.Event()
    threading.Thread(target=spin).start()
    try:
        texts = {failure_of(check_http, run) for _ in range(10)}
    finally:
        is_over.set()
    assert [failed_cases(text) for text in texts] == [{SILENCE}]


def test_a_timeout_on_a_future_fires_before_the_sockets_longer_one():
    def run(service):
        with ThreadPoolExecutor(2) as pool:
            try:
                pool.submit(post, service, timeout=2 * HOUR).result(HOUR)
            except TimeoutError as error:
                if not error.args:  # the socket's own says "timed out"
                    post(service)

    assert "committed twice" in failure_of(check_http, run, only=SILENCE)


@pytest.mark.parametrize(("clock", "unit"), [("perf_counter", 1), ("monotonic_ns", 10**9)])
def test_the_other_clocks_move_too(clock, unit):
    def pause():
        before = getattr(time, clock)()
        sleep(HOUR)
        assert (getattr(time, clock)() - before) / unit > HOUR - 1

    assert check_http(after_a_rejection(pause), only=REJECTED).finished == 1


def test_an_application_behind_fastapis_test_client_has_the_checks_clock():
    app = fastapi.FastAPI()

    @app.post("/pay")
    async def pay(url: str):
        async with httpx.AsyncClient(timeout=HOUR, verify=TRUSTS_NOBODY) as client:
            await client.post(f"{url}/charges")

    def run(service):
        TestClient(app).post("/pay", params={"url": service.url})

    assert check_http(run, only=SILENCE).cases == 1
