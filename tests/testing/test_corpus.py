"""`check_http` fails every wrong program for the right reason, and passes every right one."""

import collections
import io
import json
import re
from contextlib import suppress

import pytest
import requests

from recovery_evidence.testing import check_http
from tests.support.checks import (
    PATIENT_SECONDS,
    Rejected,
    failed_cases,
    failure_of,
    on_one_line,
    post,
    twice,
)
from tests.testing.corpus import RIGHT, WRONG, Bank
from tests.testing.corpus_clients import CLIENTS, Requests, run_without_loop


def on_each_client(entries):
    """The clients take turns. A program that needs no slow forks gets a second one."""
    names = list(CLIENTS)
    for number, entry in enumerate(entries):
        name, crashes = entry.program.__name__, "crashes" in entry.options
        for turn in range(1 if crashes or entry.client else 2):
            client = entry.client or CLIENTS[names[(number + 2 * turn) % len(names)]]
            marks = [pytest.mark.large] if turn or crashes else []
            yield pytest.param(entry, client, id=f"{name}, {client.__name__}", marks=marks)


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def check(entry, client, bank, tmp_path):
    async def run(service):
        async with client(service, PATIENT_SECONDS).opened() as opened:
            await entry.program(opened, tmp_path)

    options = entry.options | (
        {"commits": bank.charges.__getitem__} if "commits" in entry.options else {}
    )
    # A context for each connection makes TLS dear, so only the programs that depend on it get it.
    options["tls"] = entry.client is Requests
    adapted = run if client.is_async else lambda service: run_without_loop(run(service))
    return lambda: check_http(adapted, bank, **options)


@pytest.mark.parametrize(("entry", "client"), list(on_each_client(WRONG)))
def test_check_http_fails_a_wrong_program_in_exactly_the_cases_that_break_it(entry, check, bank):
    text = failure_of(check)
    assert failed_cases(text) == entry.fails, text
    for phrase in entry.says:
        assert phrase in on_one_line(text)
    assert (max(bank.charges.values()) == 1) == entry.loses


@pytest.mark.parametrize(("entry", "client"), list(on_each_client(RIGHT)))
def test_check_http_passes_a_right_program(entry, check, bank):
    report = check()
    assert max(bank.charges.values()) == 1
    assert report.cases >= (18 if "crashes" in entry.options else 14)
    assert report.cases - report.finished == len(report.unfinished)
    assert all("outage" in case for case in report.unfinished) == entry.finishes_all


def test_one_key_on_two_queries_fails_and_a_key_for_each_passes():
    def reserving(key):
        def run(service):
            for item in (1, 2):
                post(service, f"/reserve?item={item}", headers={"Key": key(service.name, item)})

        return run

    def check(run):
        return check_http(run, shop, idempotency_key="Key", commits=reserved.__getitem__)

    def shop(request):
        reserved[request.body.decode()][request.query] += 1

    def ignoring_declines(service):
        with suppress(Rejected):
            reserving(lambda order, item: order)(service)

    reserved = collections.defaultdict(collections.Counter)
    for run in (reserving(lambda order, item: order), ignoring_declines):
        assert re.search("key (had come )?with (another|two)", on_one_line(failure_of(check, run)))
    check(reserving(lambda order, item: f"{order}-{item}"))


@pytest.mark.parametrize("rewinds", [False, True])
def test_a_form_whose_file_has_become_empty_is_lost_work(rewinds):
    def run(service):
        file = io.BytesIO(b"a report")
        for _ in range(2):
            files = {"report": file, "note": b""}
            if (response := requests.post(f"{service.url}/files", files=files, timeout=20)).ok:
                return
            if rewinds:
                file.seek(0)
        response.raise_for_status()

    only = "POST /files: 429 before the commit"
    if rewinds:
        assert check_http(run, only=only).finished == 1
    else:
        assert "was sent again without its content" in failure_of(check_http, run, only=only)


@pytest.mark.parametrize(
    ("fault", "error"), [("silence", "timed out"), ("close", "Remote end closed"), ("502", "502")]
)
def test_code_that_takes_one_failure_for_a_success_loses_its_write(fault, error):
    def run(service):
        try:
            post(service)
        except (OSError, Rejected) as failure:
            if not str(failure).startswith(error):
                raise

    text = failure_of(check_http, run)
    assert failed_cases(text) == {f"POST /charges: {fault} before the commit"}
    assert "never committed" in text


def test_a_resend_whose_generator_is_used_up_has_lost_its_content():
    def run(service):
        rows = iter([service.name])
        with suppress(Rejected):
            return post(service, body=json.dumps({"rows": list(rows)}))
        post(service, body=json.dumps({"rows": list(rows)}))

    text = failure_of(check_http, run, only="POST /charges: 429 before the commit")
    assert "without its content" in text


def test_a_keyed_form_is_the_same_request_with_a_new_boundary():
    @twice
    def run(service):
        options = {"files": {"file": service.name}, "headers": {"Key": service.name}}
        requests.post(f"{service.url}/files", timeout=60, **options).raise_for_status()

    only = "POST /files: reset after the commit"
    assert check_http(run, idempotency_key="Key", only=only).finished == 1
