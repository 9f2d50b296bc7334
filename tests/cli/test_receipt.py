"""A completed operation whose result is missing or wrong is no dead end."""

import json
import re
import shlex

import attrs
import pytest

from recovery_evidence.recording import AlreadyCompletedError, Found
from tests.support.journals import COMPLETED, Worker, events, fail, succeed
from tests.support.postgres import PASSWORD


@attrs.frozen
class Charge:
    id: str


@pytest.fixture
def resolve_as_shown(cli, run, monkeypatch):
    """Runs the `resolve --committed` line that `show` prints, as it stands."""
    monkeypatch.setenv("PGPASSWORD", PASSWORD)

    def resolve(name):
        text = cli("show", name)
        assert "add --receipt TEXT" in text
        [line] = re.findall(r"^  recovery-evidence (resolve .* --committed .*)", text, re.MULTILINE)
        return run(*shlex.split(line))

    return resolve


def lose_the_answer(journal, **hooks):
    """Gives a `once` function whose one run was quarantined, and the list of its runs."""
    runs = []

    @journal.once(lambda: "charge-17", **hooks)
    def charge() -> Charge:
        runs.append(None)
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        charge()
    return charge, runs


def test_a_resolve_that_gave_no_result_says_so_and_how_to_store_one(
    journal, cli, run, resolve_as_shown
):
    charge, runs = lose_the_answer(journal)
    text = resolve_as_shown("charge-17")
    with pytest.raises(AlreadyCompletedError, match="`recovery-evidence receipt`"):
        charge()
    assert "No result is stored" in text
    assert cli("show", "charge-17").splitlines()[-3:] == text.splitlines()[-3:]
    _, *words = shlex.split(text.splitlines()[-1])
    run(*words, status=2)  # as it stands, it stores nothing
    said = run(*words, '{"id": "ch_1"}')
    assert said == "completed\tcharge-17\t-\n"
    assert (charge(), len(runs)) == (Charge("ch_1"), 1)


def test_find_supplies_the_result_after_a_resolve_that_gave_none(journal, resolve_as_shown):
    answers = [None, Found(Charge("ch_1"))]
    charge, runs = lose_the_answer(journal, find=lambda held: answers.pop(0))
    resolve_as_shown("charge-17")
    assert (charge(), len(runs)) == (Charge("ch_1"), 1)


def test_show_has_both_the_replaced_receipt_and_the_new_one(journal, cli):
    succeed(operation := journal.operation("a"), "wrong")
    cli("receipt", "--note", "mistyped", "--", "a", "-\x1b[2J right")
    text = cli("show", "a")
    for part in ("Receipt: -\\x1b[2J right\n", "mistyped (the receipt was: wrong)"):
        assert part in text
    assert (operation.state, operation.receipt) == (COMPLETED, "-\x1b[2J right")


def test_the_command_receipt_changes_nothing_at_a_stale_revision(journal, cli):
    succeed(operation := journal.operation("a"), "first")
    stale = json.loads(cli("show", "a", "--json"))["revision"]
    cli("receipt", "a", "second", "--note=n", "--revision", stale)
    assert "has changed" in cli("receipt", "a", "third", "--note=n", "--revision", stale, status=1)
    assert operation.receipt == "second"


def test_the_command_receipt_refuses_an_operation_that_is_not_completed(journal, cli):
    fail(journal.operation("ready"), marked=False)
    fail(journal.operation("quarantined"), marked=True)
    Worker(journal.operation("running"))
    journal.operation("withdrawn").withdraw()
    for operation in journal.operations():
        before = events(operation)
        assert f"is {operation.name}" in cli("receipt", operation.name, "r", "--note=n", status=1)
        assert (events(operation), operation.receipt) == (before, None)


def test_the_command_receipt_names_bad_input(journal, cli):
    succeed(operation := journal.operation("a"))
    assert "no operation 'typo'" in cli("receipt", "typo", "r", "--note=n", status=2)
    assert "--note" in cli("receipt", "a", "r", status=2)
    assert "262144" in cli("receipt", "a", "r" * 262_145, "--note=n", status=2).replace(",", "")
    cli("receipt", "a", "\udcff", "--note=n", status=2)
    assert operation.receipt == "r-1"
