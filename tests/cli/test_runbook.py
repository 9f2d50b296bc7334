"""The manual's commands and recipes do what it says."""

import os
import re
import shlex
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from functools import partial

import psycopg
import pytest
from prometheus_client import REGISTRY

from recovery_evidence.recording import Found, Operation, _process, open_journal
from tests.support import ROOT
from tests.support.docs import run_block
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    WITHDRAWN,
    Worker,
    events,
    fail,
    recover,
    resolve,
    succeed,
)
from tests.support.postgres import PASSWORD

DOCS = ROOT / "docs"
PAGES = {page: page.read_text(encoding="utf-8") for page in sorted(DOCS.rglob("*.md"))}
RUNBOOK = "".join(PAGES.values())
COMMANDS = re.findall(
    r"^\$ recovery-evidence ((?!decide|.*--journal).*)\n((?:[^$`].*\n)*)", RUNBOOK, re.MULTILINE
)
STATE_AFTER = {
    "--committed": COMPLETED,
    "receipt": COMPLETED,
    "--not-committed": READY,
    "withdraw": WITHDRAWN,
}
HOUR = 3600


@pytest.mark.parametrize(("line", "shown"), COMMANDS, ids=[line[:60] for line, _ in COMMANDS])
def test_each_command_of_the_runbook_does_what_is_shown(
    journal, place, run, line, shown, monkeypatch, request
):
    monkeypatch.setenv("RECOVERY_EVIDENCE_JOURNAL", place.location)
    operation, verb = journal.operation("charge-17"), line.split()[0]
    with as_process(4242, "worker-1"):
        (Worker if verb == "recover" else fail)(operation, marked=True)
        fail(journal.operation("charge-18"), marked=False)
    if verb == "receipt":
        resolve(operation, committed=True)
    place.backdate("charge-17", HOUR)
    place.backdate("charge-18", 3 * HOUR)
    line = line.replace("3-5f1c", operation.snapshot().revision)
    if "$DATABASE_URL" in line:
        line = line.replace("$DATABASE_URL", request.getfixturevalue("postgres").new_database())
    words = shlex.split(line)
    output = run(*words, *place.as_journal[2:], status=1 if verb in ("status", "recover") else 0)
    assert shown in output
    assert PASSWORD not in output
    assert operation.state is next((STATE_AFTER[w] for w in words if w in STATE_AFTER), QUARANTINED)


def recipe(name):
    [page] = [page for page, text in PAGES.items() if f"def {name}(" in text]
    run_block(page, f"def {name}(", names := {})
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


def test_the_periodic_job_sends_only_the_names_that_a_task_could_move_on(journal, place):
    prepare = {
        "quarantined": partial(fail, marked=True),
        "unfinished": partial(fail, marked=False),
        "past its lease": partial(Worker, lease=60, marked=True),
        "within its lease": partial(Worker, lease=2 * HOUR),
        "without a lease": Worker,
        "completed": succeed,
        "withdrawn": Operation.withdraw,
        "failing again and again": lambda each: [fail(each, marked=False) for _ in range(19)],
    }
    for prefix in ("a-", "charge-", "mail-"):
        for name, step in prepare.items():
            fail(operation := journal.operation(prefix + name), marked=False)
            step(operation)
            place.backdate(operation.name, HOUR)
    fail(journal.operation("charge-just failed"), marked=False)
    recipe("send_again")(journal, "charge-", (sent := []).append)
    assert sent == ["unfinished", "quarantined", "past its lease"]


def test_the_periodic_job_finishes_each_kind_by_its_own_hooks(journal, place, caplog):
    """The bank knows nothing of mails, so its `void` and `find` would free a mail that was sent."""
    bank, mails = [], []

    def find_charge(held, order):
        if order == "a broken lookup":
            raise ConnectionError
        return Found("ch_1") if order in bank else None

    @journal.once("charge-{order}", lease=60, find=find_charge, void=lambda held, order: True)
    def charge(order: str) -> str:
        bank.append(order)
        return "ch_1"

    @journal.once("mail-{order}", find=lambda held, order: Found(None) if order in mails else None)
    def mail(order: str) -> None:
        mails.append(order)

    for name in ("charge-a broken lookup", "charge-late", "charge-voided", "mail-sent"):
        Worker(journal.operation(name), lease=60, marked=True, voidable=True).end(OSError())
    fail(journal.operation("charge-unsent"), marked=False)
    for operation in journal.operations():
        place.backdate(operation.name, HOUR)
    bank.append("late")
    mails.append("sent")

    recipe("send_again")(journal, "charge-", charge)
    assert [each.name for each in journal.operations(QUARANTINED)] == [
        "charge-a broken lookup",
        "mail-sent",
    ]
    assert "could not send 'charge-a broken lookup' again" in caplog.text
    recipe("send_again")(journal, "mail-", mail)
    assert (sorted(bank), mails) == (["late", "unsent", "voided"], ["sent"])
    assert journal.counts()[COMPLETED] == 4


def test_the_query_lists_each_order_whose_charge_is_not_completed(postgres):
    [query] = re.findall(r"```sql\n(SELECT orders.*?)```", RUNBOOK, re.DOTALL)
    url = postgres.new_database()
    with open_journal(url) as journal, psycopg.connect(url, autocommit=True) as database:
        database.execute("CREATE TABLE orders AS SELECT id FROM generate_series(1, 4) id")
        succeed(journal.operation("charge-1"))
        fail(journal.operation("charge-2"), marked=True)
        fail(journal.operation("charge-3"), marked=False)
        succeed(journal.operation("mail-4"))
        rows = database.execute(query).fetchall()
    assert rows == [(2, "quarantined", 1), (3, "ready", 1), (4, "never tried", None)]


def test_a_backup_made_beside_a_busy_worker_can_be_restored(tmp_path, run):
    if shutil.which("sqlite3") is None:
        pytest.skip("no sqlite3 on PATH")
    [line] = re.findall(r"^\$ (sqlite3 .*)", RUNBOOK, re.MULTILINE)
    with open_journal(tmp_path / "payments.db") as journal:
        succeed(journal.operation("done"))
        fail(journal.operation("ready"), marked=False)
        with subprocess.Popen(shlex.split(line), cwd=tmp_path) as backup:
            while backup.poll() is None:
                succeed(journal.operation(uuid.uuid4().hex))
    assert backup.returncode == 0
    for verb in ("list", "restored", "release"):
        run(verb, "--journal", tmp_path / "backup.db")
    with open_journal(tmp_path / "backup.db", create=False) as journal:
        succeed(journal.operation("new"))
        states = [journal.operation(name).state for name in ("done", "ready", "new")]
    assert states == [COMPLETED, QUARANTINED, COMPLETED]


def test_the_prometheus_recipe_counts_each_step(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    run_block("operations/runbook.md", "prometheus_client", names := {"JOURNAL": "payments.db"})
    request.addfinalizer(lambda: REGISTRY.unregister(names["STEPS"]))
    with names["journal"] as journal:
        succeed(journal.operation("a"))
        fail(journal.operation("b"), marked=True)
    for event, state, count in (("started", "running", 2), ("interrupted", "quarantined", 1)):
        labels = {"event": event, "state": state}
        assert REGISTRY.get_sample_value("journal_steps_total", labels) == count
