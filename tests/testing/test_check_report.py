"""The text of a failure: what it says, and what it never shows."""

import uuid

import pytest

from recovery_evidence.testing import check_http
from tests.support import ROOT, python
from tests.support.checks import Rejected, failed_cases, failure_of, on_one_line, post, send, twice


def test_a_failure_lists_each_way_once_with_the_simplest_first():
    def run(service):
        try:
            twice(post)(service)
        except Rejected as error:
            if error.args[0] > 503:
                raise

    lines = failure_of(check_http, run).splitlines()
    assert [line for line in lines if line[:1].strip()] == [
        "check_http: 8 of 18 cases failed, in 2 ways.",
        "1. Work was lost: run returned, yet POST /charges was never committed. A run without a "
        "fault commits it once.",
        "2. POST /charges was committed twice, but a run without a fault commits it once.",
    ]
    assert lines[3:6] == [
        "   What happened:",
        "     POST /charges: the client got a 429 with Retry-After, and the provider never got the "
        "request",
        "     run returned",
    ]


def test_each_case_of_a_failure_replays_alone_with_the_same_history():
    text = failure_of(check_http, twice(post))
    for only in failed_cases(text):
        alone = failure_of(check_http, twice(post), only=only)
        assert alone.startswith("check_http: 1 of 1 case failed")
        assert failed_cases(alone) == {only}
        if f'Replay: only="{only}"' in text:
            assert alone.partition("\n\n")[2] in text


@pytest.mark.parametrize("crashes", [False, True])
def test_a_failure_shows_no_query_body_or_headers_value_even_from_an_error(crashes):
    def run(service):
        headers = {"Authorization": "hunter2", "Idempotency-Key": "hunter2"}
        try:
            twice(lambda s: post(s, "/charges?key=hunter2", "hunter2", headers))(service)
        finally:
            if send(service, "GET", "/charges?key=hunter2") == b"2":
                raise RuntimeError("hunter2")

    def provider(request):
        return next(answers, 2) if request.method == "GET" else "hunter2"

    answers = iter([1, 1, 1])
    with pytest.raises(AssertionError, match="run raised RuntimeError") as caught:
        check_http(run, provider, crashes=crashes, only="POST /charges: reset after the commit")
    assert "hunter2" not in str(caught.value)
    assert caught.value.__cause__ is None


def test_a_long_path_with_quotes_is_cut_short_and_still_replays():
    run = twice(lambda service: post(service, '/a"b\\c' + "x" * 5000))
    text = failure_of(check_http, run)
    assert max(map(len, text.splitlines())) < 250
    assert "twice" in failure_of(check_http, run, only=min(failed_cases(text)))


def test_a_failure_says_that_the_honoured_key_changed_whatever_its_header_is_called():
    run = twice(lambda service: post(service, headers={"Request-Id": uuid.uuid4().hex}))
    text = failure_of(check_http, run, idempotency_key="request-id")
    assert "the Request-Id header changed" in on_one_line(text)


def test_a_failure_offers_harmless_for_a_repeated_login_and_not_for_the_only_write():
    run = twice(lambda service: (post(service, "/token"), post(service)))
    text = failure_of(check_http, run, only="POST /charges: connection refused")
    assert "exempt it with harmless=" in on_one_line(text)
    assert "harmless" not in failure_of(check_http, twice(post))


def test_the_history_of_a_second_delivery_says_which_process_ended_how():
    only = "POST /charges: second delivery before the commit"
    assert failure_of(check_http, post, crashes=True, only=only).splitlines()[3:9] == [
        "   What happened:",
        "     POST /charges: run was called in a second process, while the request was still on "
        "its way",
        "     POST /charges: the late request arrived, and the provider committed it",
        "     POST /charges: the provider committed it again (200)",
        "     in the first process, run returned",
        "     in the second, run returned",
    ]


def test_the_name_of_an_effect_is_escaped():
    calls = []
    text = failure_of(
        check_http,
        twice(post),
        lambda request: calls.append(request.body.decode()),
        commits=lambda name: {"\x1b[2J\n\u202e": calls.count(name)},
    )
    assert r"1. \x1b[2J\n\u202e was committed twice" in text


@pytest.mark.large
def test_the_readmes_example_finds_the_double_charge_and_passes_the_mended_code():
    output = python(ROOT / "docs/examples/find_double_charge.py", check=True).stdout
    ordinary, mended = output.split("The mended loop")
    assert "POST /charges was committed twice" in ordinary
    assert "the provider committed it, but then the connection was reset" in ordinary
    assert "It passed all 20 cases" in mended
    assert mended.count("POST /charges: outage of") == mended.count("POST") == 5
