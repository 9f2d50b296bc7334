"""The cases of `check_http`, what it counts, and its arguments."""

import asyncio
import http.client
import json
import select
import shutil
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import attrs
import pytest

from recovery_evidence._util import bounds
from recovery_evidence.recording import MemoryJournal
from recovery_evidence.testing import Report, check_http
from tests.support import python
from tests.support.checks import Rejected, failed_cases, failure_of, on_one_line, post, send, twice

RESET_AFTER = "POST /charges: reset after the commit"
SILENCE = "POST /charges: silence after the commit"
KILL_AFTER = "POST /charges: kill after the commit"
KEYED = {"idempotency_key": "Idempotency-Key"}


# The cases.


def test_each_fault_reaches_the_client_as_described_and_the_fake_only_if_it_commits():
    seen, commits = {}, []

    def run(service):
        try:
            post(service)
        except Exception as error:
            seen[service.name] = error.args[0] if isinstance(error, Rejected) else type(error)
            raise

    report = check_http(run, lambda request: commits.append(request.body.decode()))
    assert [(error, commits.count(name)) for name, error in seen.items()] == [
        (ConnectionRefusedError, 0),
        (ConnectionResetError, 0),
        (429, 0),
        (503, 0),
        (ConnectionResetError, 1),
        (http.client.RemoteDisconnected, 1),
        (http.client.IncompleteRead, 1),
        *[(status, 1) for status in (500, 502, 503, 504, 503)],
        (TimeoutError, 1),
        (504, 1),
    ]
    assert report == Report(cases=14, finished=0)
    assert len(report.unfinished) == 14
    assert report.unfinished["POST /charges: close after the commit"] == "RemoteDisconnected"
    assert "'POST /charges: connection refused': 'ConnectionRefusedError'" in repr(report)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        report.cases = 0


def test_every_case_has_the_same_url_and_a_new_name():
    services = []
    report = check_http(lambda service: (services.append(service), post(service)))
    assert len({service.url for service in services}) == 1
    assert len({service.name for service in services}) == len(services) == report.cases + 3


def test_each_of_several_writes_meets_each_fault():
    def run(service):
        send(service, "GET", "/prices")
        for path in ("/charges", "/mails", "/mails"):
            post(service, path)

    assert check_http(run).cases == 1 + 3 * 14
    assert check_http(run, only="POST /mails #2: connection refused") == Report(cases=1, finished=0)


@pytest.mark.large
def test_writes_that_are_sent_at_the_same_time_each_meet_each_fault():
    def run(service):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda path: post(service, path), ("/a", "/b", "/c")))

    assert check_http(run).cases >= 3 * 14


def test_exactly_one_connection_is_refused_so_an_endless_retry_of_refusals_passes():
    refusals = []

    def run(service):
        send(service, "GET", "/prices")
        while True:
            try:
                return post(service)
            except ConnectionRefusedError:
                refusals.append(service.name)

    assert check_http(run, only="POST /charges: connection refused").finished == 1
    assert len(refusals) == 1


@pytest.mark.large
def test_a_refusal_strikes_exactly_one_of_the_connections_that_threads_make_at_once():
    def run(service):
        def attempt(path):
            with closing(http.client.HTTPConnection(service.url.partition("://")[2])) as client:
                barrier.wait()
                try:
                    client.connect()
                except OSError as error:
                    return type(error)
                finally:
                    barrier.wait()
                client.request("POST", path)
                client.getresponse().close()

        errors[:] = filter(None, pool.map(attempt, ("/a", "/b", "/c", "/d")))

    barrier, errors = threading.Barrier(4), []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(25):
            assert "lost" in failure_of(check_http, run, only="POST /b: connection refused")
            assert errors == [ConnectionRefusedError]


@pytest.mark.large
def test_a_client_in_another_program_is_refused_too():
    curl = shutil.which("curl") or pytest.skip("no curl on PATH")

    def run(service):  # it never looks at curl's status
        subprocess.run(
            [curl, "-qs", "--noproxy", "*", f"{service.url}/prices"], capture_output=True
        )
        command = [curl, "-qs", "--noproxy", "*", "-d", service.name, f"{service.url}/charges"]
        statuses.append(subprocess.run(command, capture_output=True).returncode)

    statuses, only = [], "POST /charges: connection refused"
    assert "Work was lost" in failure_of(check_http, run, tls=False, only=only)
    assert statuses == [0, 0, 0, 7]  # 7 is curl's "could not connect"


def test_a_late_commit_lands_just_before_the_next_write_and_not_before_a_read():
    arrivals = []

    def run(service):
        arrivals.clear()
        with suppress(Rejected):
            post(service)
        send(service, "GET", "/charges")
        post(service, "/mails")

    only = "POST /charges: 504 and a late commit"
    check_http(run, lambda request: arrivals.append((request.method, request.path)), only=only)
    assert arrivals == [("GET", "/charges"), ("POST", "/charges"), ("POST", "/mails")]


def test_a_client_with_no_timeout_gets_one_warning_at_the_callers_line():
    with pytest.warns(UserWarning, match="the client has no timeout") as caught:
        check_http(lambda service: post(service, timeout=None))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_timeout_that_cannot_be_made_to_fire_fails_the_check(monkeypatch):
    def run(service):
        with closing(http.client.HTTPConnection(service.url.partition("://")[2])) as client:
            client.request("POST", "/charges")
            select.select([client.sock], [], [], 60)
            client.getresponse().close()

    monkeypatch.setattr(bounds, "MAX_SILENCE_SECONDS", 0.05)
    text = failure_of(check_http, run, only=SILENCE)
    assert "after a timeout went untried" in on_one_line(text)
    assert failed_cases(text) == {SILENCE}


def test_the_calls_of_an_async_run_share_one_loop_which_is_then_closed():
    loops = set()

    async def run(service):
        loops.add(asyncio.get_running_loop())
        await asyncio.to_thread(post, service)

    check_http(lambda service: run(service))
    assert [loop.is_closed() for loop in loops] == [True]


async def post_after(seconds, service, path="/charges"):
    await asyncio.sleep(seconds)
    await asyncio.to_thread(post, service, path)


def test_a_step_that_goes_on_after_a_failed_gather_is_counted_in_its_own_case():
    async def run(service):
        await asyncio.gather(post_after(0, service), post_after(0.01, service, "/mails"))

    assert check_http(run).cases >= 2 * 14


@pytest.mark.parametrize("crashes", [False, True])
def test_a_retry_that_a_task_sends_after_run_has_raised_is_a_duplicate(crashes):
    async def run(service):
        try:
            await post_after(0, service)
        except OSError:
            tasks.append(asyncio.create_task(post_after(0.05, service)))
            raise

    tasks = []
    text = failure_of(check_http, run, crashes=crashes, only=RESET_AFTER)
    assert "committed twice" in text
    assert "called again" not in text


def test_a_task_that_never_ends_holds_up_a_failed_call_only_for_a_while(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_LEFTOVER_SECONDS", 0.01)

    async def run(service):
        tasks.append(asyncio.create_task(asyncio.Event().wait()))
        await post_after(0, service)

    tasks = []
    assert check_http(run, only=RESET_AFTER) == Report(cases=1, finished=0)


def test_a_write_that_an_earlier_case_left_behind_is_named_and_not_called_a_duplicate():
    def run(service):
        outbox.append(service.name)
        while outbox:
            post(service, f"/charges/{outbox[0]}", "{}")
            del outbox[0]

    outbox = []
    text = on_one_line(failure_of(check_http, run))
    assert "POST /charges/{name} came with the name of an earlier case" in text
    assert "a run without a fault commits" not in text


@pytest.mark.parametrize("in_a_plain_thread", [False, True])
def test_only_a_run_that_used_a_journal_is_called_again_and_its_outage_is_then_over(
    in_a_plain_thread,
):
    def keyed(service):
        twice(lambda service: post(service, headers={"Idempotency-Key": service.name}))(service)

    def with_a_journal(service):
        with MemoryJournal().operation(service.name).attempt():
            pass
        keyed(service)

    def run(service):
        if in_a_plain_thread:
            return pool.submit(with_a_journal, service).result()
        return with_a_journal(service)

    only = "POST /charges: outage of resets"
    assert check_http(keyed, only=only, **KEYED).unfinished == {only: "ConnectionResetError"}
    with ThreadPoolExecutor(1) as pool:
        assert check_http(run, only=only, **KEYED).unfinished == {}


def test_a_429_says_when_to_come_back_and_only_one_of_the_503s_does():
    def run(service):
        with closing(http.client.HTTPConnection(service.url.partition("://")[2], timeout=9)) as c:
            c.request("POST", "/charges")
            with c.getresponse() as response:
                seen.append((response.status, response.getheader("Retry-After")))
                if response.status != 200:
                    raise Rejected(response.status)

    seen = []
    check_http(run)
    assert [each for each in seen if each[0] in (429, 503)] == [
        (429, "1"),
        (503, None),
        (503, None),
        (503, "1"),
    ]


def test_a_read_that_only_the_clean_runs_make_cannot_be_replayed_in_silence():
    def run(service):
        if len(calls) < 3:
            calls.append(send(service, "GET", "/prices"))
        post(service)

    calls = []
    with pytest.raises(ValueError, match="only: expected a case whose request"):
        check_http(run, only="GET /prices: 503")


# The count.


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_repeated_put_or_delete_commits_once_only_if_it_is_repeatable_and_identical(method):
    only = f"{method} /orders/{{name}}: reset after the commit"
    vouched = {"only": only, "repeatable": lambda request: request.method == method}

    def run(body):
        return twice(lambda service: send(service, method, f"/orders/{service.name}", body()))

    assert "pass repeatable=" in on_one_line(failure_of(check_http, run(lambda: "a"), only=only))
    assert check_http(run(lambda: "a"), **vouched).finished == 1
    assert "twice" in failure_of(check_http, run(lambda: uuid.uuid4().hex), **vouched)


def test_an_id_that_adds_the_number_of_the_try_to_the_name_hides_no_duplicate():
    def run(service):
        try:
            send(service, "PUT", f"/charges/{service.name}-1")
        except OSError:
            send(service, "PUT", f"/charges/{service.name}-2")

    text = failure_of(check_http, run, only="PUT /charges/{name}-1: reset after the commit")
    assert "PUT /charges/{name}-1 was committed twice" in text


def test_paths_with_fresh_ids_are_told_apart_by_their_other_parts():
    def run(service):
        twice(lambda service: post(service, f"/{uuid.uuid4()}/pay"))(service)
        post(service, f"/{uuid.uuid4()}/ship")

    cases = failed_cases(failure_of(check_http, run))
    assert {case.partition(":")[0] for case in cases} == {"POST /*/pay"}


def test_a_write_that_the_provider_refuses_is_no_commit():
    def run(service):
        with suppress(Rejected):
            post(service, "/charges", "stale token")
        post(service)

    def provider(request):
        return (401, "stale") if request.body == b"stale token" else "ok"

    assert check_http(run, provider).cases >= 2 * 14


def test_the_fake_is_asked_once_for_a_key_and_another_body_gets_422():
    asked, answers = [], []

    def run(service):
        asked.clear()
        key = {"idempotency-key": service.name}
        try:
            post(service, headers=key)
        except OSError:
            answers[:] = [post(service, headers=key), post(service, headers=key)]
            post(service, body="another", headers=key)

    def provider(request):
        asked.append(uuid.uuid4().hex)
        return asked[-1].encode()

    assert check_http(run, provider, only=RESET_AFTER, **KEYED).unfinished == {
        RESET_AFTER: "Rejected"
    }
    assert answers == [asked[0].encode()] * 2
    assert len(asked) == 1


def test_a_key_follows_a_307_to_its_new_path_and_is_honoured_there():
    @twice
    def run(service):
        for path in ("/charges", "/charges/"):
            post(service, path, headers={"Idempotency-Key": service.name})

    def provider(request):
        return (307, "moved") if request.path == "/charges" else "ok"

    only = "POST /charges/: reset after the commit"
    assert check_http(run, provider, only=only, **KEYED).finished == 1


def test_a_path_that_starts_like_a_host_is_a_path_like_any_other():
    only = "POST //[a: reset after the commit"
    assert check_http(lambda service: post(service, "//[a"), only=only).cases == 1


def test_a_key_that_every_order_shares_fails_the_check():
    text = failure_of(
        check_http, lambda s: post(s, body="17", headers={"Key": "17"}), idempotency_key="Key"
    )
    assert "run committed nothing" in text
    assert "knew its key" in text


def test_different_writes_to_one_path_need_the_callers_own_count():
    calls = []

    def run(service):
        twice(lambda service: post(service, "/rpc", f"charge {service.name}"))(service)
        post(service, "/rpc", f"ship {service.name}")

    def commits(name):
        return {call: calls.count(call) for call in calls if name in call}

    assert "Pass commits=" in on_one_line(failure_of(check_http, run))
    text = failure_of(check_http, run, lambda r: calls.append(r.body.decode()), commits=commits)
    assert "charge {name} was committed twice" in text
    assert "ship" not in text


def test_a_count_that_ignores_the_cases_name_fails_the_check():
    calls = []
    text = failure_of(check_http, post, lambda r: calls.append(r), commits=lambda name: len(calls))
    assert "count only the effects of that name" in on_one_line(text)


def test_a_clean_run_that_raises_fails_the_check_with_its_error_as_the_cause():
    with pytest.raises(AssertionError, match="run raised KeyError, even with no fault") as caught:
        check_http(lambda service: json.loads(post(service))["id"])
    assert caught.value.__cause__.args == ("id",)
    with pytest.raises(AssertionError, match="run raised KeyError") as caught:
        check_http(lambda service: json.loads(post(service))["id"], crashes=True)
    assert "KeyError: 'id'" in str(caught.value.__cause__)


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
def test_a_run_that_only_reads_fails_the_check(method):
    assert "committed nothing" in failure_of(check_http, lambda s: send(s, method, "/charges"))


def test_a_fault_that_never_fires_fails_the_check():
    calls = []

    def run(service):
        calls.append(service)
        if len(calls) > 3:
            raise RuntimeError("the circuit is open")
        post(service)

    text = failure_of(check_http, run)
    assert "the fault never fired" in text
    assert failed_cases(text) == {"POST /charges: connection refused"}


def test_clean_runs_that_send_different_writes_fail_the_check():
    calls = []

    def run(service):
        calls.append(post(service))
        if len(calls) % 2:
            post(service, "/metrics")

    assert "did not commit the same" in failure_of(check_http, run)


# Other ways to run it.


def test_a_check_works_outside_the_main_thread():
    with ThreadPoolExecutor(2) as pool:
        checks = [pool.submit(failure_of, check_http, twice(post)) for _ in range(2)]
    assert checks[0].result() == checks[1].result()


@pytest.mark.large
def test_without_h11_only_check_http_asks_for_the_extra():
    code = "import sys; sys.modules['h11'] = None; from recovery_evidence import testing\n"
    result = python("-c", code + "print('imported'); testing.check_http(print)")
    assert result.stdout == "imported\n"
    assert "recovery-evidence[testing]" in result.stderr


@pytest.mark.large
def test_checks_with_kills_and_hangs_work_under_xdist():
    chosen = "each_fault_reaches or kill_is_real or another_thread or another_process or hangs"
    parts = ("http", "fakes", "crashes", "bounds")
    files = [f"tests/testing/test_check_{part}.py" for part in parts]
    options = ["-q", "-n", "2", "-p", "no:cacheprovider", "-k", f"({chosen}) and not xdist"]
    result = python("-m", "pytest", *options, *files)
    assert result.returncode == 0, result.stdout


# Bad arguments.


async def coroutine_function(argument):
    return True


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"provider": "https://bank.invalid"}, ValueError, "provider: expected localhost or a"),
        ({"provider": "http://127.0.0.1.invalid"}, ValueError, "provider: expected localhost or a"),
        ({"provider": "http://127.0.0.1@bank.invalid"}, ValueError, "expected a base URL"),
        ({"provider": "127.0.0.1:8000"}, ValueError, "provider: expected a base URL"),
        ({"provider": {}}, TypeError, "provider: expected a base URL or a function"),
        ({"provider": coroutine_function}, TypeError, "provider: expected a plain function"),
        ({"provider": lambda _: (1, 2, 3)}, TypeError, r"or \(status, value\)"),
        ({"provider": lambda _: (99, {})}, ValueError, "provider's status"),
        ({"provider": lambda _: {1j}}, TypeError, "not JSON serializable"),
        ({"provider": lambda _: (200, {}, {"Age": 1})}, TypeError, "header value: expected str"),
        ({"provider": lambda _: bytes(17 << 20)}, ValueError, "answer: expected at most"),
        ({"repeatable": True}, TypeError, "repeatable: expected a function"),
        ({"repeatable": coroutine_function}, TypeError, "repeatable: expected a plain function"),
        ({"idempotency_key": coroutine_function}, TypeError, "key: expected a plain function"),
        ({"harmless": True}, TypeError, "harmless: expected a function"),
        ({"harmless": coroutine_function}, TypeError, "harmless: expected a plain function"),
        ({"idempotency_key": True}, TypeError, "expected a header's name or a function"),
        ({"idempotency_key": "Key: 17"}, ValueError, "expected a header's name"),
        ({"commits": 1}, TypeError, "commits: expected a function"),
        ({"commits": lambda _: True}, TypeError, "commits' answer: expected a number"),
        ({"commits": lambda _: {"a": -1}}, ValueError, "no negative number"),
        ({"crashes": 1}, TypeError, "crashes: expected bool"),
        ({"only": 1}, TypeError, "only: expected str"),
        ({"only": KILL_AFTER}, ValueError, f"(?s)need crashes=True.*{RESET_AFTER}"),
        ({"run": None}, TypeError, "run: expected a function"),
    ],
)
def test_check_http_names_a_bad_argument(options, error, message):
    with pytest.raises(error, match=message):
        check_http(**{"run": post} | options)


def test_a_check_inside_a_running_loop_says_what_to_do():
    async def main():
        check_http(post)

    with pytest.raises(TypeError, match="running event loop. Call it from a plain `def` test"):
        asyncio.run(main())
