"""Sync and async activities on Temporal's dev server, with a provider that counts its commits."""

import asyncio
import dataclasses
import secrets
import threading
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest

from recovery_evidence import wire
from recovery_evidence.recording import (
    AttemptInProgressError,
    DeferredJournal,
    JournalError,
    MemoryJournal,
    open_journal,
)
from tests.adapters.engines.stage import (
    BEFORE_MARK,
    DECLINE,
    HOLD,
    KILLED,
    PATIENCE_SECONDS,
    RAISE,
    START,
    Stage,
    kill,
    running,
)
from tests.adapters.engines.temporal_server import temporal_server
from tests.support import ROOT, python, wait_until
from tests.support.journals import READY, Worker, fail, succeed
from tests.support.postgres import PostgresServer
from tests.support.provider import FAULTS

pytest.importorskip("temporalio")

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.testing import ActivityEnvironment

from recovery_evidence.adapters.temporal import interceptor

KINDS = ("sync", "async")
each_kind = pytest.mark.parametrize("kind", KINDS)


class TemporalStage(Stage):
    def __init__(self, folder, journal_url, address):
        super().__init__(folder, journal_url)
        self.address, self.queue = address, secrets.token_hex(8)
        self.runner = self.enter_context(asyncio.Runner())
        self.client = self.run(Client.connect(address))

    def run(self, work):
        return self.runner.run(asyncio.wait_for(work, PATIENCE_SECONDS))

    def start_worker(self):
        self.worker = self.start(
            "-m", "tests.adapters.engines.temporal_app", self.address, self.queue
        )

    def send(self, order, kind, way="with hooks", tries=0, seconds=PATIENCE_SECONDS, in_all=0):
        """`tries` is the policy's `maximum_attempts`.

        `seconds` is the start-to-close timeout, and `in_all` the schedule-to-close timeout.
        """
        name, args = secrets.token_hex(8), [self.queue, kind, [order, way], tries, seconds, in_all]
        self.run(self.client.start_workflow("order", args=args, id=name, task_queue="workflows"))
        return self.client.get_workflow_handle(name)  # unlike the run's own, it follows a reset

    def hold_each_kind(self, prefix, **options):
        tasks = {}
        for kind in KINDS:
            send = partial(self.send, kind=kind, **options)
            tasks |= self.hold_at_each_point(send, f"{prefix} {kind}")
        return tasks

    def outcome(self, handle):
        """The workflow's result, or the error of its activity."""
        try:
            return self.run(handle.result())
        except WorkflowFailureError as failure:
            return failure.cause.cause

    def await_retry(self, handle):
        """Gives the type of the activity's last failure."""

        def last_failure():
            pending = self.run(handle.describe()).raw_description.pending_activities
            for failure in (each.last_failure for each in pending):
                if failure.HasField("server_failure_info"):  # it wraps one that it has cut short
                    failure = failure.cause
                return failure.application_failure_info.type

        wait_until(last_failure, PATIENCE_SECONDS)
        return last_failure()

    def reset(self, handle):
        """Go back to before the activity was scheduled, in a new run."""
        events = self.run(handle.fetch_history()).events
        first = next(
            e for e in events if e.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
        )
        request = ResetWorkflowExecutionRequest(
            namespace=self.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=first.event_id,
            request_id=secrets.token_hex(8),
            reason="a test",
        )
        self.run(self.client.workflow_service.reset_workflow_execution(request))

    def finish(self, tasks):
        self.assert_placed_once({order: self.outcome(tasks[order]) for order in tasks})


@pytest.fixture(scope="module")
def address():
    with (
        temporal_server() as address,
        running("-m", "tests.adapters.engines.temporal_flow", address),
    ):
        yield address


@pytest.fixture(scope="module")
def stage(tmp_path_factory, address, postgres):
    with TemporalStage(tmp_path_factory.mktemp("cues"), postgres.new_database(), address) as stage:
        stage.start_worker()
        yield stage


# The faults.


def test_temporal_places_each_order_once_through_network_faults_and_kills(stage):
    orders = {f"{kind} {fault}": (kind, fault) for fault in FAULTS for kind in KINDS}
    deadly = [order for order in orders if "killed" in order]
    for order, (_, fault) in orders.items():
        stage.provider.arm(order, fault)
    stage.finish({name: stage.send(name, orders[name][0]) for name in orders if name not in deadly})
    tasks = {}
    for order in deadly:  # one at a time, so that each meets its own kill
        tasks[order] = stage.send(order, orders[order][0], seconds=4)
        stage.await_visit("worker", KILLED, len(tasks))
    stage.finish(tasks)


def test_a_new_temporal_worker_finishes_the_orders_of_a_killed_one(stage):
    tasks = stage.hold_each_kind("worker lost", seconds=3)
    kill(stage.worker)
    stage.start_worker()
    stage.finish(tasks)


def test_a_retry_after_a_time_limit_places_the_order_once_though_the_first_run_lives(stage):
    tasks = stage.hold_each_kind("slow", seconds=1.5)
    stage.finish(tasks)
    stage.let_the_first_runs_end(tasks)
    stage.finish(tasks)


def test_a_workflow_reset_during_or_after_the_activity_places_the_order_once(stage):
    tasks = stage.hold_each_kind("reset")
    for handle in tasks.values():
        stage.reset(handle)
    stage.finish(tasks)
    stage.let_the_first_runs_end(tasks)
    runs = {order: len(stage.visits(order)) for order in tasks}
    for handle in tasks.values():
        stage.reset(handle)
    stage.finish(tasks)
    assert all(len(stage.visits(order)) > runs[order] for order in tasks)


def test_temporal_activities_wait_out_a_journal_outage(tmp_path, address):
    with PostgresServer() as server, TemporalStage(tmp_path, server.url, address) as stage:
        stage.environment["SHOP_OUTAGE_SECONDS"] = "1"
        stage.start_worker()
        tasks = {}
        for kind in KINDS:
            tasks |= stage.hold_for_an_outage(partial(stage.send, kind=kind), f"{kind} ")
        server.stop()
        stage.release(*tasks)
        assert {stage.await_retry(handle) for handle in tasks.values()} == {"JournalError"}
        committed = {f"{kind} {name}" for kind in KINDS for name in ("success", "failure")}
        assert set(stage.provider.commits.elements()) == committed
        server.start()
        stage.finish(tasks)


# An activity that has to wait.


def test_a_running_attempt_is_retried_when_its_lease_ends(stage, order):
    """The policy alone would use up its two tries within a second."""
    tasks = {}
    for kind in KINDS:
        stage.cue(name := f"{order} {kind}", START, HOLD)
        tasks[name] = stage.send(name, kind, tries=2)
        stage.await_visit(name, START)  # or a slow start would use up the lease
        Worker(stage.journal.operation(name), lease=3)
        stage.release(name)
    stage.finish(tasks)


@pytest.mark.large
def test_an_activity_gets_the_result_of_an_attempt_whose_lease_outlasts_its_timeout(stage, order):
    tasks, owners = {}, []
    for kind, tries, in_all in [("sync", 0, 60), ("async", 9, 60), ("async", 0, 0)]:
        operation = stage.journal.operation(name := f"{order} {tries} {in_all}")
        owners.append(Worker(operation, lease=120))
        tasks[name] = stage.send(name, kind, tries=tries, in_all=in_all)
        stage.await_visit(name, START, 2)
    for owner in owners:
        owner.attempt.set_receipt("the first worker's")
        owner.end()
    assert {stage.outcome(handle) for handle in tasks.values()} == {"the first worker's"}


def test_an_unreleased_journal_is_waited_for(stage, order):
    stage.journal.restored()
    try:
        handle = stage.send(order, "async")
        assert stage.await_retry(handle) == "AttemptRefusedError"
    finally:
        stage.journal.release()
    stage.finish({order: handle})


def test_an_activity_that_was_fenced_before_its_mark_is_retried_or_waits(stage, order):
    """One of each kind finds its operation ready, and one finds that it has lost it."""
    tasks = {}
    for kind, then in [(kind, then) for kind in KINDS for then in ("ready", "lost")]:
        stage.cue(name := f"{order} {kind} {then}", BEFORE_MARK, HOLD)
        tasks[name] = stage.send(name, kind)
        stage.await_visit(name, BEFORE_MARK)
    for name, handle in tasks.items():
        operation = stage.journal.operation(name)
        wait_until(lambda: operation.reconcile() is READY)  # noqa: B023
        successor = Worker(operation) if name.endswith("lost") else None
        stage.release(name)
        if successor:
            assert stage.await_retry(handle) == "AttemptInProgressError"
            successor.end(OSError())
    stage.finish(tasks)


# An activity that may be retried.


@each_kind
def test_a_failure_before_the_mark_is_retried_by_the_policy_while_on_agrees(stage, order, kind):
    stage.cue(order, BEFORE_MARK, RAISE, DECLINE)
    error = stage.outcome(stage.send(order, kind, "without hooks", tries=9))
    assert (error.type, error.non_retryable, len(stage.visits(order))) == ("Declined", True, 2)


@each_kind
@pytest.mark.parametrize(("point", "cue"), [(BEFORE_MARK, RAISE), (START, DECLINE)])
def test_the_policy_has_the_last_word_on_a_safe_or_unrelated_error(stage, order, kind, point, cue):
    stage.cue(order, point, *[cue] * 9)
    error = stage.outcome(stage.send(order, kind, "without hooks", tries=2))
    assert (error.message, error.non_retryable, len(stage.visits(order))) == ("on cue", False, 2)


# An activity that is over.


@each_kind
@pytest.mark.parametrize("refusal", ["QuarantinedError", "WithdrawnError"])
def test_a_held_operation_is_non_retryable_with_its_evidence(stage, order, kind, refusal):
    fail(operation := stage.journal.operation(order), marked=True)
    if refusal == "WithdrawnError":
        operation.withdraw()
    error = stage.outcome(stage.send(order, kind, "without hooks", tries=3))
    assert (error.type, error.non_retryable, len(stage.visits(order))) == (refusal, True, 1)
    assert order in error.message
    assert [wire.from_dict(each) for each in error.details] == [operation.evidence]


@each_kind
def test_a_failure_after_the_mark_fails_once_as_its_quarantine(stage, order, kind):
    stage.provider.arm(order, "commit, then a reset")
    error = stage.outcome(stage.send(order, kind, "without hooks", tries=3))
    assert (error.type, error.cause.type) == ("QuarantinedError", "ReadError")
    assert wire.from_dict(*error.details) == stage.journal.operation(order).evidence
    assert (len(stage.visits(order)), stage.provider.commits[order]) == (1, 1)


@each_kind
def test_an_already_completed_error_that_escapes_is_a_final_failure(stage, order, kind):
    succeed(stage.journal.operation(order))
    error = stage.outcome(stage.send(order, kind, "plain", tries=3))
    assert (error.type, error.non_retryable) == ("AlreadyCompletedError", True)
    assert len(stage.visits(order)) == 1


# Without a server.


def intercept(journal, error, on=Exception):
    """What the interceptor makes of an activity's error."""
    return intercept_with(interceptor(journal, on), error)


def intercept_with(made, error):
    async def execute_activity(_):
        raise error

    inner = SimpleNamespace(execute_activity=execute_activity)
    with pytest.raises(Exception) as raised:  # noqa: PT011
        asyncio.run(made.intercept_activity(inner).execute_activity(None))
    return raised.value


@pytest.mark.parametrize(
    ("lease", "time_left", "attempt", "tries", "expected"),
    [
        (120, None, 1, 0, 1),
        (120, None, 4, 0, 8),
        (3600, None, 5000, 0, 60),
        (20, None, 9, 0, 20),
        (120, 30, 6, 0, 15),
        (20, 30, 6, 0, 20),
        (3600, None, 1, 2, 3600),
        (40, 60, 1, 2, 40),
        (60, 60, 1, 2, 30),
        (120, 80, 1, 4, 10),
        (120, 60, 1, 2**31 - 1, 1),
        (120, -1, 1, 0, None),
    ],
)
def test_the_next_try_comes_by_the_leases_end_and_within_the_activitys_timeout(
    lease, time_left, attempt, tries, expected
):
    journal, environment = MemoryJournal(), ActivityEnvironment()
    Worker(operation := journal.operation("charge"), lease=lease)
    with pytest.raises(AttemptInProgressError) as refused:
        Worker(operation)
    spent = timedelta(seconds=1000)  # by earlier tries
    environment.info = dataclasses.replace(
        environment.info,
        attempt=attempt,
        retry_policy=RetryPolicy(maximum_attempts=tries),
        started_time=environment.info.scheduled_time + spent,
        schedule_to_close_timeout=time_left and spent + timedelta(seconds=time_left),
    )
    delay = environment.run(intercept, journal, refused.value).next_retry_delay
    assert (delay and delay.total_seconds()) == (expected and pytest.approx(expected, rel=0.1))


def test_an_interceptor_leaves_a_deferred_journal_shut_and_follows_its_override(durable):
    deferred = DeferredJournal(lambda: pytest.fail("it was opened"))
    made_at_import, unrelated = interceptor(deferred), KeyError()
    assert intercept_with(made_at_import, unrelated) is unrelated
    with deferred.override(durable):
        failure = intercept_with(made_at_import, fail(deferred.operation("charge"), marked=True))
    assert (failure.type, failure.non_retryable) == ("QuarantinedError", True)


def test_an_activity_waits_for_a_deferred_journal_that_cannot_be_opened(tmp_path):
    deferred = DeferredJournal(lambda: open_journal(tmp_path / "missing.db", create=False))
    with pytest.raises(JournalError) as raised:
        succeed(deferred.operation("charge"))
    failure = intercept(deferred, raised.value)
    assert (failure.type, failure.non_retryable) == ("JournalError", False)


def test_the_journal_is_never_read_on_the_loops_thread(durable, monkeypatch):
    error = fail(durable.operation("charge"), marked=False)
    store, threads = type(durable._recorder._store), set()
    read = store.read

    def spy(*arguments):
        threads.add(threading.current_thread())
        return read(*arguments)

    monkeypatch.setattr(store, "read", spy)
    assert intercept(durable, error) is error
    assert threads
    assert threading.current_thread() not in threads


def test_only_an_error_that_concerns_the_journal_waits_for_its_threads(durable, monkeypatch):
    def refuse(*_, **__):
        raise JournalError("the journal was unusable")

    error, unrelated = fail(durable.operation("charge"), marked=True), KeyError()
    monkeypatch.setattr(durable._recorder.threads, "submit", refuse)
    assert intercept(durable, unrelated) is unrelated
    failure = intercept(durable, error)
    assert (failure.type, failure.non_retryable) == ("JournalError", False)


@pytest.mark.parametrize("marked", [False, True])
def test_a_cancellation_stays_a_cancellation(journal, operation, marked):
    error = fail(operation, marked=marked, error=CancelledError())
    assert intercept(journal, error) is error


def test_an_application_error_keeps_its_type_and_details(journal, operation):
    error = fail(operation, marked=False, error=ApplicationError("no funds", 17, type="Declined"))
    final = intercept(journal, error, on=ConnectionError)
    assert (final.message, final.type, final.details) == ("no funds", "Declined", (17,))
    assert final.non_retryable


def test_the_temporal_example_charges_once(tmp_path, address):
    example = ROOT / "docs" / "examples" / "temporal_worker.py"
    settings = {"TEMPORAL_ADDRESS": address, "RECOVERY_EVIDENCE_JOURNAL": str(tmp_path / "shop.db")}
    done = python(example, cwd=tmp_path, env=settings, check=True)
    assert done.stdout.splitlines() == ["receipt-17", "receipt-17", "charges: 1"]
