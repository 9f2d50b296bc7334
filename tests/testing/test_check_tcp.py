"""`check_tcp` on real servers. Each server's own data is the count."""

import asyncio
import smtplib
import socket
from contextlib import closing, suppress
from types import SimpleNamespace

import psycopg
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from recovery_evidence._util import bounds
from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import SqliteJournal, manual
from recovery_evidence.testing import check_tcp
from tests.support.checks import failed_cases, failure_of, on_one_line
from tests.support.fault_server import HOST, Listener, client_tls, server_tls
from tests.support.mail_server import MailServer
from tests.support.postgres import new_schema, url_at
from tests.support.redis_server import RedisServer

CUT_BEFORE, CUT_AFTER = "cut before the server gets it", "cut after the server has answered"
SILENCE, KILL_AFTER = "silence after the server has answered", "kill after the server has answered"


def faults_of(text):
    """The failing cases, which must all concern one turn."""
    turns, faults = zip(*(case.split(": ") for case in failed_cases(text)), strict=True)
    assert len(set(turns)) == 1, text
    return set(faults)


# A protocol of lines, plain or under TLS.


class Shop(Listener):
    """Takes one order on each line, and answers with a line."""

    def __init__(self, tls=False):
        super().__init__()
        self.orders, self.tls, self.address = [], tls and server_tls(), (HOST, self.port)
        self.open()

    def serve(self, connection):
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True)
        with connection, connection.makefile("rb") as lines:
            for line in lines:
                self.orders.append(line.decode().strip())
                connection.sendall(b"ok\n")


@pytest.fixture
def shop():
    with Shop() as shop:
        yield shop


def order(service, timeout=20, *, tls=False, half_close=False):
    connection = socket.create_connection(service.address, 20)
    connection.settimeout(timeout)
    if tls:
        connection = client_tls().wrap_socket(connection, server_hostname=HOST)
    with connection:
        connection.sendall(f"{service.name}\n".encode())
        if half_close:
            connection.shutdown(socket.SHUT_WR)
        if connection.recv(9) != b"ok\n":
            raise ConnectionError


def order_with_a_retry(service, *arguments, **options):
    try:
        order(service, *arguments, **options)
    except OSError:
        order(service, 20, **options)


def test_check_tcp_reports_the_turn_that_went_twice_without_its_bytes(shop):
    def run(service):
        order_with_a_retry(service, 20)

    text = failure_of(check_tcp, run, shop.address, commits=shop.orders.count)
    assert text.splitlines()[:7] == [
        "check_tcp: 2 of 3 cases failed, in 1 way.",
        "",
        "1. The effect was committed twice, but a run without a fault commits it once.",
        "   What happened:",
        "     turn 1: the client sent 22 bytes on connection 1; the server answered, but then the "
        "connection was cut",
        "     turn 2: the client sent 22 bytes on connection 2, the same as in turn 1; the server "
        "answered",
        "     run returned",
    ]
    assert faults_of(text) == {CUT_AFTER, SILENCE}
    assert "case-" not in text


@pytest.mark.large
def test_check_tcp_finds_a_duplicate_under_tls():
    def run(service):
        order_with_a_retry(service, 20, tls=True)

    with Shop(tls=True) as shop:
        text = failure_of(check_tcp, run, shop.address, commits=shop.orders.count)
    assert any(case.endswith(CUT_AFTER) for case in failed_cases(text))
    assert "committed twice" in text


def test_check_tcp_answers_a_client_that_has_closed_its_sending_half(shop):
    def run(service):
        order_with_a_retry(service, half_close=True)

    only = f"turn 1: {CUT_AFTER}"
    text = failure_of(check_tcp, run, shop.address, commits=shop.orders.count, only=only)
    assert "committed twice" in text


def test_check_tcp_finds_work_lost_by_an_async_client_that_awaits_no_answer(shop):
    async def run(service):
        _, writer = await asyncio.open_connection(*service.address)
        with closing(writer):
            writer.write(f"{service.name}\n".encode())
        with suppress(ConnectionError):
            await writer.wait_closed()

    text = failure_of(check_tcp, run, shop.address, commits=shop.orders.count)
    assert faults_of(text) == {CUT_BEFORE}
    assert "Work was lost" in text


def test_check_tcp_shows_a_turn_that_was_sent_again_on_the_same_connection(shop):
    def run(service):
        with socket.create_connection(service.address, 20) as connection:
            connection.sendall(f"{service.name}\n".encode())
            try:
                connection.recv(9)
            except TimeoutError:
                connection.sendall(f"{service.name}\n".encode())

    only = f"turn 1: {SILENCE}"
    text = failure_of(check_tcp, run, shop.address, commits=shop.orders.count, only=only)
    assert "turn 2: the client sent 22 bytes on connection 1, the same as in turn 1" in text


def test_check_tcp_says_so_when_the_server_does_not_read_a_turn(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_PROVIDER_SECONDS", 0.5)
    monkeypatch.setattr(bounds, "MAX_SILENCE_SECONDS", 0.05)

    def run(service):
        with socket.create_connection(service.address, 20) as connection:
            connection.sendall(bytes(15_000_000))
            connection.recv(1)

    with socket.create_server((HOST, 0)) as deaf:
        text = failure_of(check_tcp, run, deaf.getsockname(), commits=len)
    assert "your server did not read a whole turn within 0.5 seconds" in text


@pytest.mark.parametrize("crashes", [False, True])
def test_check_tcp_fails_a_client_that_goes_around_the_relay(shop, crashes):
    def run(service):
        try:
            order(service)
        except OSError:
            order(SimpleNamespace(address=shop.address, name="unseen"))

    text = failure_of(check_tcp, run, shop.address, commits=shop.orders.count, crashes=crashes)
    assert "run went around the relay" in on_one_line(text)


def test_check_tcp_tells_a_client_that_has_no_timeout(shop):
    with pytest.warns(UserWarning, match="check_tcp.*no timeout"):
        report = check_tcp(lambda s: order(s, None), shop.address, commits=shop.orders.count)
    assert (report.cases, report.finished) == (3, 1)


def test_check_tcp_stops_a_turn_that_is_too_large(shop, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_BODY_BYTES", 10)
    text = failure_of(check_tcp, order, shop.address, commits=shop.orders.count)
    assert "more than 10 bytes in one turn" in text


def test_check_tcp_raises_the_error_of_a_server_that_is_not_there():
    with Listener() as closed, pytest.raises(ConnectionRefusedError) as caught:
        check_tcp(order, (HOST, closed.port), commits=lambda name: 0)
    assert "could not connect to the server" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("address", "commits", "error", "message"),
    [
        (("redis.test", 6379), len, ValueError, "address: expected localhost or a loopback"),
        ("127.0.0.1:6379", len, TypeError, "address: expected a tuple"),
        ((HOST, 0), len, ValueError, "address's port"),
        ((HOST, 6379), None, TypeError, "commits: expected a function"),
    ],
)
def test_check_tcp_refuses_a_bad_argument_before_it_calls_run(address, commits, error, message):
    with pytest.raises(error, match=message):
        check_tcp(lambda service: pytest.fail("it ran"), address, commits=commits)


# Redis.


@pytest.fixture(scope="module")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def check_redis(redis_server):
    """The effect is an entry in the list that has the case's name."""

    def check(work, retries, **options):
        def run(service):
            retry = Retry(NoBackoff(), retries)
            with redis.Redis(*service.address, socket_timeout=20, retry=retry) as client:
                work(client, service.name)

        with redis.Redis(*redis_server.address) as direct:
            return check_tcp(run, redis_server.address, commits=direct.llen, **options)

    return check


@pytest.mark.large
def test_check_tcp_finds_that_redis_py_resends_a_push(check_redis):
    text = failure_of(check_redis, lambda client, name: client.rpush(name, "job"), retries=3)
    assert faults_of(text) == {CUT_AFTER, SILENCE}


@pytest.mark.large
def test_check_tcp_passes_a_redis_script_that_pushes_only_once(check_redis):
    script = "if redis.call('SET', KEYS[2], 1, 'NX') then redis.call('RPUSH', KEYS[1], 'job') end"

    def push_once(client, name):
        client.eval(script, 2, name, f"{name}:done")

    report = check_redis(push_once, retries=3, crashes=True)
    assert report.finished == report.cases >= 6


# SMTP.


@pytest.fixture
def check_mail(path):
    with MailServer() as server, SqliteJournal(path) as journal:

        def check(send, watcher, **options):
            def run(service):
                with journal.operation(service.name).attempt(watcher) as attempt:
                    send(service, attempt)

            def commits(name):
                return server.delivered.count(f"{name}@example.com")

            return check_tcp(run, server.address, commits=commits, crashes=True, **options)

        yield check


@pytest.mark.large
def test_check_tcp_passes_a_mail_that_an_attempt_watches(check_mail):
    def send(service, attempt):
        with closing(smtplib.SMTP(*service.address, "localhost", timeout=20)) as smtp:
            smtp.sendmail("shop@example.com", [f"{service.name}@example.com"], "Welcome")

    report = check_mail(send, watched_clients)
    # The turns are EHLO, MAIL, RCPT, DATA and the message. The mark comes before the last two.
    assert (report.cases, report.finished) == (1 + 5 * 5, 1 + 3 * 5)


@pytest.mark.large
@pytest.mark.parametrize("fault", [CUT_AFTER, KILL_AFTER])
def test_check_tcp_fails_a_mail_that_is_marked_late(check_mail, fault):
    def send(service, attempt):
        lines = "HELO shop", "MAIL FROM:<shop@example.com>", f"RCPT TO:<{service.name}@example.com>"
        with socket.create_connection(service.address, 20) as connection:
            connection.recv(999)
            for line in (*lines, "DATA", "Welcome\r\n."):
                connection.sendall(f"{line}\r\n".encode())
                if not connection.recv(999):
                    raise ConnectionError
        attempt.begin_effect()

    assert "committed twice" in failure_of(check_mail, send, manual, only=f"turn 5: {fault}")


# PostgreSQL, whose client connects outside Python and has no read timeout.


@pytest.fixture
def check_insert(postgres, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_SILENCE_SECONDS", 0.2)
    table = new_schema()
    postgres.sql(f"CREATE TABLE {table} (name text)")

    def commits(name):
        return postgres.sql(f"SELECT count(*) FROM {table} WHERE name = %s", name)[0][0]

    def check(work, **options):
        def run(service):
            def insert(before_commit=lambda: None):
                with psycopg.connect(url_at(service.address[1]), gssencmode="disable") as db:
                    db.execute(f"INSERT INTO {table} VALUES (%s)", [service.name])
                    before_commit()

            work(insert, service.name)

        return check_tcp(run, (HOST, postgres.port), commits=commits, **options)

    return check


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:check_tcp. the client outwaited")
def test_check_tcp_finds_that_retrying_a_postgres_transaction_repeats_its_commit(check_insert):
    def retrying(insert, name):
        try:
            insert()
        except psycopg.OperationalError:
            insert()

    text = failure_of(check_insert, retrying)
    assert faults_of(text) == {CUT_AFTER}
    assert "had already taken effect" in on_one_line(text)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:check_tcp. the client outwaited")
def test_check_tcp_passes_a_postgres_transaction_that_marks_before_its_commit(check_insert, path):
    def gated(insert, name):
        with SqliteJournal(path).operation(name).attempt(manual) as attempt:
            insert(before_commit=attempt.begin_effect)

    report = check_insert(gated, crashes=True)
    assert report.cases > 20
    assert report.finished > report.cases / 2
