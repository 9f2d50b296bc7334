"""A check ends within its bounds whatever `run` does, and leaves nothing behind."""

import asyncio
import os
import resource
import selectors
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from time import sleep

import pytest

from recovery_evidence._util import bounds
from recovery_evidence.testing import check_http
from tests.support import is_alive, wait_until
from tests.support.checks import failed_cases, failure_of, on_one_line, post, send, twice

with_and_without_crashes = pytest.mark.parametrize("crashes", [False, True])


@pytest.fixture
def short_calls(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_RUN_SECONDS", 0.2)


def sleeps(service):
    time.sleep(1000)


def spins(service):
    while True:
        pass


def swallows_the_first_interruption(service):
    with suppress(BaseException):
        time.sleep(1000)
    time.sleep(1000)


async def awaits_for_ever(service):
    await asyncio.Event().wait()


async def ignores_cancellation(service):
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)


@pytest.mark.usefixtures("short_calls")
@pytest.mark.parametrize(
    ("run", "crashes"),
    [
        (sleeps, False),
        (sleeps, True),
        (spins, False),
        (swallows_the_first_interruption, False),
        (awaits_for_ever, False),
        (ignores_cancellation, False),
    ],
)
def test_a_run_that_hangs_fails_the_check(run, crashes):
    assert "run did not end within 0.2 seconds" in failure_of(check_http, run, crashes=crashes)


@pytest.mark.usefixtures("short_calls")
def test_a_run_that_spins_outside_the_main_thread_fails_the_check():
    with ThreadPoolExecutor(1) as pool:
        assert "did not end within" in pool.submit(failure_of, check_http, spins).result()


@pytest.mark.large
@with_and_without_crashes
def test_a_run_that_sends_for_ever_fails_the_check_with_a_short_history(crashes, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_CASE_REQUESTS", 50)

    def run(service):
        for number in range(10**9):
            with suppress(OSError):
                send(service, "GET", f"/pages/{number}")
            time.sleep(0.01 * (number > 50))

    text = failure_of(check_http, run, crashes=crashes)
    assert "run did not stop within 50 " in text
    assert "... 26 more steps ..." in text


@pytest.mark.parametrize(
    ("leave", "crashes", "reason"),
    [
        (sys.exit, False, "run exited instead of returning or raising"),
        (sys.exit, True, "run exited instead of returning or raising"),
        (lambda: os._exit(3), True, "run exited its process, with the status 3"),
        (lambda: signal.raise_signal(signal.SIGKILL), True, "with the status -9"),
        (lambda: pytest.fail("no"), True, "run was ended by Failed"),
    ],
)
def test_a_run_that_exits_after_a_fault_fails_the_check(leave, crashes, reason):
    def run(service):
        try:
            post(service)
        except ConnectionResetError:
            leave()

    only = "POST /charges: reset before the commit"
    text = failure_of(check_http, run, crashes=crashes, only=only)
    assert reason in text
    assert failed_cases(text) == {only}


def test_a_failure_found_before_the_check_had_to_stop_is_still_reported():
    def run(service):
        try:
            post(service)
        except ConnectionResetError:
            post(service)
        except Exception as error:
            sys.exit() if error.args == (500,) else post(service)

    text = failure_of(check_http, run)
    assert "committed twice" in text
    assert "run exited" in text


def test_a_run_that_sends_an_endless_body_fails_the_check():
    def run(service):
        post(service, body=iter(lambda: b"x" * 65536, None))

    assert "a body of more than 16777216 bytes" in failure_of(check_http, run)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x00\x03\x01 hunter2\r\n\r\n", "not HTTP/1.1"),
        (b"GET / HTTP/1.1\r\nHost: a\r\nhunter2\r\n\r\n", "not HTTP/1.1"),
        (b"GET / HTTP/1.1\r\nCookie: " + b"hunter2" * 50_000, "headers are too long"),
        (b"CONNECT bank.test:443 HTTP/1.1\r\nHost: a\r\n\r\n", "as a proxy"),
        (b"POST http://bank.test/ HTTP/1.1\r\nHost: a\r\n\r\n", "as a proxy"),
    ],
    ids=["binary", "a bad header", "huge headers", "CONNECT", "a whole URL"],
)
def test_a_request_that_the_server_cannot_take_fails_the_check_unquoted(data, reason):
    def run(service):
        with socket.create_connection(
            service.url.removeprefix("https://").split(":")
        ) as connection:
            connection.sendall(data)
            connection.recv(1)

    text = on_one_line(failure_of(check_http, run))
    assert reason in text
    assert "hunter2" not in text


def test_a_fake_that_hangs_fails_the_check(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_PROVIDER_SECONDS", 0.1)
    release = threading.Event()
    text = failure_of(check_http, lambda s: post(s, timeout=0.1), lambda request: release.wait())
    release.set()
    assert "your fake or a hook did not answer within 0.1 seconds" in text


def test_a_refusal_that_an_interrupted_check_still_owed_strikes_no_later_connection():
    def run(service):
        urls.append(service.url)
        if len(urls) > 3:  # the clean runs are over
            raise KeyboardInterrupt
        post(service)

    urls = []
    with pytest.raises(KeyboardInterrupt):
        check_http(run, only="POST /charges: connection refused")
    host, port = urls[0].removeprefix("https://").split(":")
    with socket.create_server((host, int(port))), socket.create_connection((host, port)) as client:
        assert client.getpeername() == (host, int(port))


def test_ctrl_c_in_run_reaches_the_caller():
    def run(service):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check_http(run)


def presses_ctrl_c_after_a_fault(service, test_pid=os.getpid()):  # noqa: B008
    try:
        post(service)
    except OSError:
        os.kill(test_pid, signal.SIGINT)
        threading.Event().wait()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@with_and_without_crashes
@pytest.mark.parametrize(
    ("run", "outcome"),
    [
        (post, nullcontext()),
        (twice(post), pytest.raises(AssertionError)),
        (presses_ctrl_c_after_a_fault, pytest.raises(KeyboardInterrupt)),
    ],
    ids=["a pass", "a failure", "Ctrl-C"],
)
def test_however_a_check_ends_the_process_is_as_it_was(run, outcome, crashes):
    def attributes():
        classes = socket.socket, ssl.SSLSocket, ssl.SSLContext, subprocess.Popen
        owners = time, asyncio, socket, os, subprocess, threading.Thread, selectors.DefaultSelector
        return [dict(vars(owner)) for owner in (*classes, *owners)], dict(os.environ), sleep

    def resources():
        children = Path(f"/proc/self/task/{threading.get_native_id()}/children").read_text()
        descriptors = {f"descriptor {each}" for each in os.listdir("/proc/self/fd")}
        handler = signal.getsignal(signal.SIGURG)
        return {*threading.enumerate(), *children.split(), *descriptors, handler}

    def check(run):
        only = "POST /charges: reset after the commit"
        check_http(run, hosts=["bank.test"], crashes=crashes, idempotency_key=key, only=only)

    key = (lambda request: request.body.decode()) if run is post else None
    before = attributes(), resources()
    with outcome:
        check(run)
    assert attributes() == before[0]
    assert resources() <= before[1]


@pytest.mark.large
def test_a_fork_dies_with_its_parent(tmp_path):
    code = """if True:
        import os, pathlib, sys
        from recovery_evidence.testing import check_http
        def run(service):
            pathlib.Path(sys.argv[1], str(os.getpid())).touch()
            for _ in range(10**9):
                pass
        check_http(run, crashes=True)
    """
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], process_group=0) as parent:
        wait_until(lambda: any(tmp_path.iterdir()))
        os.killpg(parent.pid, signal.SIGTERM)
    [fork] = [int(file.name) for file in tmp_path.iterdir()]
    wait_until(lambda: not is_alive(fork))


@pytest.mark.large
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_errors_of_earlier_cases_keep_no_sockets_open():
    def run(service):
        for number in range(8):
            url = f"{service.url.replace('https', 'http')}/steps/{number}"
            opener.open(url, service.name.encode(), timeout=60).close()

    opener, limits = urllib.request.build_opener(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 32, limits[1]))
    try:
        assert check_http(run).cases >= 8 * 14
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_strategy_loads_no_journal_server_or_tls():
    code = """if True:
        import sys, hypothesis.strategies
        known = set(sys.modules)
        from recovery_evidence import testing
        testing.evidence()
        print(*set(sys.modules) - known)
    """
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"recording", "sqlite3", "_sockets", "h11", "ssl", "trustme", "cryptography"}
    assert "recovery_evidence.testing" in loaded
    assert [name for name in loaded if heavy & set(name.split("."))] == []


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_check_with_crashes_ends_every_process_that_run_started(tmp_path):
    def run(service):
        for pid in (os.getpid(), subprocess.Popen(["sleep", "1000"]).pid):
            (tmp_path / str(pid)).touch()
        post(service)

    failure_of(check_http, run, crashes=True, only="POST /charges: kill after the commit")
    pids = [int(file.name) for file in tmp_path.iterdir()]
    assert len(pids) == 2 * 5
    wait_until(lambda: not any(map(is_alive, pids)))
