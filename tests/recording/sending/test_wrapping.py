"""When the libraries are wrapped, and what happens where that goes wrong."""

import http.client
import itertools
import logging
import smtplib
import sys
import textwrap
import traceback
import types
from contextvars import Context
from functools import partial
from unittest import mock

import httpcore._trace
import httpx
import pytest

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal
from tests.support import python
from tests.support.clients import Httpx, Requests, through_http_client
from tests.support.deliveries import DONE, deliver, then_fail
from tests.support.interrupts import raise_at_point
from tests.support.journals import COMPLETED, QUARANTINED, READY

POSTS = {
    "httpx": "import httpx; httpx.post(url, verify=False)",
    "httpx2": "import httpx2; httpx2.post(url, verify=False)",
    "requests": "import requests; requests.post(url)",
    "urllib": "import urllib.request; urllib.request.urlopen(url, b'17')",
    "aiohttp": """import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession() as session:
        await session.post(url)
asyncio.run(main())""",
}
# It defines `post(url)`, and `state(url)`, which posts in an attempt that then fails.
PRELUDE = """
import contextlib, sys
from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal
url, dead = sys.argv[1:]
def post(url):
{}
def state(url, post=post):
    operation = MemoryJournal().operation("a")
    with contextlib.suppress(Exception), operation.attempt(watched_clients):
        post(url)
        raise KeyError
    return operation.state.name
"""


def in_a_fresh_process(server, library, code, first=""):
    prelude = PRELUDE.format(textwrap.indent(POSTS[library], "    "))
    result = python("-c", first + prelude + textwrap.dedent(code), server.url, server.dead.url)
    assert result.returncode == 0, result.stderr
    log = [line for line in result.stderr.splitlines() if "is quarantined at" not in line]
    return result.stdout.split(), log


@pytest.mark.large
def test_importing_the_package_wraps_nothing():
    code = """
import concurrent.futures, http.client, logging, smtplib, sys, threading
import aiohttp, botocore.endpoint, httpcore, httpx, requests, urllib3
def everything():
    modules = [each for name, each in list(sys.modules.items()) if "recovery_evidence" not in name]
    classes = [each for module in modules for each in vars(module).values() if type(each) is type]
    return {(each, name): value for each in classes for name, value in vars(each).items()}
before, finders = everything(), list(sys.meta_path)
from recovery_evidence import adapters, recording
from recovery_evidence.adapters import aiohttp, botocore, httpx, requests
recording.MemoryJournal().once("a", adapters.watched_clients, adapters.http_rules())
after = everything()
changed = [key for key in before if callable(before[key]) and after[key] is not before[key]]
print(changed, sys.meta_path == finders)"""
    result = python("-c", code)
    assert result.stdout == "[] True\n", result.stderr


@pytest.mark.large
@pytest.mark.parametrize("library", POSTS)
def test_a_library_that_is_imported_inside_an_attempt_is_seen(serve, library):
    states, log = in_a_fresh_process(serve(), library, "print(state(url), state(dead))")
    assert (states, log) == (["QUARANTINED", "READY"], [])


@pytest.mark.large
@pytest.mark.parametrize("library", ["httpx", "requests", "aiohttp"])
@pytest.mark.parametrize("imported", ["before", "by the threads"])
def test_threads_that_begin_their_first_attempts_at_once_are_all_seen(serve, library, imported):
    code = """
    import threading
    sys.setswitchinterval(1e-5)
    barrier, states = threading.Barrier(8), []
    def work():
        barrier.wait()
        states.append(state(url))
    threads = [threading.Thread(target=work) for _ in range(8)]
    [each.start() for each in threads], [each.join() for each in threads]
    print(*states, state(dead))"""
    server, first = serve(), f"import {library}" * (imported == "before")
    states, _ = in_a_fresh_process(server, library, code, first)
    assert (states, server.commits) == (["QUARANTINED"] * 8 + ["READY"], 8)


@pytest.mark.large
@pytest.mark.parametrize(
    ("library", "target"),
    [
        ("httpx", "httpx.Client._send_single_request"),
        ("urllib", "http.client.HTTPConnection.send"),
        ("urllib", "http.client.HTTPConnection.putrequest"),
        ("requests", "urllib3.HTTPConnectionPool._make_request"),
    ],
)
def test_a_wrapper_that_went_with_a_mock_is_restored(serve, library, target):
    code = f"""
    from unittest import mock
    with mock.patch({target!r}):
        state(None, print)
    print(state(url), state(dead))"""
    assert in_a_fresh_process(serve(), library, code)[0] == ["None", "QUARANTINED", "READY"]


@pytest.mark.large
def test_a_library_that_is_not_as_expected_marks_attempts_from_their_start(serve):
    code = """
    import httpx
    del httpx.Client._send_single_request
    print(state(None, int), state(None, int))"""
    states, log = in_a_fresh_process(serve(), "httpx", code)
    assert (states, ["httpx" in line for line in log]) == (["QUARANTINED"] * 2, [True])


@pytest.mark.large
def test_with_no_extra_installed_the_standard_library_is_seen(serve):
    missing = [
        "httpx",
        "httpcore",
        "httpx2",
        "httpcore2",
        "requests",
        "urllib3",
        "aiohttp",
        "botocore",
    ]
    first = f"import sys; sys.modules.update(dict.fromkeys({missing}))"
    code = "from recovery_evidence.adapters import http_rules; print(state(url), state(dead))"
    assert in_a_fresh_process(serve(), "urllib", code, first) == (["QUARANTINED", "READY"], [])


@pytest.mark.large
@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_under_gevent_each_greenlet_has_its_attempt_and_a_spawned_write_is_noticed(serve, library):
    code = """
    jobs = [gevent.spawn(state, each) for each in (url, dead, url, dead)]
    print(*[job.get() for job in jobs], state(url, lambda url: gevent.spawn(post, url).get()))"""
    first = "import httpcore, gevent.monkey; gevent.monkey.patch_all(ssl=False)"
    states, _ = in_a_fresh_process(serve(), library, code, first)
    assert states == ["QUARANTINED", "READY"] * 2 + ["QUARANTINED"]


@pytest.mark.large
def test_a_write_under_uvloop_is_seen(serve):
    first = "import asyncio, uvloop; asyncio.run = uvloop.run"
    states, _ = in_a_fresh_process(serve(), "aiohttp", "print(state(url), state(dead))", first)
    assert states == ["QUARANTINED", "READY"]


def test_outside_an_attempt_nothing_is_refused(any_client, serve):
    deliver(int)
    server = serve("commit, 502")
    assert [bool(any_client.swallow("POST", server.url)) for _ in range(2)] == [True, False]


def test_entering_again_and_again_above_another_wrapper_piles_nothing_up(serve):
    server = serve()
    for _ in range(300):
        original = http.client.HTTPConnection.send
        with mock.patch.object(http.client.HTTPConnection, "send", lambda *a, f=original: f(*a)):
            deliver(int)
    ending = deliver(lambda: through_http_client(server.url), watched_clients)
    assert (ending, server.commits) == ((COMPLETED, None), 1)


@pytest.mark.parametrize("fault", ["commit, 200", "commit, reset", "commit, 502"])
def test_a_write_whose_first_byte_was_not_seen_is_never_safe(post, serve, monkeypatch, fault):
    """httpcore's documentation allows the names of its trace events to change."""
    begin, server = httpcore._trace.Trace.__init__, serve(fault)

    def renamed(self, name, *arguments, **options):
        begin(self, name[::-1], *arguments, **options)

    monkeypatch.setattr(httpcore._trace.Trace, "__init__", renamed)
    ending = deliver(then_fail(post, server.url), watched_clients, times=2)
    assert (ending.state, server.commits) == (QUARANTINED, 1)


@pytest.mark.large
@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("make", [Httpx, Requests])
def test_an_interrupt_at_any_point_of_a_request_leaves_no_wrong_state(serve, make, cases):
    """A full sweep takes `--cases 1000`. With fewer, it takes every few points."""
    server = serve()

    def work():
        with operation.attempt(watched_clients):
            client.send("POST", f"{server.url}/{point}")

    # An interrupt there leaks a lock of the client itself, whose `close` would then hang.
    spared = ("httpcore._synchronization", "threading")
    states, step = {}, max(1, 700 // cases)
    for point in itertools.count(1, step):
        with make() as client:
            operation = MemoryJournal().operation("a")
            if raise_at_point(point, KeyboardInterrupt(), work, spared) is None:
                break
            states[f"/{point}"] = operation.state
    assert {READY, QUARANTINED} <= set(states.values())
    assert [path for _, path in server.seen if states.get(path) is READY] == []
    assert {path for path in states if states[path] is COMPLETED} <= set(server.committed)
    assert deliver(lambda: through_http_client(server.dead.url), watched_clients).state is READY


def test_a_handler_finds_only_loggings_own_frames_between_itself_and_the_caller():
    """loguru's usual handler takes the first other frame for the line's origin."""
    origins = []

    class Intercept(logging.Handler):
        def emit(self, record):
            frames = traceback.extract_stack()[-2::-1]
            origins.append(next(each.name for each in frames if each.filename != logging.__file__))

    def view():
        logger.warning("paid")

    logger = logging.Logger("shop")
    logger.addHandler(Intercept())
    deliver(view)
    view()
    assert origins == ["view", "view"]


def test_a_factory_in_the_place_of_httpxs_client_works_inside_an_attempt():
    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    deliver(lambda: None)
    with mock.patch("httpx.Client", partial(httpx.Client, transport=transport)):
        assert deliver(lambda: httpx.Client().post("http://127.0.0.1"), watched_clients) == DONE


def test_a_fake_in_the_place_of_smtplibs_class_is_left_as_it_is():
    calls = []

    class Fake:
        def connect(self):
            calls.append("connect")

        def sendmail(self, sender, recipient, text):
            calls.append(recipient)

    def work():
        smtplib.SMTP().connect()
        smtplib.SMTP().sendmail("shop@shop.test", "ann@shop.test", "Shipped")

    with mock.patch("smtplib.SMTP", Fake):
        assert deliver(work, watched_clients) == DONE
    assert calls == ["connect", "ann@shop.test"]


def test_a_mock_in_the_place_of_a_whole_library_hides_no_error():
    with mock.patch.dict(sys.modules, requests=mock.MagicMock()):
        assert deliver(then_fail(list), watched_clients) == (QUARANTINED, KeyError)


def test_a_wrapper_that_is_taken_off_during_the_block_forbids_a_retry(monkeypatch):
    def work():
        monkeypatch.setattr(smtplib.SMTP, "data", smtplib.SMTP.data.__wrapped__)
        raise KeyError

    assert deliver(work, watched_clients) == (QUARANTINED, KeyError)


def test_a_request_that_the_collector_closes_sets_no_variable_in_the_context_at_hand():
    """Python 3.11 can crash if that happens in the middle of another `ContextVar.set`."""

    @types.coroutine
    def never_answer(request):
        yield

    async def post():
        client = httpx.AsyncClient(transport=httpx.MockTransport(never_answer))
        async with MemoryJournal().operation("a").attempt(watched_clients):
            await client.post("http://127.0.0.1")

    abandoned, elsewhere = post(), Context()
    Context().run(abandoned.send, None)
    elsewhere.run(abandoned.close)
    assert dict(elsewhere) == {}


def test_closing_a_connection_sets_no_variable_since_a_pools_finalizer_does_it():
    deliver(lambda: None)
    (context := Context()).run(http.client.HTTPConnection("127.0.0.1").close)
    assert dict(context) == {}
