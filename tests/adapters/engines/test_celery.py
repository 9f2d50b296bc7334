"""Celery's prefork pool on Redis, with `acks_late`, against a provider that counts its commits."""

import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest

from recovery_evidence import intent_digest
from recovery_evidence._util.bounds import MAX_WAITS
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptInProgressError,
    DeferredJournal,
    IntentMismatchError,
    JournalError,
    MemoryJournal,
    QuarantinedError,
    WithdrawnError,
    manual,
    open_journal,
)
from tests.adapters.engines.stage import (
    BEFORE_MARK,
    DECLINE,
    HOLD,
    PATIENCE_SECONDS,
    RAISE,
    START,
    Declined,
    Stage,
    kill,
    running,
)
from tests.support import ROOT, python, wait_until
from tests.support.docs import run_block
from tests.support.journals import READY, Worker, fail, succeed
from tests.support.postgres import PostgresServer
from tests.support.provider import FAULTS, LATE
from tests.support.redis_server import RedisServer

celery = pytest.importorskip("celery")

from recovery_evidence.adapters.celery import _WAITS, task_class  # noqa: E402

QUIET = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=warning"]


class CeleryStage(Stage):
    def __enter__(self):
        url = self.enter_context(RedisServer()).url
        self.environment |= {"CELERY_BROKER_URL": url, "CELERY_RESULT_BACKEND": url}
        self.app = self.enter_context(celery.Celery(broker=url, backend=url, set_as_current=False))
        return self

    def start_worker(self):
        program = ["-m", "celery", "-q", "-A", "tests.adapters.engines.celery_app", "worker"]
        self.worker = self.start(*program, "--pool=prefork", "--concurrency=4", *QUIET)

    def redeliver(self, after_seconds=0):
        """What a worker does with each message that has been out for the visibility timeout."""
        # A worker may be holding the usual mutex.
        options = {"visibility_timeout": after_seconds, "unacked_mutex_key": "ours"}
        with self.app.connection_for_write(transport_options=options) as broker:
            broker.default_channel.qos.restore_visible(num=100, interval=1)

    def send(self, order, way="with hooks", task="place", **options):
        return self.app.send_task(task, (order, way), **options).id

    def visitor(self, order, point):
        return self.app.signature("visit", (order, point), immutable=True)

    def outcome(self, task_id, passing=()):
        """The first result or error that the store has for good, unless its type is `passing`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            meta = self.app.backend.get_task_meta(task_id, cache=False)
            if meta["status"] in ("SUCCESS", "FAILURE") and not isinstance(meta["result"], passing):
                return meta["result"]
            time.sleep(0.02)
        pytest.fail(f"the task never ended: {meta}")

    def await_retry(self, task_id):
        """Gives the error for which the task was put off."""
        read = lambda: self.app.backend.get_task_meta(task_id, cache=False)  # noqa: E731
        wait_until(lambda: read()["status"] != "PENDING", PATIENCE_SECONDS)
        meta = read()
        assert meta["status"] == "RETRY", meta
        return meta["result"]

    def finish(self, tasks, passing=()):
        self.assert_placed_once({order: self.outcome(tasks[order], passing) for order in tasks})


@pytest.fixture(scope="module")
def stage(tmp_path_factory, postgres):
    with CeleryStage(tmp_path_factory.mktemp("cues"), postgres.new_database()) as stage:
        stage.start_worker()
        yield stage


# The faults.


def test_celery_places_each_order_once_through_network_faults_and_kills(stage):
    for fault in FAULTS:
        stage.provider.arm(fault, fault)
    stage.finish({fault: stage.send(fault) for fault in FAULTS})


def test_celery_finishes_an_order_after_its_soft_or_hard_time_limit(stage):
    """Celery itself stores a failure at the hard limit, though it puts the message back."""
    soft = stage.hold_at_each_point(partial(stage.send, soft_time_limit=3), "soft")
    hard = stage.hold_at_each_point(partial(stage.send, time_limit=3), "hard")
    stage.finish(soft)
    stage.finish(hard, passing=celery.exceptions.TimeLimitExceeded)


@pytest.mark.large
def test_at_the_hard_time_limit_the_error_callback_runs_though_the_effect_follows(stage, order):
    stage.cue(order, START, "", HOLD)
    stage.cue(order, BEFORE_MARK, HOLD)
    task = stage.send(order, time_limit=4, link_error=stage.visitor(order, "errback"))
    with pytest.raises(celery.exceptions.TimeLimitExceeded):
        stage.app.AsyncResult(task).get(PATIENCE_SECONDS)
    stage.await_visit(order, "errback")
    assert stage.provider.commits[order] == 0
    stage.release(order)
    stage.finish({order: task}, passing=celery.exceptions.TimeLimitExceeded)


def test_a_redelivery_while_the_first_run_is_alive_places_the_order_once(stage):
    tasks = stage.hold_at_each_point(stage.send, "slow")
    stage.redeliver()
    stage.finish(tasks)
    stage.let_the_first_runs_end(tasks)
    stage.finish(tasks)


def test_a_new_celery_worker_finishes_the_orders_of_a_killed_one(stage):
    tasks = stage.hold_at_each_point(stage.send, "worker lost")
    kill(stage.worker)
    # Until its last child is gone, Redis would hand a message to the dead worker's connection.
    wait_until(lambda: not stage.app.backend.client.info()["blocked_clients"], PATIENCE_SECONDS)
    stage.redeliver()
    stage.start_worker()
    stage.finish(tasks)


def test_celery_tasks_wait_out_a_journal_outage(tmp_path):
    with PostgresServer() as server, CeleryStage(tmp_path, server.url) as stage:
        stage.environment["SHOP_OUTAGE_SECONDS"] = "1"
        stage.start_worker()
        tasks = stage.hold_for_an_outage(partial(stage.send, task="place with no retries"))
        server.stop()
        stage.release(*tasks)
        assert {type(stage.await_retry(task)) for task in tasks.values()} == {JournalError}
        assert set(stage.provider.commits.elements()) == {"success", "failure"}
        server.start()
        stage.finish(tasks)


# A task that has to wait.


def test_a_running_attempt_is_waited_out_without_using_up_max_retries(stage, order):
    stage.cue(order, START, HOLD)
    task = stage.send(order, task="place with no retries")
    stage.await_visit(order, START)  # or a slow start would use up the lease
    Worker(stage.journal.operation(order), lease=3)
    stage.release(order)
    stage.finish({order: task})
    assert len(stage.visits(order)) <= 2  # one wait is enough only if it lasts the whole lease


@pytest.mark.large
def test_a_lease_longer_than_the_visibility_timeout_starts_a_chains_next_task_once(
    tmp_path, postgres
):
    with CeleryStage(tmp_path, postgres.new_database()) as stage:
        stage.environment["SHOP_VISIBILITY_SECONDS"] = "6"
        stage.start_worker()
        stage.cue("order", START, HOLD)
        task = stage.send("order", chain=[stage.visitor("order", "next task")])
        stage.await_visit("order", START)
        Worker(stage.journal.operation("order"), lease=8)
        stage.release("order")
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not stage.visits("order", "next task") and time.monotonic() < deadline:
            stage.redeliver(after_seconds=6)
            time.sleep(0.1)
        stage.finish({"order": task})
        redis = stage.app.backend.client
        wait_until(lambda: not (redis.llen("celery") or redis.hlen("unacked")), PATIENCE_SECONDS)
        assert len(stage.visits("order", "next task")) == 1


def test_waits_leave_the_retries_for_real_failures(stage, order):
    owner = Worker(stage.journal.operation(order))
    stage.cue(order, BEFORE_MARK, RAISE, RAISE)
    task = stage.send(order, task="place with autoretry")
    assert isinstance(stage.await_retry(task), AttemptInProgressError)
    owner.end(OSError())
    stage.finish({order: task})


def test_a_task_that_lost_its_operation_gets_its_successors_result(stage, order):
    stage.cue(order, BEFORE_MARK, HOLD)
    task = stage.send(order, task="place with no retries")
    stage.await_visit(order, BEFORE_MARK)
    operation = stage.journal.operation(order)
    wait_until(lambda: operation.reconcile() is READY)
    successor = Worker(operation)
    stage.release(order)
    assert isinstance(stage.await_retry(task), AttemptInProgressError)
    successor.attempt.set_receipt("the successor's")
    successor.end()
    assert (stage.outcome(task), stage.provider.commits[order]) == ("the successor's", 0)


def test_an_unreleased_journal_is_waited_for(stage, order):
    stage.journal.restored()
    try:
        task = stage.send(order, task="place with no retries")
        assert "not been released" in str(stage.await_retry(task))
    finally:
        stage.journal.release()
    stage.finish({order: task})


def test_a_retry_from_inside_the_block_waits_for_the_attempts_end(stage, order):
    stage.finish({order: stage.app.send_task("retry from inside", (order,)).id})


def test_a_task_that_has_used_all_its_waits_fails_with_the_refusal(stage, order):
    Worker(stage.journal.operation(order), lease=3600)
    task = stage.send(order, task="place with autoretry", headers={_WAITS: MAX_WAITS})
    error = stage.outcome(task)
    assert (type(error), error.operation) == (AttemptInProgressError, order)
    assert 3000 < error.retry_after < 3600
    assert len(stage.visits(order)) == 1


def test_each_wait_counts_towards_the_bound_and_is_longer(stage, order):
    Worker(stage.journal.operation(order))
    stage.send(order, task="place with no retries")
    stage.await_visit(order, START, 3)
    stage.journal.operation(order).withdraw()
    first, second, third = stage.visits(order)[:3]
    assert second - first >= 1
    assert third - second >= 2


# A task that may be retried.


def test_a_failure_before_the_mark_is_retried_by_the_tasks_own_settings(stage, order):
    stage.cue(order, BEFORE_MARK, RAISE, RAISE)
    error = stage.outcome(stage.send(order, "without hooks", "place with backoff"))
    first, second = stage.visits(order)
    assert type(error) is ConnectionError
    assert second - first >= 2


def test_a_task_that_was_fenced_before_its_mark_is_retried(stage, order):
    stage.cue(order, BEFORE_MARK, HOLD)
    task = stage.send(order)
    stage.await_visit(order, BEFORE_MARK)
    wait_until(lambda: stage.journal.operation(order).reconcile() is READY)
    stage.release(order)
    stage.finish({order: task})


def test_a_failure_that_on_turns_down_is_final(stage, order):
    stage.cue(order, BEFORE_MARK, DECLINE)
    error = stage.outcome(stage.send(order, "without hooks", "place with autoretry"))
    assert (type(error), len(stage.visits(order))) == (Declined, 1)


@pytest.mark.parametrize(("task", "runs"), [("place", 1), ("place with autoretry", 3)])
def test_an_error_unrelated_to_the_journal_is_left_to_celery(stage, order, task, runs):
    stage.cue(order, START, *[RAISE] * 9)
    error = stage.outcome(stage.send(order, task=task))
    assert (type(error), len(stage.visits(order))) == (ConnectionError, runs)


# A task that is over.


@pytest.mark.parametrize(
    ("prepare", "refusal"),
    [
        (lambda journal, name: fail(journal.operation(name), marked=True), QuarantinedError),
        (lambda journal, name: journal.operation(name).withdraw(), WithdrawnError),
        (lambda journal, name: succeed(journal.operation(name)), AlreadyCompletedError),
        (
            lambda journal, name: succeed(journal.operation(name, intent=intent_digest(b"a"))),
            IntentMismatchError,
        ),
    ],
    ids=["quarantined", "withdrawn", "completed", "another intent"],
)
def test_a_final_refusal_fails_once_and_comes_back_whole(stage, order, prepare, refusal):
    prepare(stage.journal, order)
    with pytest.raises(refusal) as expected, stage.journal.operation(order).attempt():
        pass
    error = stage.outcome(stage.send(order, "plain", "place with autoretry"))
    assert stage.app.backend.serializer == "json"
    assert (type(error), str(error), vars(error)) == (
        refusal,
        str(expected.value),
        vars(expected.value),
    )
    assert len(stage.visits(order)) == 1


def test_a_failure_after_the_mark_fails_once_as_its_quarantine(stage, order):
    stage.provider.arm(order, "commit, then a reset")
    error = stage.outcome(stage.send(order, "without hooks", "place with autoretry"))
    assert type(error) is QuarantinedError
    assert error.evidence == stage.journal.operation(order).evidence
    assert (len(stage.visits(order)), stage.provider.commits[order]) == (1, 1)


def test_the_periodic_job_finds_a_late_commit_with_nobody_on_call(stage):
    stage.provider.arm(order := "periodic-17", LATE, late_by=9)
    assert type(stage.outcome(stage.send(order, "with find alone"))) is QuarantinedError
    stage.provider.land(order)
    run_block("guide/leases.md", "def send_again(", names := {})
    names["timedelta"] = lambda minutes: timedelta(0)
    tasks = {}

    def send(rest):
        tasks[f"periodic-{rest}"] = stage.send(f"periodic-{rest}", "with find alone")

    names["send_again"](stage.journal, "periodic-", send)
    assert list(tasks) == [order]
    stage.finish(tasks)


def test_a_completed_operation_gives_its_stored_result(stage, order):
    for _ in range(2):
        stage.finish({order: stage.send(order)})
    assert len(stage.visits(order, BEFORE_MARK)) == 1


# Without a worker.


@contextmanager
def local_task(journal, **options):
    with celery.Celery(broker="memory://", set_as_current=False) as app:

        @app.task(base=task_class(journal), shared=False, **options)
        def charge(calls):
            calls.append(None)
            with journal.operation("charge").attempt(manual):
                raise ConnectionError

        yield charge


def test_a_task_that_is_called_directly_raises_its_own_error():
    with local_task(MemoryJournal()) as charge, pytest.raises(ConnectionError):
        charge([])


def test_an_eager_task_cannot_wait():
    journal, calls = MemoryJournal(), []
    Worker(journal.operation("charge"))
    with local_task(journal, autoretry_for=(Exception,)) as charge:
        assert type(charge.apply((calls,)).result) is AttemptInProgressError
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, 4),
        ({"retry_kwargs": {"max_retries": 1}}, 2),
        ({"retry_kwargs": {"max_retries": 1}, "autoretry_for": (Exception,)}, 2),
        ({"dont_autoretry_for": (OSError,)}, 1),
    ],
)
def test_a_safe_failure_obeys_the_tasks_autoretry_settings(options, runs):
    with local_task(MemoryJournal(), **options) as charge:
        assert type(charge.apply((calls := [],)).result) is ConnectionError
    assert len(calls) == runs


def test_a_wait_that_cannot_be_sent_puts_the_message_back(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no broker")

    journal = MemoryJournal()
    Worker(journal.operation("charge"))
    with local_task(journal, acks_late=True, autoretry_for=(Exception,)) as charge:
        monkeypatch.setattr(charge, "apply_async", refuse)
        charge.push_request(id="1", args=([],), kwargs={}, called_directly=False)
        with pytest.raises(celery.exceptions.Reject, match="no broker") as raised:
            charge.run([])
    assert raised.value.requeue


def put_off(charge, waits):
    """Runs the task as a worker would. Gives the countdown and the count of the next message."""
    charge.push_request(
        id="1", args=([],), kwargs={}, called_directly=False, headers={_WAITS: waits}
    )
    with pytest.raises(celery.exceptions.Retry) as raised:
        charge.run([])
    options = raised.value.sig.options
    return options["countdown"], options["headers"][_WAITS]


@pytest.mark.parametrize(
    ("lease", "waits", "visibility", "expected"),
    [
        (30 * 86400, 0, None, (15, 0)),  # a predefined SQS queue has 30 s, whatever Celery is told
        (30 * 86400, 399, 43200, (15, 399)),
        (3600, 0, 10, (5, 0)),
        (14, 0, None, (pytest.approx(10, abs=4), 1)),
        (None, 2, None, (4, 3)),
        (None, 399, None, (15, 400)),
        (None, 99, 10, (5, 100)),
    ],
)
def test_a_pause_stays_under_the_visibility_timeout_and_a_lease_counts_as_one_wait(
    lease, waits, visibility, expected
):
    journal = MemoryJournal()
    Worker(journal.operation("charge"), lease=lease)
    with local_task(journal) as charge:
        if visibility:
            charge.app.conf.broker_transport_options = {"visibility_timeout": visibility}
        assert put_off(charge, waits) == expected


def test_a_task_class_leaves_a_deferred_journal_shut_and_follows_its_override():
    deferred = DeferredJournal(lambda: pytest.fail("it was opened"))
    with local_task(deferred) as charge, deferred.override(other := MemoryJournal()):
        assert type(charge.apply(([],)).result) is ConnectionError
    assert len(other.operation("charge").history) == 4  # the first try, and three retries


def test_a_task_waits_for_a_deferred_journal_that_cannot_be_opened(tmp_path):
    deferred = DeferredJournal(lambda: open_journal(tmp_path / "missing.db", create=False))
    with local_task(deferred) as charge:
        assert put_off(charge, waits=0) == (1, 1)


def test_the_celery_example_charges_once(tmp_path):
    with RedisServer() as redis:
        environment = {"REDIS_URL": redis.url, "PYTHONPATH": str(ROOT / "docs" / "examples")}
        environment["RECOVERY_EVIDENCE_JOURNAL"] = "shop.db"
        program = ["-m", "celery", "-q", "-A", "celery_worker", "worker", "--concurrency=2"]
        with running(*program, *QUIET, cwd=tmp_path, **environment):
            done = python("-m", "celery_worker", cwd=tmp_path, env=environment, check=True)
    assert done.stdout.splitlines() == ["receipt-17", "receipt-17", "charges: 1"]
