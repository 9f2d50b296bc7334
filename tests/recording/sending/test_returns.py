"""An ending completes its operation only if no write is unanswered, or failed and unmended."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from io import BytesIO

import aiohttp
import httpx
import pytest
import requests
from urllib3 import Retry

from recovery_evidence.adapters import http_rules, watched_clients
from recovery_evidence.recording import Found, NotDoneError, require_attempt
from tests.support import wait_until
from tests.support.clients import Requests
from tests.support.deliveries import DONE, deliver, in_a_block, script
from tests.support.journals import COMPLETED, QUARANTINED, READY

NOT_DONE = (QUARANTINED, NotDoneError)


@pytest.mark.parametrize(
    "fault", ["401", "403", "407", "408", "425", "429", "500", "503", "reset", "truncated body"]
)
def test_a_return_after_a_failed_write_is_not_done(any_client, serve, run, fault):
    assert run(script(any_client, serve(fault), "POST /charge")) == NOT_DONE


@pytest.mark.parametrize("fault", ["400", "402", "404", "409", "422", "303 to /done"])
def test_a_function_may_return_a_decline_or_a_see_other(any_client, serve, run, fault):
    any_client.follows_redirects = False
    assert run(script(any_client, serve(fault), "POST /charge")) == DONE


@pytest.mark.parametrize(
    ("fault", "ending"),
    [("refused", (READY, NotDoneError)), ("429", (READY, NotDoneError)), ("402", DONE)],
)
def test_a_swallowed_write_that_did_nothing_stays_ready_unless_it_was_declined(
    any_client, serve, fault, ending
):
    work = script(any_client, serve(fault), "POST /charge")
    assert deliver(work, watched_clients, http_rules(not_processed=lambda _: True)) == ending


def test_a_swallowed_outage_never_completes_a_bare_once_or_a_block(any_client, serve):
    work = script(any_client, serve("refused"), "POST /charge")
    assert deliver(work) == in_a_block(work) == NOT_DONE
    assert in_a_block(work, watched_clients).state is READY


@pytest.mark.parametrize(
    ("faults", "steps", "ending"),
    [
        ("200 429 200", "POST / 1, POST / 2, POST / 3", NOT_DONE),
        ("403 200", "POST /charge 1, POST /log 1", NOT_DONE),
        ("429 200", "POST / 1, PUT / 1", NOT_DONE),
        ("429 200", "POST / 1, POST / 2", NOT_DONE),
        ("429 429", "POST / 1, POST / 1", NOT_DONE),
        ("429 200", "POST / 1, POST / 1", DONE),
        ("429 402", "POST / 1, POST / 1", DONE),
        ("401 402", "POST / 1, POST / 1", DONE),
        ("401 200", "POST / token=1, POST / token=2", DONE),
        ("407 200", "POST / token=1, POST / token=2", DONE),
        ("401 200", "POST /charge, POST /login", NOT_DONE),
        ("200", "POST /charge, GET /503", DONE),
    ],
)
def test_only_the_same_write_mends_a_failure(any_client, serve, run, faults, steps, ending):
    assert run(script(any_client, serve(*faults.split()), *steps.split(", "))) == ending


def test_a_second_host_mends_a_write_that_the_first_refused(any_client, serve, run):
    server = serve()

    def work():
        any_client.swallow("POST", f"{server.dead.url}/charge")
        any_client.send("POST", f"http://localhost:{server.port}/charge")

    assert (run(work), server.commits) == (DONE, 1)


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("status", [301, 307, 308])
def test_a_moved_write_is_done_only_once_it_reached_the_new_place(
    any_client, serve, run, status, follows
):
    """Most clients follow a 301 with a GET."""
    server, any_client.follows_redirects = serve(f"{status} to /moved"), follows
    ending = run(script(any_client, server, "POST /charge 17"))
    assert ending == (DONE if server.committed == ["/moved"] else NOT_DONE)


def test_a_receipt_is_the_callers_word_that_a_fallback_did_the_work(any_client, serve, run):
    first, second = serve("refused"), serve()

    def work():
        any_client.swallow("POST", f"{first.url}/mail")
        any_client.send("POST", f"{second.url}/messages")
        require_attempt().set_receipt("null")

    assert (run(work), second.commits) == (DONE, 1)


def test_once_asks_find_about_a_return_that_is_not_done(any_client, serve):
    server = serve("commit, reset")
    work = script(any_client, server, "POST /charge")
    state, _ = deliver(work, find=lambda _: Found(None) if server.commits else None)
    assert (state, server.commits) == (COMPLETED, 1)


def test_a_failed_future_that_nobody_read_is_not_done(post, serve, run):
    url = serve("503").url
    with ThreadPoolExecutor(1) as pool:
        assert run(lambda: wait([pool.submit(post, url)])) == NOT_DONE


def test_a_return_while_a_write_is_unanswered_is_not_done(post, serve, run):
    server = serve("hang")
    with ThreadPoolExecutor(1) as pool:
        ending = run(lambda: (pool.submit(post, server.url), wait_until(lambda: server.seen)))
        server.closed.set()
    assert ending == NOT_DONE


@pytest.mark.parametrize("closed", [False, True])
def test_a_success_whose_body_is_left_unread_is_done(serve, run, stack, closed):
    session, server = stack.enter_context(Requests()).raw, serve()

    def work():
        for path in ("/one", "/two"):
            response = stack.enter_context(session.post(server.url + path, stream=True))
            if closed:
                response.close()

    assert (run(work), server.commits) == (DONE, 2)


def test_a_streamed_answer_that_breaks_is_not_done(serve, run, stack):
    session, url = stack.enter_context(Requests()).raw, serve("commit, truncated body").url

    def work():
        with suppress(Requests.errors):
            list(session.post(url, stream=True).iter_content(1))

    assert run(work) == NOT_DONE


def test_a_308_with_no_location_asks_for_the_next_chunk(serve, run):
    """Google's resumable uploads answer in this way."""
    statuses = iter([308, 200])
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(next(statuses))))
    chunks = (b"first", b"end")
    assert run(lambda: [client.put("http://127.0.0.1", content=each) for each in chunks]) == DONE


def test_a_swallowed_failure_to_get_a_token_is_not_done(any_client, serve):
    any_client.set_header("Content-Type", "application/x-www-form-urlencoded")
    work = script(any_client, serve("503"), "POST /token grant_type=x")
    assert deliver(work, watched_clients) == NOT_DONE


async def form_with_aiohttp(url, to):
    form = aiohttp.FormData({"to": to.decode()})
    form.add_field("letter", b"17", filename="letter.pdf")
    async with aiohttp.request("POST", url, data=form):
        pass


@pytest.mark.parametrize(
    "send",
    [
        lambda url, to: asyncio.run(form_with_aiohttp(url, to)),
        lambda url, to: requests.post(url, BytesIO(to)),
        lambda url, to: httpx.post(url, files={"to": BytesIO(to)}),
    ],
    ids=["aiohttp", "requests", "httpx"],
)
@pytest.mark.parametrize(("second", "ending"), [(b"ann", DONE), (b"bob", NOT_DONE)])
def test_a_stream_in_memory_is_mended_only_by_the_same_content(serve, run, send, second, ending):
    url = serve("429").url
    assert run(lambda: [send(url, to) for to in (b"ann", second)]) == ending


def test_not_processed_is_asked_about_the_last_answer_when_urllib3s_retries_run_out(serve):
    server, retry = serve("429", "429"), Retry(1, status_forcelist=[429], allowed_methods=None)
    rules = http_rules(not_processed=lambda response: response.status == 429)
    with requests.Session() as session:
        session.mount(server.url, requests.adapters.HTTPAdapter(max_retries=retry))
        ending = deliver(lambda: session.post(server.url), watched_clients, rules)
    assert (ending, server.commits) == ((READY, requests.exceptions.RetryError), 0)
