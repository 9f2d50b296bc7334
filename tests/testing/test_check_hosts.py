"""Code with its own `https://` address reaches the check, and with `hosts` nothing else."""

import asyncio
import multiprocessing
import os
import socket
import ssl
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from socket import getaddrinfo
from urllib.parse import urlsplit

import aiohttp
import certifi
import httplib2
import httpx
import pytest
import requests
import urllib3
import uvloop

from recovery_evidence.testing import check_http
from recovery_evidence.testing._sockets import network
from tests.support.checks import failed_cases, failure_of, on_one_line, post
from tests.support.fault_server import HOST, Listener, authority, client_tls, server_tls

BANK = "api.bank.test"
REFUNDS = f"https://{BANK}/refunds"
ONE_CASE = "POST /refunds: 500 after the commit"


@pytest.fixture(scope="module")
def earlier_context():
    """It trusts nobody."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def with_urllib(url, context=None):
    urllib.request.urlopen(url, b"17", timeout=60, context=context).close()


def with_requests(url, context):
    requests.post(url, "17", timeout=60).raise_for_status()


def with_httplib2(url, context):
    http = httplib2.Http(timeout=60)
    status = http.request(url, "POST", "17")[0].status
    http.close()
    assert status == 200


async def with_httpx(url, context):
    assert isinstance(asyncio.get_running_loop(), asyncio.SelectorEventLoop)
    async with httpx.AsyncClient(verify=context) as client:
        (await client.post(url, content="17")).raise_for_status()


async def with_aiohttp(url, context):
    async with aiohttp.request("POST", url, data="17", raise_for_status=True):
        pass


def under_uvloop(url, context):
    uvloop.run(with_httpx(url, context))


@pytest.mark.parametrize(
    ("send", "origin"),
    [
        (with_urllib, "https://API.Bank.test.:8443"),
        (with_urllib, f"http://{BANK}"),
        (with_httpx, f"https://{BANK}"),
        (with_aiohttp, f"https://{BANK}"),
        (under_uvloop, f"https://{BANK}"),
        pytest.param(with_requests, f"https://{BANK}", marks=pytest.mark.large),
        pytest.param(with_httplib2, f"https://{BANK}", marks=pytest.mark.large),
    ],
)
def test_a_listed_name_leads_to_the_check_on_any_port(send, origin, earlier_context):
    def run(service):
        return send(f"{origin}/refunds", earlier_context)

    def fake(request):
        names.add(request.headers["Host"].lower()[: len(BANK)])

    names = set()
    assert check_http(run, fake, hosts=[BANK], only=ONE_CASE).finished == 0
    assert names == {BANK}
    assert earlier_context.get_ca_certs() == []


def test_a_thread_from_before_the_check_is_led_there_too(earlier_context):
    def run(service):
        pool.submit(with_urllib, REFUNDS, earlier_context).result()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert check_http(run, hosts=[BANK], only=ONE_CASE).cases == 1


def connect_by_name(name):
    with socket.socket() as connection:
        connection.connect((name, 443))


def datagram_by_name(name):
    with socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.sendto(b"17", (name, 443))


@pytest.mark.parametrize(
    "reach",
    [
        lambda name: getaddrinfo(name.encode(), 443),
        lambda name: socket.gethostbyname(name),
        lambda name: socket.gethostbyname_ex(name),
        connect_by_name,
        datagram_by_name,
    ],
)
def test_with_hosts_no_other_name_is_looked_up(reach):
    text = failure_of(check_http, lambda service: reach("login.bank.test"), hosts=[BANK])
    assert "login.bank.test is not in hosts=" in on_one_line(text)


def test_a_fallback_to_another_host_fails_the_check_although_run_hides_it(earlier_context):
    def run(service):
        try:
            with_urllib(REFUNDS, earlier_context)
        except OSError:
            with suppress(OSError):
                with_urllib("https://spare.bank.test/refunds", earlier_context)

    text = failure_of(check_http, run, hosts=[BANK], only=ONE_CASE)
    assert "spare.bank.test is not in hosts=" in on_one_line(text)


def test_with_hosts_a_connection_from_before_the_check_sends_nothing(monkeypatch):
    monkeypatch.setattr(network, "_is_this_machine", lambda host: False)
    with (
        socket.create_server((HOST, 0)) as real_host,
        socket.create_connection(real_host.getsockname()) as kept_alive,
        real_host.accept()[0] as accepted,
    ):
        failure_of(check_http, lambda service: kept_alive.sendall(b"17"), hosts=[BANK])
        kept_alive.sendall(b"afterwards")
        assert accepted.recv(99) == b"afterwards"


def test_with_hosts_a_proxy_from_the_environment_gets_nothing(monkeypatch, earlier_context):
    def run(service):
        with httpx.Client(verify=earlier_context) as client:
            client.post(REFUNDS).raise_for_status()

    with socket.create_server((HOST, 0)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", "http://{}:{}".format(*proxy.getsockname()))
        assert check_http(run, hosts=[BANK], only=ONE_CASE).cases == 1
        with httpx.Client(verify=earlier_context) as earlier_client:
            text = failure_of(check_http, lambda s: earlier_client.post(REFUNDS), hosts=[BANK])
        assert "run cannot use a proxy" in on_one_line(text)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.parametrize(
    "start",
    [
        lambda path: subprocess.run(["touch", path]),
        lambda path: os.system(f"touch {path}"),
        lambda path: os.waitpid(os.posix_spawnp("touch", ["touch", path], {}), 0),
        lambda path: multiprocessing.get_context("spawn").Process(target=path.touch).start(),
    ],
)
def test_with_hosts_no_program_starts(start, path):
    text = failure_of(check_http, lambda service: start(path), hosts=[BANK])
    assert "run cannot start a program" in on_one_line(text)
    assert not path.exists()


@pytest.mark.parametrize("hosts", [[], [BANK]])
def test_a_uvloop_from_before_the_check_cannot_connect(hosts):
    def run(service):
        runner.run(asyncio.open_connection(HOST, urlsplit(service.url).port))

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        assert "Make the loop in run" in on_one_line(failure_of(check_http, run, hosts=hosts))


def test_under_uvloop_code_that_starts_over_after_a_refusal_fails(earlier_context):
    async def order(service):
        for _ in range(3):
            with suppress(httpx.ConnectError):
                await with_httpx(f"{service.url}/charges", earlier_context)
                return await with_httpx(f"{service.url}/mails", earlier_context)
        raise ConnectionError

    only = "POST /mails: connection refused"
    text = failure_of(check_http, lambda service: uvloop.run(order(service)), only=only)
    assert "POST /charges was committed twice" in text


@pytest.mark.parametrize(
    ("hosts", "error"),
    [
        (BANK, TypeError),
        ([17], TypeError),
        ([f"https://{BANK}"], ValueError),
        ([f"{BANK}:443"], ValueError),
        (["*.bank.test"], ValueError),
        ([HOST], ValueError),
        (["localhost"], ValueError),
        (iter(lambda: BANK, None), ValueError),
    ],
)
def test_bad_hosts_are_refused_before_run_is_called(hosts, error):
    with pytest.raises(error, match="hosts: expected"):
        check_http(lambda service: pytest.fail("it ran"), hosts=hosts)


# The certificate.


@pytest.mark.large
def test_a_retry_policy_that_is_mounted_on_https_alone_is_tried():
    def run(service):
        with requests.Session() as session:
            retry = urllib3.Retry(5, backoff_factor=9, status_forcelist=[500], allowed_methods=None)
            session.mount("https://", requests.adapters.HTTPAdapter(max_retries=retry))
            session.post(f"{service.url}/refunds", service.name, timeout=60).raise_for_status()

    assert failed_cases(failure_of(check_http, run, only=ONE_CASE)) == {ONE_CASE}


@pytest.mark.large
def test_a_program_that_distrusts_the_certificate_is_told_of_tls_false():
    def run(service):
        code = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], b'17')"
        command = [sys.executable, "-c", code, f"{service.url}/refunds"]
        subprocess.run(command, check=True, capture_output=True)

    assert "Pass tls=False" in on_one_line(failure_of(check_http, run))
    assert check_http(run, tls=False, only=ONE_CASE).cases == 1


class Other(Listener):
    def serve(self, connection):
        server_tls().wrap_socket(connection, server_side=True).close()


def greet(context, server):
    connection = socket.create_connection((HOST, server.port))
    context.wrap_socket(connection, server_hostname=HOST).close()


def test_another_tls_server_is_still_verified_by_the_clients_own_context(earlier_context):
    def run(service):
        greet(client_tls(), other)
        with pytest.raises(ssl.SSLCertVerificationError):
            greet(earlier_context, other)
        post(service, "/refunds")

    with Other() as other:
        other.open()
        assert check_http(run, only=ONE_CASE).cases == 1


def test_a_context_that_run_made_trusts_its_own_authorities_during_the_check_and_after(path):
    def run(service):
        contexts.append(ssl.create_default_context(cafile=path))
        if len(contexts) == 1:
            greet(contexts[0], other)
        with_urllib(f"{service.url}/refunds", contexts[-1])
        del contexts[1:-1]

    contexts = []
    path.write_bytes(Path(certifi.where()).read_bytes() + authority().cert_pem.bytes())
    with Other() as other:
        other.open()
        check_http(run, only=ONE_CASE)
        greet(contexts[-1], other)
    assert contexts[-1].get_ca_certs() == contexts[0].get_ca_certs()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_with_hosts_a_proxy_that_the_code_names_gets_nothing(scheme):
    with socket.create_server((HOST, 0)) as proxy:
        proxies = {scheme: f"http://{HOST}:{proxy.getsockname()[1]}"}

        def run(service):
            requests.post(f"{scheme}://{BANK}/refunds", proxies=proxies, timeout=5)

        assert "cannot use a proxy" in on_one_line(failure_of(check_http, run, hosts=[BANK]))
        with proxy.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_with_hosts_a_timer_that_would_outlive_the_check_is_cancelled_and_fails_it():
    timers = []

    def run(service):
        try:
            with_urllib(REFUNDS)
        except OSError:
            timers.append(threading.Timer(3600, with_urllib, [REFUNDS]))
            timers[-1].start()
            raise

    assert "left a timer" in failure_of(check_http, run, hosts=[BANK], only=ONE_CASE)
    assert [timer.is_alive() for timer in timers] == [False]


def test_with_hosts_a_variable_that_run_sets_stays(monkeypatch):
    def run(service):
        monkeypatch.setenv("SET_AT_IMPORT", "1")
        with_urllib(REFUNDS)

    check_http(run, hosts=[BANK], only=ONE_CASE)
    assert (os.environ["SET_AT_IMPORT"], os.environ.get("no_proxy")) == ("1", None)
