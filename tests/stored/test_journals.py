"""What release 0.3.0 stored opens whole and replays the same, and its workers are turned away."""

import json
import shutil
import subprocess
import sys

import pytest

from recovery_evidence.recording import IntentMismatchError, StateConflictError
from recovery_evidence.recording._core.model import Hold
from tests.stored.recipe_0_3 import CARD_A, CARD_B, RESULTS, call, read_all
from tests.support import CLEAN, STORED
from tests.support.journals import COMPLETED, QUARANTINED, READY, resolve, succeed
from tests.support.places import Place
from tests.support.released import environment_of


@pytest.fixture(params=["sqlite", "postgres"])
def stored(request, path):
    if request.param == "sqlite":
        return Place(shutil.copyfile(STORED / "journal-0.3.db", path))
    place = Place(server=request.getfixturevalue("postgres"))
    dump = (STORED / "journal-0.3.sql").read_text()
    place.server.sql(dump.replace("golden", place.options["schema"]))
    return place


@pytest.fixture
def journal(stored):
    with stored.open(create=False) as journal:
        yield journal


def format_of(place):
    in_postgres = "SELECT recovery_evidence_format FROM journal"
    return place.sql(in_postgres if place.server else "PRAGMA user_version")[0][0]


def never():
    pytest.fail("finished work ran again")


def test_it_reads_as_0_3_read_it_before_and_after_the_first_write_upgrades_it(stored, journal):
    report, old, new = ("sql", 1, 2) if stored.server else ("db", 2, 3)
    expected = json.loads((STORED / f"journal-0.3.{report}.json").read_text())
    assert (read_all(journal), format_of(stored)) == (expected, old)
    succeed(journal.operation("new"))
    after = read_all(journal)
    del after["new"]
    assert (after, format_of(stored)) == (expected, new)


def test_each_result_replays_as_it_was_returned(journal):
    for name, (_, result) in RESULTS.items():
        replayed = call(journal, name, never)
        assert (name, type(replayed), replayed) == (name, type(result), result)


def test_each_quarantine_is_held_by_what_held_it_and_claims_nothing_of_its_reference(journal):
    records = {
        each.name: journal._recorder.read(each.name).record
        for each in journal.operations(QUARANTINED)
    }
    assert {name: record.held_by for name, record in records.items()} == {
        "amended-announced": Hold.ANNOUNCED_VOID,
        "amended-expired": Hold.EXPIRY,
        "amended-failed": Hold.END,
        "announced": Hold.ANNOUNCED_VOID,
        "earlier-commit": None,
        "expired": Hold.EXPIRY,
        "expired-by-0.2": Hold.EXPIRY,
        "failed": Hold.END,
        "no-reference": Hold.END,
        "own-receipt": Hold.EXPIRY,
        "receipt-after-void-by-0.2": None,
    }
    assert not any(record.never_read_reference for record in records.values())
    announced, voided = records["announced"], journal._recorder.read("voided").record
    assert (announced.suspect_tokens, announced.voided_tokens) == ((announced.claim.token,), ())
    assert (voided.suspect_tokens, voided.voided_tokens) == ((), (voided.claim.token,))


def test_a_void_frees_only_the_quarantines_that_it_covers(journal):
    states = {
        each.name: each.reconcile(lambda _: None, void=lambda _: True)
        for each in list(journal.operations(QUARANTINED))
    }
    assert {name: state for name, state in states.items() if state is not READY} == {
        "earlier-commit": QUARANTINED,
        "no-reference": QUARANTINED,
        "own-receipt": COMPLETED,
        "receipt-after-void-by-0.2": QUARANTINED,
    }


def test_a_true_commit_bars_not_committed_and_a_receipt_after_a_void_does_not(journal):
    earlier = journal.operation("earlier-commit")
    journal.restored()  # each row is written again, in this release's form
    with pytest.raises(StateConflictError, match="it committed"):
        resolve(earlier, committed=False, attempt=2, cleanup=CLEAN)
    accepted = journal.operation("receipt-after-void-by-0.2")
    assert (resolve(accepted, committed=False, cleanup=CLEAN), accepted.receipt) == (READY, None)


def test_an_amended_operation_keeps_its_latest_intent(journal):
    with pytest.raises(IntentMismatchError):
        succeed(journal.operation("amended-ready", intent=CARD_A))
    succeed(journal.operation("amended-ready", intent=CARD_B))


# It has the journal open, with one attempt before its mark and one after it.
OLD_WORKER = """
import contextvars, json, sys
from recovery_evidence.recording import JournalError, manual, open_journal

def connect():
    return open_journal(sys.argv[1], **json.loads(sys.argv[2]))

journal = connect()
gates = [journal.operation(name).attempt(manual) for name in ("claimed", "marked")]
contexts = [contextvars.Context() for _ in gates]
claimed, marked = (context.run(gate.__enter__) for context, gate in zip(contexts, gates))
marked.begin_effect()

@journal.once(lambda name: name)
def unannotated(name):
    return "it ran"

print(unannotated("any-text-17"), flush=True)
input()
for step in (
    lambda: unannotated("new-text-17"),
    lambda: unannotated("unknown"),
    claimed.begin_effect,
    marked.begin_effect,
    lambda: contexts[1].run(gates[1].__exit__, None, None, None),
    lambda: journal.operation("failed").resolve(attempt=1, committed=False, note="seen"),
    journal.release,
    connect,
):
    try:
        print("passed:", step())
    except JournalError as error:
        print("refused:", error)
"""


@pytest.mark.large
def test_a_running_worker_of_0_3_is_refused_every_step_after_the_upgrade(stored, journal, tmp_path):
    """It would read the text `17` as a number."""
    command = [sys.executable, "-c", OLD_WORKER, stored.location, json.dumps(stored.options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment_of("0.3.0", tmp_path), **pipes) as old:
        assert old.stdout.readline() == "17\n"

        @journal.once(lambda: "new-text-17")
        def text() -> str:
            return "17"

        text()
        before = stored.contents()
        lines = old.communicate("\n")[0].splitlines()
    assert [line.split(":")[0] for line in lines] == ["refused"] * 8, lines
    assert "this release reads up to" in lines[-1]
    assert stored.contents() == before
