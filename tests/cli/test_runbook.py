"""The runbook's commands and recipes do what it says."""

import os
import re
import shlex
from contextlib import contextmanager

import pytest
from prometheus_client import REGISTRY

from recovery_evidence.recording import Found, Operation, _process
from tests.support import ROOT
from tests.support.docs import run_block
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    SHORT,
    WITHDRAWN,
    Worker,
    events,
    fail,
    outwait,
    recover,
    succeed,
)
from tests.support.postgres import PASSWORD

RUNBOOK = (ROOT / "docs/runbook.md").read_text(encoding="utf-8")
COMMANDS = re.findall(r"^\$ recovery-evidence (.*)\n((?:[^$`].*\n)*)", RUNBOOK, re.MULTILINE)
STATE_AFTER = {"--committed": COMPLETED, "--not-committed": READY, "withdraw": WITHDRAWN}


@pytest.mark.parametrize(("line", "shown"), COMMANDS, ids=[line[:60] for line, _ in COMMANDS])
def test_its_commands_run(journal, place, run, line, shown, monkeypatch, request):
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", place.location)
    operation = journal.operation("charge-17")
    (Worker if line.startswith("recover") else fail)(operation, marked=True)
    place.backdate("charge-17", 3600)
    line = line.replace("3-5f1c", operation.snapshot().revision)
    if "$DATABASE_URL" in line:
        line = line.replace("$DATABASE_URL", request.getfixturevalue("postgres").new_database())
    words = shlex.split(line)
    output = run(*words, *place.as_journal[2:], status=1 if line == "status" else 0)
    assert shown in output
    assert PASSWORD not in output
    assert operation.state is next((STATE_AFTER[w] for w in words if w in STATE_AFTER), QUARANTINED)


def recipe(name):
    run_block("runbook.md", f"def {name}(", names := {})
    return names[name]


@contextmanager
def as_process(pid, host=_process.host):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_process, "pid", pid)
        patch.setattr(_process, "host", host)
        yield


def test_the_reaper_recovers_only_its_own_hosts_pid(journal):
    with as_process(4242):
        Worker(journal.operation("dead"))
        Worker(journal.operation("dead and marked"), marked=True)
    with as_process(4242, "another-host"):
        Worker(journal.operation("elsewhere"))
    Worker(journal.operation("other pid"))
    recipe("after_reaping")(journal, 4242)
    assert [each.state for each in journal.operations()] == [READY, QUARANTINED, RUNNING, RUNNING]


def test_the_reaper_picks_the_current_attempt_after_a_restore_and_a_late_result(journal, place):
    operation, after_reaping = journal.operation("a"), recipe("after_reaping")
    with as_process(4242):
        lost = Worker(operation)
    for table in ("events", "operations"):  # back to a backup from before that attempt
        place.sql(f"DELETE FROM {table}")
    journal.restored()
    journal.release()
    Worker(operation)
    with as_process(4242):
        lost.end(OSError())
    assert [(each.id.number, each.pid) for each in operation.history] == [
        (1, os.getpid()),
        (1, 4242),
    ]
    after_reaping(journal, 4242)
    assert operation.state is RUNNING
    after_reaping(journal, os.getpid())
    assert operation.state is READY


def test_the_reaper_leaves_alone_an_operation_that_moves_on_as_it_looks(journal, monkeypatch):
    operation, snapshot = journal.operation("a"), Operation.snapshot
    Worker(operation)

    def then_replaced(self):
        seen = snapshot(self)
        recover(operation)
        Worker(operation)
        return seen

    monkeypatch.setattr(Operation, "snapshot", then_replaced)
    recipe("after_reaping")(journal, os.getpid())
    assert events(operation) == [["started", "recovered"], ["started"]]


def test_the_periodic_job_settles_what_it_can_and_outlives_a_failed_lookup(journal, caplog):
    for name in ("a broken", "found", "missing"):
        fail(journal.operation(name), marked=True)
    Worker(journal.operation("voided"), lease=SHORT, marked=True, voidable=True)
    outwait(journal.operation("voided"))
    answers = {"found": Found("r"), "missing": None, "voided": None}
    recipe("reconcile_all")(journal, lambda held: answers[held.name], lambda held: True)
    states = [each.state for each in journal.operations()]
    assert states == [QUARANTINED, COMPLETED, QUARANTINED, READY]
    assert "could not reconcile 'a broken'" in caplog.text


def test_the_counters_count_each_step(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    run_block("runbook.md", "prometheus_client", names := {})
    request.addfinalizer(lambda: REGISTRY.unregister(names["STEPS"]))
    with names["journal"] as journal:
        succeed(journal.operation("a"))
        fail(journal.operation("b"), marked=True)
    for event, state, count in (("started", "running", 2), ("interrupted", "quarantined", 1)):
        labels = {"event": event, "state": state}
        assert REGISTRY.get_sample_value("journal_steps_total", labels) == count
