import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from recovery_evidence._cli import main
from recovery_evidence.recording import SqliteJournal
from tests.support import CLEAN, NO_FACTS
from tests.support.journals import COMPLETED, QUARANTINED, READY, WITHDRAWN, Worker, fail

ALL_FACTS = ("--context-closed", "--resources-reclaimed", "--evidence-finalized")
FINDING = ("--attempt", "1", "--note", "checked")


@pytest.fixture
def journal(golden):
    return SqliteJournal(golden)


@pytest.fixture
def cli(path, capsys):
    def cli(verb, *arguments, status=0):
        assert main([verb, "--journal", str(path), *arguments]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return cli


def test_list(journal, cli):
    assert len(cli("list").splitlines()) == 8
    assert cli("list", "--state", "running") == "running\tmarked\t-\nrunning\trunning\t-\n"
    assert json.loads(cli("list", "--state", "quarantined", "--json").splitlines()[0]) == {
        "operation": "held",
        "state": "quarantined",
        "reasons": ["effect_may_have_committed"],
    }


def test_show_says_what_happened_when_why_and_what_next(journal, cli):
    text = cli("show", "held")
    for part in (
        "held: quarantined\nAttempt 1, by pid 4242 on worker-1\n  2026-12-25T",
        "interrupted (error)\n    OSError: réinitialisé\n",
        "Held: effect_may_have_committed. Ask the outside system",
        "--not-committed held\n",
    ):
        assert part in text
    assert "Receipt: ch_456" in cli("show", "late")
    assert "--not-committed" not in cli("show", "late")
    data = json.loads(cli("show", "receipt", "--json"))
    assert (data["state"], data["receipt"], data["next"]) == ("completed", "ch_123", [])
    assert data["history"][0]["notes"][1]["evidence"]["causes"][0]["name"] == "OSError"


@pytest.mark.parametrize("name", ["job", "--json", "it's $(touch x) `y`", "\x1b[2J\nline"])
@pytest.mark.parametrize(("choice", "state"), [(0, COMPLETED), (1, READY), (2, WITHDRAWN)])
def test_the_commands_that_show_suggests_work_as_typed(journal, cli, name, choice, state):
    Worker(journal.operation(name), marked=True)
    bin_first = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for index in (0, choice):
        text = cli("show", "--", name)
        assert "\x1b" not in text
        lines = [line for line in text.splitlines() if line.startswith("  recovery-evidence ")]
        subprocess.run(["bash", "-c", lines[index]], env=os.environ | bin_first, check=True)
    assert journal.operation(name).state is state


def test_a_fact_left_out_is_false_and_resolve_without_any_keeps_the_record(journal, cli):
    operation = journal.operation("running")
    assert cli("recover", "running", *FINDING, "--kind", "timeout").startswith("quarantined\t")
    cli("resolve", "running", *FINDING, "--not-committed")
    assert (operation.state, operation.evidence.cleanup) == (QUARANTINED, NO_FACTS)
    assert "--resources-reclaimed" in cli("show", "running")
    assert cli("resolve", "running", *FINDING, "--not-committed", *ALL_FACTS).startswith("ready\t")
    assert operation.evidence.cleanup == CLEAN
    cli("resolve", "held", *FINDING, "--committed", "--receipt", "ch_9")
    assert journal.operation("held").receipt == "ch_9"


def test_conflicts_exit_1_and_bad_input_exits_2(journal, cli):
    assert "is completed" in cli("withdraw", "plain", status=1)
    assert "at attempt 2" in cli("resolve", "late", *FINDING, "--committed", status=1)
    assert "no operation 'typo'" in cli("show", "typo", status=2)
    assert "receipt: " in cli(
        "resolve", "held", *FINDING, "--not-committed", "--receipt=r", status=2
    )
    assert "name: expected" in cli("show", "x" * 257, status=2)
    assert "had no attempt" in cli("withdraw", "typo")


def test_restored_and_release(journal, cli):
    cli("restored")
    assert journal.operation("ready").state is QUARANTINED
    assert "recovery-evidence release" in cli("show", "new")
    cli("release")
    fail(journal.operation("new"), marked=False)
    assert journal.operation("new").state is READY


@pytest.mark.parametrize(
    "arguments",
    [
        ["list"],
        ["show", "a"],
        ["recover", "a", *FINDING, "--kind", "unknown"],
        ["resolve", "a", *FINDING, "--committed"],
        ["withdraw", "a"],
        ["restored"],
        ["release"],
    ],
)
def test_no_command_creates_a_journal(path, cli, arguments):
    assert "No such file" in cli(*arguments, status=2)
    assert not path.exists()
    path.touch()
    assert "not a recovery-evidence journal" in cli(*arguments, status=2)
    assert path.read_bytes() == b""
