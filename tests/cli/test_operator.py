import json
import os
import re
import shlex
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import attrs
import pytest

from recovery_evidence import Cause, wire
from recovery_evidence.recording import Interrupted, Snapshot, open_journal
from recovery_evidence.recording._storage.recorder import Recorder
from tests.support import CLEAN, NO_FACTS, make_evidence
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    SHORT,
    WITHDRAWN,
    Worker,
    events,
    expired,
    fail,
    leaking,
    outwait,
    recover,
    succeed,
)
from tests.support.postgres import PASSWORD

ALL_FACTS = ("--context-closed", "--resources-reclaimed", "--evidence-finalized")
FINDING = ("--attempt", "1", "--note", "checked")
DAY = 86400


def names(listing):
    return [line.split("\t")[1] for line in listing.splitlines()]


def advice(cli, name):
    steps = json.loads(cli("show", name, "--json"))["next"]
    return [shlex.split(step["command"])[1:] for step in steps]


def test_list_reads_a_file_of_format_1(golden, run):
    assert len(run("list", "--journal", golden).splitlines()) == 8
    running = run("list", "--journal", golden, "--state", "running")
    assert running == "running\tmarked\t-\nrunning\trunning\t-\n"


def test_show_says_what_happened_when_why_and_what_next(golden, run):
    text = run("show", "--journal", golden, "held")
    for part in (
        "held: quarantined\nAttempt 1, by pid 4242 on worker-1\n  2026-12-25T",
        "interrupted (error)\n    - OSError: réinitialisé\n",
        "Held: effect_may_have_committed. Ask the outside system",
        "--not-committed held\n",
    ):
        assert part in text
    late = run("show", "--journal", golden, "late")
    assert "Receipt: ch_456" in late
    assert "--not-committed" not in late
    data = json.loads(run("show", "--journal", golden, "receipt", "--json"))
    assert (data["state"], data["receipt"], data["next"]) == ("completed", "ch_123", [])
    assert data["history"][0]["notes"][1]["evidence"]["causes"][0]["name"] == "OSError"


def test_lists_json_has_a_snapshots_fields_but_the_receipt(journal, cli):
    fail(journal.operation("held"), marked=True)
    Worker(journal.operation("leased"), lease=60).attempt.set_receipt("ch_secret")
    text = cli("list", "--json")
    held, leased = map(json.loads, text.splitlines())
    assert "ch_secret" not in text
    assert set(held) == {*attrs.fields_dict(Snapshot), "operation", "reasons"} - {"receipt"}
    assert (held["operation"], held["state"]) == ("held", "quarantined")
    assert held["reasons"] == ["effect_may_have_committed"]
    assert wire.from_dict(held["evidence"]) == journal.operation("held").evidence
    seen = journal.operation("leased").snapshot()
    for field in ("name", "revision", "reference", "marked", "host", "pid"):
        assert leased[field] == getattr(seen, field)
    assert leased["attempt"] == {"operation": "leased", "number": 1, "scope": None, "intent": None}
    for field in ("changed_at", "lease_ends_at"):
        error = getattr(seen, field) - datetime.fromisoformat(leased[field])
        assert 0 <= error.total_seconds() < 0.001


def test_list_filters_by_state_prefix_and_age(journal, place, cli):
    for name in ("a", "a%", "a_1", "ab", "aé", "b"):
        succeed(journal.operation(name))
    fail(journal.operation("a-held"), marked=True)
    place.backdate("ab", 3 * DAY)
    place.backdate("b", DAY)
    assert names(cli("list", "--prefix", "a")) == ["a", "a%", "a-held", "a_1", "ab", "aé"]
    assert names(cli("list", "--prefix", "a%")) == ["a%"]
    assert names(cli("list", "--prefix", "a", "--state", "quarantined")) == ["a-held"]
    for age, expected in (("2d", ["ab"]), ("23.5h", ["ab", "b"]), ("4000m", ["ab"]), ("4d", [])):
        assert names(cli("list", "--older-than", age, "--state", "completed")) == expected


def test_list_goes_past_a_batch(journal, place, cli):
    fail(journal.operation("a"), marked=True)
    place.multiply("a", 1100)
    expected = ["a", *(f"a-{number:08}" for number in range(1, 1101))]
    assert names(cli("list")) == names(cli("list", "--state", "quarantined")) == expected


@pytest.mark.parametrize("age", ["90", "d", "-1d", "1e3s", "nand", "9" * 30 + "d", "1 d", "٣d"])
def test_an_age_that_is_not_a_number_with_a_unit_is_refused(golden, run, age):
    assert "such as 90d" in run("prune", "--journal", golden, f"--older-than={age}", status=2)


def test_status_counts_and_names_the_oldest_held_operations_owner(journal, place, cli):
    assert json.loads(cli("status", "--json"))["oldest_held"] is None
    succeed(journal.operation("done"))
    for name in ("a", "b", "c"):
        Worker(journal.operation(name)).attempt.set_receipt("r")
    place.backdate("done", 9 * DAY)
    place.backdate("b", 3 * DAY)
    seen = journal.operation("b").snapshot()
    *lines, look_closer = cli("status").splitlines()
    assert re.fullmatch("  recovery-evidence show .* b", look_closer)
    assert lines == [
        *("ready\t0", "running\t3", "completed\t1", "quarantined\t0", "withdrawn\t0"),
        f"Oldest held: b, running, by pid {os.getpid()} on {seen.host}, last step 3d ago",
    ]
    fail(journal.operation("held"), marked=True)
    place.backdate("held", 4 * DAY)
    data = json.loads(cli("status", "--json", status=1))
    assert data["counts"] == {state.value: count for state, count in journal.counts().items()}
    assert (data["oldest_held"]["name"], data["past_lease"], data["closed"]) == ("held", 0, None)
    assert 4 * DAY <= data["oldest_held"]["age_seconds"] < 4 * DAY + 600


def test_status_shows_a_release_that_was_forgotten(journal, cli):
    journal.restored()
    assert "until `release`" in cli("status", status=1)
    assert "until `release`" in json.loads(cli("status", "--json", status=1))["closed"]
    assert "until `release`" in cli("init")
    journal.release()
    assert json.loads(cli("status", "--json"))["closed"] is None


def test_status_exits_1_past_a_lease_and_ends_no_lease(journal, cli):
    Worker(journal.operation("alive"), lease=3600)
    cli("status")
    Worker(dead := journal.operation("dead"), lease=SHORT)
    outwait(dead)
    assert "Past their lease: 1\n" in cli("status", status=1)
    assert "Its lease ended at" in cli("show", "dead")
    assert [words[0] for words in advice(cli, "dead")] == ["recover", "reconcile", "withdraw"]
    assert events(dead) == [["started"]]


def test_leases_and_ages_go_by_the_servers_clock(new_place, run, monkeypatch):
    place = new_place("postgres")
    with place.open() as journal:
        Worker(journal.operation("alive"), lease=3600)
    tomorrow = time.time() + DAY
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert (
        json.loads(run("status", *place.as_journal, "--json"))["oldest_held"]["age_seconds"] < 600
    )
    assert run("list", *place.as_journal, "--older-than", "1h") == ""
    assert run("reconcile", *place.as_journal) == ""


def test_reconcile_prints_what_it_changed_and_nothing_else(journal, cli):
    Worker(journal.operation("alive"), lease=3600)
    Worker(journal.operation("unleased"))
    fail(journal.operation("held"), marked=True)
    Worker(journal.operation("receipt")).attempt.set_receipt("r")
    recover(journal.operation("receipt"))
    Worker(journal.operation("dead with a receipt"), lease=SHORT).attempt.set_receipt("r")
    Worker(journal.operation("dead marked"), lease=SHORT, marked=True)
    Worker(journal.operation("dead"), lease=SHORT)
    outwait(journal.operation("dead"))
    assert [line.split("\t")[:2] for line in cli("reconcile").splitlines()] == [
        ["completed", "receipt"],
        ["ready", "dead"],
        ["quarantined", "dead marked"],
        ["completed", "dead with a receipt"],
    ]
    assert cli("reconcile") == ""
    assert [each.name for each in journal.operations(RUNNING)] == ["alive", "unleased"]


def test_prune_keeps_names_unless_told_to_forget(journal, place, cli):
    for name in ("old", "new"):
        succeed(journal.operation(name))
    place.backdate("old", 91 * DAY)
    assert cli("prune", "--older-than", "90d").endswith("pruned: 1\n")
    assert cli("show", "old") == "old: completed\n"
    assert "is completed" in cli("withdraw", "old", status=1)
    assert cli("prune", "--older-than", "90d", "--forget").endswith("forgotten: 1\n")
    assert (names(cli("list")), journal.operation("new").receipt) == (["new"], "r-1")
    assert "--older-than" in cli("prune", status=2)


@pytest.mark.parametrize(
    ("name", "choice", "state"),
    [
        ("job", 0, COMPLETED),
        ("--json", 1, READY),
        ("it's $(touch x) `y`", 2, WITHDRAWN),
        ("\x1b[2J\nline", 1, READY),
    ],
)
@pytest.mark.large
def test_the_commands_that_show_suggests_work_as_typed(journal, cli, name, choice, state):
    Worker(journal.operation(name), marked=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PGPASSWORD": PASSWORD}
    for index, status in ((0, 1), (choice, 0)):
        text = cli("show", "--", name)
        assert "\x1b" not in text
        assert PASSWORD not in text
        lines = [line for line in text.splitlines() if line.startswith("  recovery-evidence ")]
        assert subprocess.run(["bash", "-c", lines[index]], env=environment).returncode == status
    assert journal.operation(name).state is state


@pytest.fixture
def _password(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)


@pytest.mark.usefixtures("_password")
def test_shows_commands_are_refused_after_any_change(journal, cli, run):
    owner = Worker(operation := journal.operation("a"))
    recovering = advice(cli, "a")
    owner.attempt.begin_effect()
    for stale in recovering:
        assert "has changed since revision" in run(*stale, status=1)
    run(*advice(cli, "a")[0], status=1)
    resolving = advice(cli, "a")
    owner.end(OSError())
    for stale in resolving:
        assert "has changed since revision" in run(*stale, status=1)
    assert operation.state is QUARANTINED


@pytest.mark.usefixtures("_password")
def test_news_in_the_middle_of_show_makes_its_commands_stale(journal, cli, run, monkeypatch):
    owner = Worker(operation := journal.operation("a"), marked=True)
    recover(operation)
    read_events = Recorder.events

    def then_late_news(*arguments):
        found = read_events(*arguments)
        owner.end(OSError())
        return found

    monkeypatch.setattr(Recorder, "events", then_late_news)
    assert "has changed since revision" in run(*advice(cli, "a")[1], status=1)


@pytest.mark.usefixtures("_password")
def test_show_picks_the_current_attempt_and_not_the_last_to_report(journal, place, cli, run):
    zombie = Worker(operation := journal.operation("a"))
    recover(operation)
    Worker(operation)
    place.sql("DELETE FROM events WHERE attempt = 1")  # as if a restore had lost that attempt
    zombie.end(OSError())
    assert [attempt.id.number for attempt in operation.history] == [2, 1]
    assert "Current: attempt 2," in cli("show", "a")
    run(*advice(cli, "a")[0])
    assert operation.state is READY


def test_show_names_expiry_and_failed_cleanup_and_shortens_a_long_receipt(journal, cli):
    expired(journal.operation("a"), marked=True)
    assert "  expired (timeout)\n" in cli("show", "a")
    Worker(journal.operation("b"), leaking(OSError()), lease=60).end(OSError())
    assert "  cleanup_failed\n" in cli("show", "b")
    succeed(journal.operation("c"), receipt := "é" * 262_144)
    text = cli("show", "c")
    assert "(262144 characters;" in text
    assert len(text) < 3000
    assert json.loads(cli("show", "c", "--json"))["receipt"] == receipt


def test_a_fact_left_out_is_false_and_resolve_without_any_keeps_the_record(journal, cli):
    Worker(operation := journal.operation("running"))
    assert cli("recover", "running", *FINDING, "--kind", "timeout", status=1).startswith(
        "quarantined\t"
    )
    assert "still held" in cli("resolve", "running", *FINDING, "--not-committed", status=1)
    assert (operation.state, operation.evidence.cleanup) == (QUARANTINED, NO_FACTS)
    assert "--resources-reclaimed" in cli("show", "running")
    assert cli("resolve", "running", *FINDING, "--not-committed", *ALL_FACTS).startswith("ready\t")
    assert operation.evidence.cleanup == CLEAN
    fail(journal.operation("held"), marked=True)
    cli("resolve", "held", *FINDING, "--committed", "--receipt", "ch_9")
    assert journal.operation("held").receipt == "ch_9"


def test_conflicts_exit_1_and_bad_input_exits_2(journal, cli):
    fail(journal.operation("held"), marked=False)
    fail(journal.operation("held"), marked=True)
    assert "at attempt 2" in cli("resolve", "held", *FINDING, "--committed", status=1)
    assert "no operation 'typo'" in cli("show", "typo", status=2)
    assert "receipt: " in cli(
        "resolve", "held", *FINDING, "--not-committed", "--receipt=r", status=2
    )
    assert "name: expected" in cli("show", "x" * 257, status=2)
    assert "had no attempt" in cli("withdraw", "typo")
    assert cli("show", "typo") == "typo: withdrawn\n"


def test_show_prints_a_reference_only_if_it_may_have_been_sent(journal, cli):
    Worker(journal.operation("unread"), marked=True).end(OSError())
    Worker(journal.operation("read"), marked=True, voidable=True).end(OSError())
    unread, read = (journal.operation(name).snapshot().reference for name in ("unread", "read"))
    assert "sent no reference" in cli("show", "unread")
    assert unread not in cli("show", "unread") + cli("show", "unread", "--json") + cli(
        "list", "--json"
    )
    assert f"reference {read}" in cli("show", "read")
    assert json.loads(cli("show", "read", "--json"))["reference"] == read


@pytest.mark.parametrize(
    ("paths", "own"),
    [
        (["/app/a.py", "/app/b.py", "/v/site-packages/sdk.py", "/usr/lib/python3.12/ssl.py"], 1),
        (["/src/recovery_evidence/a.py", "a.py", "<string>", "/usr/lib/dist-packages/b.py"], 1),
        ([r"C:\app\a.py", r"C:\Python\Lib\ssl.py"], 0),
        ([f"/v/site-packages/{name}/a.py" for name in ("recovery_evidence", "app", "sdk")], 1),
    ],
)
def test_show_prints_the_request_and_the_callers_own_frame(path, run, paths, own):
    stack = tuple(f"{each}:7 in work" for each in paths)
    causes = (Cause(name="Request", message="POST bank.example: 402"), Cause(name="E", stack=stack))
    with open_journal(path) as journal:
        fail(journal.operation("a"), marked=True, error=Interrupted(make_evidence(causes=causes)))
    text = run("show", "--journal", path, "a").replace("'", "")
    assert f"    - Request: POST bank.example: 402\n    - E at {stack[own]}\n" in text


def test_the_help_for_trust_failover_states_the_whole_promise(run):
    text = " ".join(run("status", "--help").split())
    assert "can become the primary has every commit that the old primary confirmed" in text


def test_nothing_that_show_says_of_a_failed_cleanup_assumes_a_browser(journal, cli):
    Worker(journal.operation("insert"))
    recover(journal.operation("insert"), cleanup=NO_FACTS)
    text = cli("show", "insert")
    assert text.count("Held: ") == 3
    assert "browser" not in text + cli("resolve", "--help")


def test_restored_quarantines_ready_work_and_release_admits_new_names(journal, cli):
    fail(journal.operation("ready"), marked=False)
    cli("restored")
    assert journal.operation("ready").state is QUARANTINED
    assert "recovery-evidence release" in cli("show", "new")
    cli("release")
    fail(journal.operation("new"), marked=False)
    assert journal.operation("new").state is READY


COMMANDS = [
    ["status"],
    ["list"],
    ["show", "a"],
    ["recover", "a", *FINDING, "--kind", "unknown"],
    ["resolve", "a", *FINDING, "--committed"],
    ["receipt", "a", "r", "--note", "checked"],
    ["withdraw", "a"],
    ["reconcile"],
    ["prune", "--older-than", "1d"],
    ["copy", "--to", "new.db"],
    ["restored"],
    ["release"],
]


@pytest.mark.parametrize("arguments", COMMANDS, ids=lambda words: words[0])
def test_no_command_but_init_creates_the_journal(place, cli, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem = cli(*arguments, status=2)
    assert not list(tmp_path.iterdir())
    if place.server:
        assert "there is no journal" in problem
        assert place.sql("SELECT current_schema") == [(None,)]
    else:
        assert "No such file" in problem
        Path(place.location).touch()
        assert "not a recovery-evidence journal" in cli(*arguments, status=2)
        assert Path(place.location).read_bytes() == b""
