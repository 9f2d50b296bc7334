"""What `check_http` does around a kill, and with the journals that `run` uses."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from recovery_evidence.adapters import http_rules
from recovery_evidence.recording import (
    DeferredJournal,
    OperationState,
    SqliteJournal,
    manual,
    require_attempt,
)
from recovery_evidence.testing import Report, check_http
from tests.support.checks import post

RESET_AFTER = "POST /charges: reset after the commit"
KILL_BEFORE = "POST /charges: kill before the commit"
KILL_AFTER = "POST /charges: kill after the commit"
KEYED = {"idempotency_key": "Idempotency-Key"}


def test_with_crashes_each_call_has_a_process_of_its_own_and_a_kill_is_real(tmp_path):
    def run(service):
        log = tmp_path / service.name
        with log.open("a") as file:
            print("began", os.getpid(), file=file, flush=True)
            try:
                post(service, headers={"Idempotency-Key": service.name})
            finally:
                print("ended", os.getpid(), file=file)

    check_http(run, crashes=True, only=KILL_AFTER, **KEYED)
    words = max((log.read_text().split() for log in tmp_path.iterdir()), key=len)
    assert words[::2] == ["began", "began", "ended", "began", "ended"]
    assert len({str(os.getpid()), *words[1::2]}) == 4


@pytest.mark.large
@pytest.mark.parametrize(
    ("way", "lease"),
    [("inherited", None), ("opened in run", 3600), ("deferred", 3600), ("used in a thread", None)],
)
def test_what_a_killed_worker_left_running_is_ended_before_the_next_call(make_durable, way, lease):
    names = []
    with make_durable() as inherited:
        deferred = DeferredJournal(make_durable)

        def charge(service):
            journal = {"inherited": inherited, "deferred": deferred}.get(way) or make_durable()
            quotes = http_rules(harmless=lambda request: request.path == "/quotes")
            with journal.operation(service.name).attempt(manual, quotes, lease=lease) as attempt:
                post(service, "/quotes")
                attempt.begin_effect()
                post(service)

        def run(service):
            if way == "used in a thread":
                return ThreadPoolExecutor(1).submit(charge, service).result()
            return charge(service)

        def provider(request):
            if request.path == "/charges":
                names.append(request.body.decode())

        only = "POST /quotes: kill before the commit"
        assert check_http(run, provider, crashes=True, only=only) == Report(cases=1, finished=1)
        assert inherited.counts()[OperationState.RUNNING] == 0
        assert len(inherited.operation(names[-1]).history) == 2


def test_a_kill_leaves_the_running_attempts_of_other_processes_alone(path):
    journal = SqliteJournal(path)

    def run(service):
        with suppress(Exception), journal.operation("held by the test").attempt(manual):
            pass
        post(service, headers={"Idempotency-Key": service.name})

    with journal.operation("held by the test").attempt(manual):
        check_http(run, crashes=True, only=KILL_BEFORE, **KEYED)
        assert journal.operation("held by the test").state is OperationState.RUNNING


def test_the_journals_warnings_are_hidden_during_a_check_and_only_then(path, caplog):
    @SqliteJournal(path).once(lambda service: service.name, manual)
    def run(service) -> None:
        require_attempt().begin_effect()
        post(service)

    check_http(run, only=RESET_AFTER)
    assert caplog.messages == []
    logging.getLogger("recovery_evidence").warning("afterwards")
    assert caplog.messages == ["afterwards"]


def test_without_fork_crashes_are_refused_and_the_rest_works(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(ValueError, match="crashes: this platform has no os.fork"):
        check_http(post, crashes=True)
    assert check_http(post).cases == 14
