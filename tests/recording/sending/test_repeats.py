"""A loop inside an attempt must not send again what may have acted. The server's count decides."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import httpx
import pytest

from recovery_evidence import wire
from recovery_evidence.adapters import http_rules, watched_clients
from recovery_evidence.recording import AttemptSealedError, NotDoneError
from tests.support import wait_until
from tests.support.clients import Aiohttp, Requests
from tests.support.deliveries import DONE, REFUSED, script
from tests.support.journals import COMPLETED, QUARANTINED, READY


@pytest.mark.parametrize(
    "fault",
    [
        *("reset", "truncated body", "truncated chunks", "408", "500"),
        *(f"303 to {place}" for place in ("a dead port", "a loop", "a 502", "a 429", "a 409")),
    ],
)
def test_a_write_in_doubt_does_not_go_again(any_client, serve, run, fault):
    server = serve(f"commit, {fault}")
    assert run(script(any_client, server, "POST /charge 17", "POST /charge 17")) == REFUSED
    assert server.commits == 1


@pytest.mark.parametrize("fault", ["corrupt gzip", "303 to an app", "303 to a bad port"])
def test_a_write_whose_answer_the_client_cannot_use_does_not_go_again(client, serve, run, fault):
    server = serve(f"commit, {fault}")

    def work():
        with suppress(client.errors, ValueError):
            client.send("POST", server.url)
        client.send("POST", server.url)

    assert (run(work), server.commits) == (REFUSED, 1)


@pytest.mark.large
@pytest.mark.parametrize("fault", ["hang", "stalled body"])
def test_a_message_that_timed_out_is_not_sent_again_as_plain_text(any_client, serve, run, fault):
    server, any_client.timeout = serve(f"commit, {fault}"), 0.4
    assert run(script(any_client, server, "POST /send <b>17</b>", "POST /send 17")) == REFUSED
    wait_until(lambda: server.commits)
    assert len(server.seen) == 1


def test_after_a_doubt_reads_go_and_no_other_write_does(any_client, serve, run):
    server = serve("commit, 502")
    steps = ("POST /order 1", "GET /503", "GET /503", "PUT /other 2")
    assert run(script(any_client, server, *steps)) == REFUSED
    assert server.seen == [("POST", "/order"), ("GET", "/503"), ("GET", "/503")]


def test_a_refusal_names_the_request_and_both_remedies_and_no_secret(
    any_client, serve, operation, caplog
):
    url = f"{serve('commit, 502').url}/charge?key=s3cret"
    with pytest.raises(AttemptSealedError) as caught, operation.attempt(watched_clients):
        any_client.swallow("POST", url)
        with suppress(AttemptSealedError):  # an SDK catches the refusal, and goes on with its loop
            any_client.send("POST", url)
        any_client.send("POST", url)
    assert all(word in str(caught.value) for word in ("POST", "502", "harmless", "repeatable"))
    assert caught.value.operation == operation.name
    told = wire.dumps(operation.evidence) + str(caught.value) + caplog.text
    assert not any(secret in told for secret in ("s3cret", "/charge"))


def test_without_stop_on_doubt_only_the_same_write_is_refused(any_client, serve, run):
    server = serve("commit, 502")
    steps = ("POST /items 1", "POST /items 2", "POST /items?page=2 1", "PUT /items 1")
    work = script(any_client, server, *steps, "POST /items 1")
    assert (run(work, http_rules(stop_on_doubt=False)), server.commits) == (REFUSED, 4)


@pytest.mark.parametrize("streamed", ["first", "second", "multipart"])
def test_a_streamed_or_multipart_body_is_the_same_as_any_other(any_client, serve, run, streamed):
    server = serve("commit, 502")
    if streamed == "multipart":
        any_client.set_header("Content-Type", "Multipart/form-data; boundary=1")

    def work():
        any_client.swallow("POST", server.url, iter([b"1"]) if streamed == "first" else b"1")
        any_client.send("POST", server.url, iter([b"2"]) if streamed == "second" else b"2")

    assert (run(work, http_rules(stop_on_doubt=False)), server.commits) == (REFUSED, 1)


@pytest.mark.parametrize("fault", ["refused", "400", "429", "503"])
def test_a_write_that_is_not_in_doubt_may_be_sent_again(any_client, serve, run, fault):
    server = serve(fault)

    def work():
        assert any_client.swallow("POST", server.url)
        any_client.send("POST", server.open().url)

    rules = http_rules(not_processed=lambda response: response.status == 503)
    assert (run(work, rules), server.commits) == (DONE, 1)


@pytest.mark.parametrize(
    ("later", "fault"),
    [("POST /2", "429"), ("POST /2", "401"), ("POST /2", "403"), ("GET /503", "commit, 200")],
)
def test_a_loop_that_starts_over_does_not_repeat_its_first_write(
    any_client, serve, run, later, fault
):
    server = serve("commit, 200", fault)
    assert run(script(any_client, server, "POST /1 a", later, "POST /1 a")) == REFUSED
    assert server.committed == ["/1"]


def test_a_loop_that_starts_over_after_a_refused_connection_is_stopped(any_client, serve, run):
    server = serve()

    def work():
        for _ in range(2):
            any_client.send("POST", f"{server.url}/1")
            any_client.swallow("POST", f"{server.dead.url}/2")

    assert (run(work), server.commits) == (REFUSED, 1)


def test_a_batch_that_starts_over_does_not_repeat_what_succeeded_after_its_failure(
    any_client, serve, run
):
    server = serve("429")
    assert run(script(any_client, server, *["POST /1", "POST /2"] * 2)) == REFUSED
    assert server.committed == ["/2", "/1"]


def test_a_loop_whose_first_read_mends_its_last_does_not_repeat_its_write(any_client, serve, run):
    server = serve()
    server.read_statuses.extend([200, 503])
    steps = ["GET /account", "POST /refund", "GET /account"] * 2
    assert (run(script(any_client, server, *steps)), server.commits) == (REFUSED, 1)


def test_a_loop_that_has_polled_twice_goes_on_after_a_mended_read(any_client, serve, run):
    server = serve()
    server.read_statuses.extend([200, 200, 503])
    steps = ["GET /state", "POST /poll"] * 2 + ["GET /state", "GET /state", "POST /poll"]
    assert (run(script(any_client, server, *steps)), server.commits) == (DONE, 3)


def test_a_loop_that_starts_over_at_a_second_host_is_stopped(any_client, serve, run):
    first, second = serve("commit, 200", "429"), serve()
    steps = [script(any_client, server, "POST /1", "POST /2") for server in (first, second)]
    assert (run(lambda: [each() for each in steps]), second.committed) == (REFUSED, [])


@pytest.mark.parametrize(
    ("fault", "ending"), [("commit, 200", DONE), ("429", (QUARANTINED, NotDoneError))]
)
def test_two_uploads_of_one_length_are_two_writes(httpx_client, serve, run, fault, ending):
    client, server = httpx_client().raw, serve(fault)

    def work():
        for name in ("ann", "bob"):
            client.post(server.url, data={"to": name}, files={"invoice": b"17"})
            client.get(f"{server.url}/403")

    assert run(work) == ending


def test_polling_by_post_goes_on_once_a_later_failure_is_mended(any_client, serve, run):
    server = serve("commit, 200", "commit, 200", "429")
    server.read_statuses.append(503)
    steps = ["POST /poll a"] * 2 + ["POST /2 b"] * 2 + ["GET /state"] * 2 + ["POST /poll a"]
    assert run(script(any_client, server, *steps)) == DONE
    assert server.committed == ["/poll", "/poll", "/2", "/poll"]


def test_a_failure_before_a_write_does_not_stop_its_polling(any_client, serve, run):
    server = serve()
    assert run(script(any_client, server, "GET /503", "POST /poll", "POST /poll")) == DONE


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("status", [302, 303])
def test_a_write_does_not_go_again_after_a_302_or_303(any_client, serve, run, status, follows):
    server, any_client.follows_redirects = serve(*[f"commit, {status} to /done"] * 3), follows
    assert run(script(any_client, server, "POST /buy a", "POST /buy b", "POST /buy a")) == REFUSED
    assert server.commits == 2


@pytest.mark.parametrize(("body", "commits"), [(b"same", 1), (b"other", 2)])
def test_a_second_submit_after_a_futures_timeout_goes_only_if_it_is_another_write(
    post, serve, run, body, commits
):
    server = serve("commit, hang")

    def work():
        with ThreadPoolExecutor(2) as pool:
            pool.submit(post, server.url, b"same")
            wait_until(lambda: server.commits)
            try:
                pool.submit(post, server.url, body).result()
            finally:
                server.closed.set()

    assert (run(work).state, server.commits) == (QUARANTINED, commits)


@pytest.mark.parametrize(
    ("first", "second", "body", "ending"),
    [
        ("k", "k", b"1", DONE),
        ("k", "k", b"2", REFUSED),
        ("k", "other", b"1", REFUSED),
        ("", "", b"1", REFUSED),
        (None, "k", b"1", REFUSED),
    ],
)
def test_only_the_same_key_on_the_same_write_excuses_a_resend(
    any_client, serve, run, first, second, body, ending
):
    server = serve("commit, reset")

    def work():
        if first is not None:
            any_client.set_header("Idempotency-Key", first)
        any_client.swallow("POST", server.url, b"1")
        any_client.set_header("Idempotency-Key", second)
        any_client.send("POST", server.url, body)

    assert (run(work), server.commits) == (ending, 1 + (ending == DONE))


@pytest.mark.parametrize(
    ("key", "answer", "ending"),
    [("k", False, REFUSED), ("", True, DONE), ("", "yes", (QUARANTINED, TypeError))],
)
def test_repeatable_decides_in_the_keys_place(any_client, serve, run, key, answer, ending):
    server = serve("commit, 502")
    any_client.set_header("Idempotency-Key", key)
    work = script(any_client, server, "POST / 1", "POST / 1")
    assert run(work, http_rules(repeatable=lambda _: answer)) == ending
    assert server.commits == 1 + (ending == DONE)


def test_harmless_and_repeatable_writes_go_after_a_doubt(any_client, serve, run):
    server = serve("commit, 502")
    rules = http_rules(
        harmless=lambda request: request.path == "/search",
        repeatable=lambda request: request.path == "/cancel",
    )
    steps = (f"POST /{path}" for path in ("order", "search", "cancel", "other"))
    assert run(script(any_client, server, *steps), rules) == REFUSED
    assert server.committed == ["/order", "/search", "/cancel"]


def test_a_harmless_requests_failure_binds_nothing(any_client, serve, run):
    server = serve("commit, 200", "502")
    work = script(any_client, server, "POST /poll", "POST /search", "POST /poll")
    assert run(work, http_rules(harmless=lambda request: request.path == "/search")) == DONE


@pytest.mark.parametrize(("form", "ending"), [("grant_type=x", DONE), ("a=grant_type", REFUSED)])
def test_a_token_request_counts_as_a_read(any_client, serve, run, form, ending):
    any_client.set_header("Content-Type", "application/x-www-form-urlencoded")
    steps = (f"POST /token {form}", f"POST /token {form}", "POST /charge a=1")
    assert run(script(any_client, serve("502"), *steps)) == ending


def test_a_call_whose_response_hook_fails_after_a_success_is_in_doubt(client, serve, run):
    server = serve()
    client.add_hook(mock.Mock(append=mock.Mock(side_effect=OSError("the audit log is full"))))

    def work():
        with pytest.raises(OSError, match="audit"):
            client.send("POST", server.url)
        client.send("POST", server.url)

    assert (run(work), server.commits) == (REFUSED, 1)


def test_a_hook_that_raises_for_a_429_after_a_307_leaves_no_doubt(serve, run, stack):
    client, server = stack.enter_context(Requests()), serve("307 to here", "429", "307 to here")
    client.raw.hooks["response"].append(lambda response, **_: response.raise_for_status())
    assert (run(script(client, server, "POST / 1", "POST / 1")), server.commits) == (DONE, 1)


def test_one_client_cannot_repeat_anothers_write(any_client, post, serve, run):
    server = serve("commit, reset")

    def work():
        any_client.swallow("POST", server.url)
        post(server.url)

    assert (run(work, http_rules(stop_on_doubt=False)), server.commits) == (REFUSED, 1)


@pytest.mark.parametrize("fault", ["reset", "502", "truncated body", "303 to a dead port"])
def test_an_aiohttp_call_with_its_own_middlewares_is_not_repeated(serve, run, stack, fault):
    client, server = stack.enter_context(Aiohttp()), serve(f"commit, {fault}")

    def work():
        for _ in range(2):
            with suppress(client.errors):
                client.run(client.asend("PUT", server.url, middlewares=()))

    assert (run(work), server.commits) == (REFUSED, 1)


def test_an_outer_attempts_doubt_binds_an_inner_one(post, serve, journal):
    server = serve("commit, 502")
    with pytest.raises(AttemptSealedError), journal.operation("outer").attempt(watched_clients):
        with suppress(httpx.HTTPError):
            post(server.url)
        with journal.operation("inner").attempt(watched_clients):
            post(server.url)
    assert (server.commits, journal.operation("inner").state) == (1, READY)


def test_a_quarantined_inner_attempt_binds_its_outer_but_not_its_sibling(post, serve, journal):
    server = serve("commit, 502")
    with pytest.raises(NotDoneError), journal.operation("outer").attempt(watched_clients):
        for name in ("one", "two"):
            with suppress(httpx.HTTPError), journal.operation(name).attempt(watched_clients):
                post(f"{server.url}/{name}")
        with pytest.raises(AttemptSealedError):
            post(f"{server.url}/one")
    assert (server.committed, journal.operation("two").state) == (["/one", "/two"], COMPLETED)


@pytest.mark.parametrize("inner", [READY, COMPLETED])
def test_a_settled_inner_attempts_writes_no_longer_bind_its_outer(post, serve, journal, run, inner):
    server = serve("502")

    def work():
        with suppress(OSError), journal.operation("inner").attempt(watched_clients) as attempt:
            with suppress(httpx.HTTPError):
                post(server.dead.url if inner is READY else server.url)
            if inner is READY:
                raise OSError
            attempt.set_receipt("done by telephone")
        post(serve().url, b"another")

    assert (run(work), journal.operation("inner").state) == (DONE, inner)


def test_a_completed_inner_attempts_mark_still_counts_for_its_outer(post, serve, journal):
    with suppress(KeyError), journal.operation("outer").attempt(watched_clients):
        with journal.operation("inner").attempt(watched_clients):
            post(serve().url)
        raise KeyError
    assert journal.operation("outer").state is QUARANTINED


def mocked(status_of):
    def handler(request):
        sent.append(request.url.path)
        return httpx.Response(status_of(request.url.path), headers={"Location": "/done"})

    sent = []
    return httpx.Client(transport=httpx.MockTransport(handler), base_url="http://127.0.0.1"), sent


@pytest.mark.large
@pytest.mark.parametrize("status", [200, 303, 502])
def test_a_long_attempt_keeps_no_bodies_and_forgets_no_write(operation, status):
    (client, sent), count = mocked(lambda path: 429 if path == "/last" else status), 1500
    with suppress(NotDoneError), operation.attempt(http_rules(stop_on_doubt=False)):
        tracemalloc.start()
        try:
            for path in (*range(count), "last"):
                with suppress(AttemptSealedError):  # past some bound, every write may be refused
                    client.post(f"/{path}", content=bytes(50_000))
            gc.collect()
            kept = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        for path in (0, count - 1):
            with pytest.raises(AttemptSealedError):
                client.post(f"/{path}", content=bytes(50_000))
    assert kept < count * 5_000
    assert status == 502 or len(sent) == count + 1


def test_the_requests_of_ended_attempts_are_not_kept_in_memory(journal):
    (client, _), requests = mocked(lambda _: 502), weakref.WeakSet()
    for number in range(20):
        with suppress(NotDoneError), journal.operation(str(number)).attempt(watched_clients):
            requests.add(client.post("/").request)
    gc.collect()
    assert len(requests) == 0
