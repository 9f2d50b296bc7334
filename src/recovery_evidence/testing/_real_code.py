"""The two checks that run real code, on real sockets and with real kills."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._util.checks import check_int, check_type, wrong_type
from ._sockets.engine import run_check
from ._sockets.http.provider import make_provider
from ._sockets.listener import check_loopback
from ._sockets.reach import http_reach
from ._sockets.report import Report
from ._sockets.tcp import TcpProtocol

__tracebackhide__ = True  # pytest then shows the report, and not the source of this file

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def check_http(
    run: Callable[[Any], object],
    provider: str | Callable[[Any], object] | None = None,
    *,
    hosts: Iterable[str] = (),
    tls: bool = True,
    harmless: Callable[[Any], object] | None = None,
    repeatable: Callable[[Any], object] | None = None,
    idempotency_key: str | Callable[[Any], object] | None = None,
    commits: Callable[[str], int | Mapping[Any, int]] | None = None,
    crashes: bool = False,
    only: str | None = None,
) -> Report:
    """Test that code which sends HTTP requests neither repeats nor loses its work under faults.

    The check puts a loopback server in front of your fake provider, and calls `run` once for each
    case. In each case, one request meets a fault, such as a reset after the provider has committed
    it. A write is any request but GET, HEAD or OPTIONS. It commits if the provider answers it with
    a status below 400. The code under test need not use this library.

    Two laws must hold. Nothing commits more often than in a clean run, which is one with no fault.
    And if `run` returns, nothing has committed less often. To give up, `run` raises, and in an
    outage it has to. If it used a journal and raised, it is called again, as a queue would do.

    After a fault, the pauses of `run` pass at once, and so do its timeouts during a silence. A
    client that has no timeout gets its answer in the end, and you get a warning.

    Commits are counted for each method and path, after one call that warms up caches. Queries and
    bodies are not compared, so a resend with a new nonce is still a duplicate. A part of a path
    that differs between clean runs is shown as `*`. A redirect counts as a commit.

    Call the check from a plain `def` test. `run` has to wait for its own threads, also when it
    raises. A `run` that hangs is stopped with a `BaseException`, which a bare `except:` swallows.
    Off the main thread and on Windows, that arrives only when a blocking call returns.

    Args:
        run: The code under test, sync or async. It gets a `service`, whose `url` is the base URL to
            call. `service.name` is new in each case, so use it as the id of the work.
        provider: Your fake. It is a base URL on loopback, or a function of the request that gives a
            value, `(status, value)` or `(status, value, headers)`. A value is bytes, or is sent as
            JSON. The request has `method`, `path`, `headers`, `query`, which is unparsed text, and
            `body`, which is bytes. The function gets one request at a time, in another thread.
            Without a fake, each request gets `200 {}`.
        hosts: Names that lead to the check on any port, for code with a fixed address. No other
            name then resolves in this process, nothing but loopback connects, and no program
            starts. A library that connects in C, such as grpcio or pycurl, is not covered.
        tls: Whether `service.url` is `https`, with a certificate that Python's clients trust
            during the check. Turn it off for a client outside Python, such as curl or a browser.
        harmless: A function of the request that is true for those that do no work, such as a login
            or a search by POST. They are treated as reads, and are not counted.
        repeatable: A function of the request that is true if identical sends of it act once, as
            with most uses of PUT and DELETE. Without it, every write counts each time.
        idempotency_key: The name of a header that the real provider honours, or a function of the
            request that gives its key or `None`. The fake is then asked once for each key, and its
            answer is replayed. The same key with another URL or body gets 422.
        commits: Your own count, in place of the count for each method and path. It takes a case's
            name, and gives a number, or a mapping from each effect to its number. If your fake
            commits in the background, wait for that here.
        crashes: Also kill the worker before and after each commit, start a second worker while a
            write is on its way, and call `run` again after every ending. Each call then runs in a
            fork of its own, so `run` must open its own connections and threads. An inherited
            connection would outlive the kill, and its transaction would never roll back.
        only: The text of one case, copied from a failure, to replay that case alone.

    Returns:
        How many cases were tried, and in which of them `run` did not return.

    Raises:
        AssertionError: A law was broken, or `run` could not be checked, as when it hangs, fails
            with no fault, or has a timeout that cannot be made to fire. The text says what
            happened and what to try.
        TypeError: An argument has the wrong type, or an event loop is running in this thread.
        ValueError: `provider` is not on loopback, `hosts` holds something other than a name,
            `only` names no case, or `crashes` is set on a platform without `fork`.

    An error in `provider` or in one of the other functions is raised as it is.

    Example:
        >>> from urllib.request import urlopen
        >>> from recovery_evidence import testing
        >>> def charge_with_a_retry(service):
        ...     try:
        ...         urlopen(f"{service.url}/charges", service.name.encode(), timeout=10).close()
        ...     except OSError:
        ...         urlopen(f"{service.url}/charges", service.name.encode(), timeout=10).close()
        >>> testing.check_http(charge_with_a_retry, only="POST /charges: reset after the commit")
        Traceback (most recent call last):
        AssertionError: check_http: 1 of 1 case failed, in 1 way.
        <BLANKLINE>
        1. POST /charges was committed twice, but a run without a fault commits it once.
        ...
    """
    # These need h11, and the rest of this package works without it.
    from ._sockets.http.protocol import HttpProtocol
    from ._sockets.http.tally import CheckOptions

    for field, hook in (("harmless", harmless), ("repeatable", repeatable), ("commits", commits)):
        if hook is not None and not callable(hook):
            wrong_type(field, hook, "a function")
    if isinstance(idempotency_key, str):
        if not _HEADER_NAME.fullmatch(idempotency_key):
            raise ValueError("idempotency_key: expected a header's name, such as 'Idempotency-Key'")
    elif idempotency_key is not None and not callable(idempotency_key):
        wrong_type("idempotency_key", idempotency_key, "a header's name or a function")
    options = CheckOptions(
        provider=make_provider(provider),
        harmless=harmless,
        repeatable=repeatable,
        idempotency_key=idempotency_key,
        has_own_count=commits is not None,
    )
    return run_check(HttpProtocol(options, http_reach(hosts, tls=tls)), run, commits, crashes, only)


def check_tcp(
    run: Callable[[Any], object],
    address: tuple[str, int],
    *,
    commits: Callable[[str], int | Mapping[Any, int]],
    crashes: bool = False,
    only: str | None = None,
) -> Report:
    """Test that a client of any TCP protocol neither repeats nor loses its work under faults.

    The check relays between `run` and your own server, such as Redis, SMTP or PostgreSQL. A turn is
    all that the client sends before the server next speaks. In each case, one turn is cut before
    the server gets it, or is cut or left in silence after the server has answered. The laws are
    those of `check_http`.

    It stages no refused connection, late commit, outage or second worker. Commands that are sent
    together, as in a pipeline, are never cut apart. A turn that the server does not answer meets
    only the faults that come before it. If a client's timeout cannot be made to fire, you get a
    warning, since clients such as psycopg have none that you could shorten.

    Args:
        run: The code under test, sync or async. It gets a `service`, and connects to the host and
            port in `service.address`. `service.name` is new in each case, so use it as the id of
            the work.
        address: The host and port of your server, which must be on loopback.
        commits: A function that takes a case's name, and asks the server how often that work took
            effect. It gives a number, or a mapping from each effect to its number.
        crashes: Also kill the worker before and after each turn, and call `run` again after every
            ending, as a queue would. Each call then runs in a fork of its own, so `run` must open
            its own connections and threads.
        only: The text of one case, copied from a failure, to replay that case alone.

    Returns:
        How many cases were tried, and in which of them `run` did not return.

    Raises:
        AssertionError: A law was broken, or `run` could not be checked, as when it hangs or fails
            with no fault. The text says what happened and what to try.
        TypeError: An argument has the wrong type, or an event loop is running in this thread.
        ValueError: `address` is not on loopback, `only` names no case, or `crashes` is set on a
            platform without `fork`.
        OSError: Nothing listens at `address`.

    An error in `commits` is raised as it is.

    Example:
        >>> import socket, socketserver, threading
        >>> from recovery_evidence import testing
        >>> orders = []
        >>> class Shop(socketserver.StreamRequestHandler):
        ...     def handle(self):
        ...         orders.append(self.rfile.readline().decode().strip())
        ...         self.wfile.write(b"!")
        >>> def order(service):
        ...     with socket.create_connection(service.address, timeout=10) as connection:
        ...         connection.sendall(f"{service.name}\\n".encode())
        ...         if not connection.recv(1):
        ...             raise ConnectionError("the shop did not answer")
        >>> with socketserver.TCPServer(("127.0.0.1", 0), Shop) as shop:
        ...     threading.Thread(target=shop.serve_forever).start()
        ...     case = "turn 1: cut after the server has answered"
        ...     address = shop.server_address
        ...     report = testing.check_tcp(order, address, commits=orders.count, only=case)
        ...     shop.shutdown()
        >>> report.unfinished
        {'turn 1: cut after the server has answered': 'ConnectionResetError'}
    """
    if not isinstance(address, tuple) or len(address) != 2:
        wrong_type("address", address, "a tuple of a host and a port")
    check_type("address's host", address[0], str)
    check_int("address's port", address[1], 1, 65535)
    check_loopback("address", address[0])
    if not callable(commits):
        wrong_type("commits", commits, "a function")
    return run_check(TcpProtocol(address), run, commits, crashes, only)
