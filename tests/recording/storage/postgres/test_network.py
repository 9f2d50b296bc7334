"""Requests and replies that are lost or late leave a clean history, and strand nothing."""

import time
from datetime import timedelta

import pytest

from recovery_evidence.recording import JournalError, PostgresJournal
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    Worker,
    events,
    fail,
    resolve,
)
from tests.support.postgres import new_schema


def a_whole_life(url, effects, prepare):
    """Creates a journal, takes each kind of write, and checks what is left."""
    schema = new_schema()
    with PostgresJournal(url, schema=schema, prepare=prepare) as journal:
        operation = journal.operation(schema)
        fail(operation, marked=True)
        assert resolve(operation, committed=False) is READY
        assert effects.gated(journal)(schema) == f"receipt-{schema}"
        assert events(operation) == [
            ["started", "marked", "interrupted", "resolved_not_committed"],
            ["started", "marked", "completed"],
        ]
        journal.release()
    assert effects.done().count(schema) == 1


@pytest.mark.parametrize(("how", "prepare"), [("lose reply", True), ("lose request", False)])
def test_a_request_or_reply_lost_at_any_exchange_leaves_the_same_history(
    proxy, effects, how, prepare
):
    a_whole_life(proxy.url, effects, prepare)
    exchanges = proxy.requests
    assert exchanges > 20
    for skip in range(exchanges):
        proxy.fail_next(how, skip)
        a_whole_life(proxy.url, effects, prepare)
        assert not proxy.script


@pytest.fixture
def journal(proxy, connect, effects):
    """Behind the proxy, with one request for each step."""
    with connect(proxy.url, prepare=False) as journal:
        yield journal


@pytest.mark.parametrize("step", range(3))
def test_a_request_that_arrives_after_its_repeat_changes_nothing(proxy, journal, effects, step):
    proxy.fail_next("delay", step)
    assert effects.gated(journal)("a") == "receipt-a"
    proxy.deliver()
    assert events(journal.operation("a")) == [["started", "marked", "completed"]]
    assert effects.done() == ["a"]


def test_a_swallowed_reply_is_asked_for_on_a_new_connection(proxy, journal, effects, bound):
    bound(4.0)
    proxy.fail_next("swallow reply")
    assert effects.gated(journal)("a") == "receipt-a"
    assert events(journal.operation("a")) == [["started", "marked", "completed"]]


def test_a_claim_that_arrives_after_its_caller_gave_up_is_not_stored(
    postgres, proxy, connect, journal, effects, bound
):
    direct, started = connect(postgres.url), time.monotonic()
    proxy.fail_next("delay")
    proxy.refuse()
    bound(1.0)
    with pytest.raises(JournalError, match="gave up after 1 seconds"):
        effects.gated(journal)("a")
    bound(10.0)
    time.sleep(max(0, started + 1 - time.monotonic()))
    proxy.deliver()
    assert (effects.done(), list(direct.operations())) == ([], [])


def test_a_lost_reply_to_a_mark_is_found_after_later_steps(postgres, proxy, connect, journal):
    """The step is looked up in the history, since the record has moved on."""
    worker, other = Worker(journal.operation("a")), connect(postgres.url)
    fail_as_told = proxy.misbehave
    proxy.misbehave = lambda *arguments: (fail_as_told(*arguments), other.restored())
    proxy.fail_next("lose reply")
    worker.attempt.begin_effect()
    assert events(other.operation("a")) == [["started", "marked", "restored"]]
    assert other.operation("a").state is QUARANTINED


def test_a_new_call_takes_three_round_trips_and_a_replay_writes_nothing(
    postgres, proxy, connect, effects
):
    charge = effects.gated(connect(proxy.url))
    charge("prepares"), charge("prepares")
    before = proxy.requests
    charge("a")
    assert proxy.requests - before == 3
    [(last_write,)] = postgres.sql("SELECT txid_current()")
    assert charge("a") == "receipt-a"
    assert proxy.requests - before == 5
    assert postgres.sql("SELECT txid_current()") == [(last_write + 1,)]


def test_a_journal_reconnects_after_its_backend_was_ended(postgres, connect, schema, effects):
    journal = connect(f"{postgres.url}&application_name={schema}")
    worker = Worker(journal.operation("a"))
    end = (
        "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE application_name = %s"
    )
    for step in (worker.attempt.begin_effect, worker.end):
        assert postgres.sql(end, schema) == [(True,)]
        step()
    assert journal.operation("a").state is COMPLETED


@pytest.mark.large
def test_a_silent_host_is_passed_over_for_the_next(postgres, proxy, connect, effects, bound):
    proxy.serve = lambda client: proxy.closed.wait()
    both = postgres.url.replace("@", f"@127.0.0.1:{proxy.port},")
    bound(4.0)
    assert effects.gated(connect(both))("a") == "receipt-a"


def test_a_lost_reply_to_a_prune_still_prunes(proxy, journal, effects):
    effects.gated(journal)("a")
    proxy.fail_next("lose reply", 1)
    journal.prune(timedelta(0))
    assert (journal.operation("a").history, journal.operation("a").state) == ((), COMPLETED)
    assert not proxy.script
